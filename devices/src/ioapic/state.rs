//! The I/O APIC's registers, which are also its saved form.

use serde::{Deserialize, Serialize};

use super::{ENTRY_WRITABLE, ID_MASK, Ioapic, MASKED, PINS, REMOTE_IRR};
use crate::StateError;

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct IoapicState {
    pub(super) id: u8,
    pub(super) selected: u8,
    pub(super) pins: [Pin; PINS],
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Pin {
    pub(super) entry: u64,
    pub(super) level: bool,
    /// An edge came while the pin was masked.
    pub(super) edge: bool,
}

impl Default for Pin {
    fn default() -> Self {
        Self { entry: MASKED, level: false, edge: false }
    }
}

impl Ioapic {
    pub fn save(&self) -> IoapicState {
        let Self { state } = self;
        state.clone()
    }

    pub fn restore(state: &IoapicState) -> Result<Self, StateError> {
        let reserved_clear = state.id <= ID_MASK
            && state.pins.iter().all(|pin| pin.entry & !(ENTRY_WRITABLE | REMOTE_IRR) == 0);
        StateError::unless(reserved_clear, "a reserved bit is set in the I/O APIC")?;
        Ok(Self { state: state.clone() })
    }
}
