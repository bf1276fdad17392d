//! virtio-rng's saved form.

use serde::{Deserialize, Serialize};

use super::{IDENTITY, MAX_WANTED, Rng};
use crate::StateError;
use crate::virtio::transport::{Transport, TransportState};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct RngState {
    transport: TransportState,
    wanted: usize,
}

impl Rng {
    pub(in crate::virtio) fn save(&self) -> RngState {
        let Self { transport, wanted } = self;
        RngState { transport: transport.save(), wanted: *wanted }
    }

    pub(in crate::virtio) fn restore(state: &RngState) -> Result<Self, StateError> {
        let RngState { transport, wanted } = state;
        StateError::unless(*wanted <= MAX_WANTED, "virtio-rng wants too many bytes")?;
        Ok(Self { transport: Transport::restore(transport, IDENTITY)?, wanted: *wanted })
    }
}
