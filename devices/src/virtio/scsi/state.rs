//! virtio-scsi's saved form. Its outstanding requests are saved with the machine's.

use proto::spec::DiskSpec;
use serde::{Deserialize, Serialize};

use super::{IDENTITY, Scsi};
use crate::StateError;
use crate::virtio::transport::{Transport, TransportState};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ScsiState {
    transport: TransportState,
    sense_size: u8,
    cdb_size: u8,
}

impl Scsi {
    pub(in crate::virtio) fn save(&self) -> ScsiState {
        let Self { units: _, transport, sense_size, cdb_size } = self;
        ScsiState { transport: transport.save(), sense_size: *sense_size, cdb_size: *cdb_size }
    }

    pub(in crate::virtio) fn restore(
        state: &ScsiState,
        disks: &[DiskSpec],
    ) -> Result<Self, StateError> {
        let ScsiState { transport, sense_size, cdb_size } = state;
        Ok(Self {
            units: Self::new(disks).units,
            transport: Transport::restore(transport, IDENTITY)?,
            sense_size: *sense_size,
            cdb_size: *cdb_size,
        })
    }
}
