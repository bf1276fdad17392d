//! The saved form of all the virtio devices.

use proto::bounded::at_most;
use proto::spec::{DiskBus, DiskSpec, NicSpec};
use serde::{Deserialize, Serialize};
use vm_memory::GuestMemory;

use super::Virtio;
use super::blk::{Blk, BlkState};
use super::device::Outbox;
use super::net::{Net, NetState};
use super::requests::{Disk, Requests, RequestsState};
use super::rng::{Rng, RngState};
use super::scsi::{Scsi, ScsiState};
use crate::StateError;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct VirtioState {
    pub rng: RngState,
    pub scsi: ScsiState,
    #[serde(deserialize_with = "at_most::<{ proto::spec::MAX_DISKS }, _, _>")]
    pub blks: Vec<BlkState>,
    #[serde(deserialize_with = "at_most::<{ proto::spec::MAX_NICS }, _, _>")]
    pub nets: Vec<NetState>,
    pub requests: RequestsState,
}

impl Virtio {
    /// Call it once the outputs have been drained.
    pub fn save(&self) -> VirtioState {
        let Self { rng, scsi, blks, nets, requests, outbox } = self;
        assert!(outbox.is_empty(), "saving the devices would lose their outputs");
        VirtioState {
            rng: rng.save(),
            scsi: scsi.save(),
            blks: blks.iter().map(Blk::save).collect(),
            nets: nets.iter().map(Net::save).collect(),
            requests: requests.save(),
        }
    }

    pub fn restore(
        state: &VirtioState,
        disks: &[DiskSpec],
        nics: &[NicSpec],
        memory: &impl GuestMemory,
    ) -> Result<Self, StateError> {
        let VirtioState { rng, scsi, blks, nets, requests } = state;
        let blk_disks = || Disk::all_on(DiskBus::Blk, disks);
        let same_devices = blks.len() == blk_disks().count() && nets.len() == nics.len();
        StateError::unless(same_devices, "it has other disks or network interfaces")?;
        let blks = blks.iter().zip(blk_disks()).map(|(state, disk)| Blk::restore(state, disk));
        let nets =
            (0..).zip(nets).zip(nics).map(|((nic, net), &spec)| Net::restore(net, nic, spec));
        Ok(Self {
            rng: Rng::restore(rng)?,
            scsi: Scsi::restore(scsi, disks)?,
            blks: blks.collect::<Result<_, _>>()?,
            nets: nets.collect::<Result<_, _>>()?,
            requests: Requests::restore(requests, disks, memory)?,
            outbox: Outbox::default(),
        })
    }
}
