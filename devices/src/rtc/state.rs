//! The clock's registers, which are also its saved form.

use serde::{Deserialize, Serialize};

use super::{A_DEFAULT, B_24_HOURS, BYTES, REGISTER_A, REGISTER_B, Rtc};
use crate::StateError;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct RtcState {
    pub(super) index: u8,
    pub(super) bytes: Vec<u8>,
    /// How far the guest has moved the clock.
    pub(super) offset_seconds: i64,
}

impl Default for RtcState {
    fn default() -> Self {
        let mut bytes = vec![0; BYTES];
        bytes[usize::from(REGISTER_A)] = A_DEFAULT;
        bytes[usize::from(REGISTER_B)] = B_24_HOURS;
        Self { index: 0, bytes, offset_seconds: 0 }
    }
}

impl Rtc {
    pub fn save(&self) -> RtcState {
        let Self { state } = self;
        state.clone()
    }

    pub fn restore(state: &RtcState) -> Result<Self, StateError> {
        let fits = state.bytes.len() == BYTES && usize::from(state.index) < BYTES;
        StateError::unless(fits, "the CMOS memory has the wrong size or index")?;
        Ok(Self { state: state.clone() })
    }
}
