//! The saved form of the outstanding requests, with the data of their writes.

use proto::bounded::at_most;
use proto::io::{DiskOp, DiskRequest, MAX_OUTSTANDING_BYTES, MAX_OUTSTANDING_REQUESTS};
use serde::{Deserialize, Serialize};
use vm_memory::GuestMemory;

use super::Requests;
use crate::virtio::chain::Buffer;
use crate::virtio::disk::Disk;
use crate::{MAX_COUNTER, StateError};

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct RequestsState {
    pub(super) next_id: u64,
    /// In the order of their ids.
    #[serde(deserialize_with = "at_most::<{ proto::io::MAX_OUTSTANDING_REQUESTS }, _, _>")]
    pub(super) pending: Vec<Pending>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Pending {
    pub(super) request: DiskRequest,
    pub(super) submitted_nanos: u64,
    /// `None` for an orphan.
    pub(super) waiter: Option<Waiter>,
}

/// The descriptor chain that waits for a request's result.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(in crate::virtio) struct Waiter {
    pub(in crate::virtio) head: u16,
    pub(in crate::virtio) reply: Buffer,
    /// The driver's name for a SCSI command.
    pub(in crate::virtio) tag: u64,
    /// Bytes of a SCSI command's data-out buffer that the request leaves unused.
    pub(in crate::virtio) unused: u32,
}

impl RequestsState {
    /// Leaves a state that is good only for hashing.
    pub fn forget_write_data(&mut self) {
        for pending in &mut self.pending {
            if let DiskOp::Write { data, .. } = &mut pending.request.op {
                data.clear();
            }
        }
    }

    pub(super) fn write_bytes(&self) -> usize {
        let bytes = |pending: &Pending| match &pending.request.op {
            DiskOp::Write { data, .. } => data.len(),
            _ => 0,
        };
        self.pending.iter().map(bytes).sum()
    }
}

impl Requests {
    pub(in crate::virtio) fn save(&self) -> RequestsState {
        let Self { disks: _, state, sequels: _ } = self;
        state.clone()
    }

    pub(in crate::virtio) fn restore(
        state: &RequestsState,
        disks: &[Disk],
        memory: &impl GuestMemory,
    ) -> Result<Self, StateError> {
        let RequestsState { next_id, pending } = state;
        let bounded = pending.len() <= MAX_OUTSTANDING_REQUESTS
            && state.write_bytes() <= MAX_OUTSTANDING_BYTES;
        StateError::unless(bounded, "too many disk requests are outstanding")?;
        let ids = pending.iter().map(|pending| pending.request.id.0).chain([*next_id, MAX_COUNTER]);
        StateError::unless(ids.is_sorted_by(|a, b| a < b), "disk requests are out of order")?;
        let requests = Self { state: state.clone(), ..Self::new(disks) };
        for Pending { request, submitted_nanos: _, waiter } in pending {
            StateError::unless(requests.is_possible(request), "a request does not fit its disk")?;
            let in_memory = waiter.as_ref().is_none_or(|waiter| waiter.reply.is_valid(memory));
            StateError::unless(in_memory, "a disk request's buffer is outside the guest's memory")?;
        }
        Ok(requests)
    }
}
