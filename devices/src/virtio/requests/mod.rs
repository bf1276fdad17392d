//! The machine's outstanding disk requests, shared by virtio-scsi and virtio-blk.
//!
//! A request that the host has been given cannot be called back. When its driver stops waiting (a
//! reset, a reboot or an abort) it becomes an *orphan*: it stays outstanding, its result goes
//! nowhere, and its disk takes nothing new until it is done. So an old write never lands after a
//! newer one, and old read data never reaches memory that the guest has reused.

mod sequel;
mod state;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;

use proto::io::{
    DiskOp, DiskRequest, DiskResult, MAX_BYTES_IN_FLIGHT, MAX_DISK_TRANSFER, MAX_OUTSTANDING_BYTES,
    MAX_OUTSTANDING_REQUESTS, MAX_WRITE_BYTES_IN_FLIGHT, RequestId,
};
use proto::spec::{DiskBus, Model, SECTOR_BYTES};

pub(super) use self::sequel::Sequel;
use self::state::Pending;
pub use self::state::RequestsState;
pub(super) use self::state::Waiter;
use super::disk::{Disk, MAX_ZEROED_SECTORS};
use crate::InputError;

/// A disk request that has left the machine and has no result yet.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Outstanding {
    pub request: DiskRequest,
    /// The guest time of its submission.
    pub submitted_nanos: u64,
    /// Whether a driver waits for it and would retry it after [`DiskResult::Uncertain`].
    pub driver_retries: bool,
}

/// A request that a driver waits for.
#[derive(Debug)]
pub(super) struct Awaited {
    pub(super) op: DiskOp,
    pub(super) waiter: Waiter,
    pub(super) sequel: Option<Sequel>,
}

#[derive(Debug)]
pub(super) struct Requests {
    disks: Vec<Disk>,
    state: RequestsState,
    /// Always empty in machine model 1.
    sequels: BTreeMap<RequestId, Sequel>,
}

impl Requests {
    pub(super) fn new(disks: &[Disk]) -> Self {
        Self { disks: disks.to_vec(), state: RequestsState::default(), sequels: BTreeMap::new() }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.state.pending.is_empty()
    }

    pub(super) fn grow(&mut self, disk: u8, bytes: u64) {
        self.disks[usize::from(disk)].spec.bytes = bytes;
    }

    /// Whether `disk` may take a request that carries `write_bytes` now.
    pub(super) fn admits(&self, disk: u8, write_bytes: usize) -> bool {
        let pending = &self.state.pending;
        let most = if write_bytes == 0 { MAX_BYTES_IN_FLIGHT } else { MAX_WRITE_BYTES_IN_FLIGHT };
        pending.len() < MAX_OUTSTANDING_REQUESTS
            && self.state.write_bytes() + write_bytes <= MAX_OUTSTANDING_BYTES
            && !pending.iter().any(|held| held.request.disk == disk && held.waiter.is_none())
            && (self.disks[usize::from(disk)].model == Model::V1
                || self.bytes_in_flight(disk) < most)
    }

    fn bytes_in_flight(&self, disk: u8) -> usize {
        let bytes = |pending: &Pending| match pending.request.op {
            _ if pending.request.disk != disk => 0,
            DiskOp::Read { length, .. } => length as usize,
            DiskOp::Write { ref data, .. } => data.len(),
            _ => 0,
        };
        self.state.pending.iter().map(bytes).sum()
    }

    /// Numbers and records a request that [`Requests::admits`] allowed.
    pub(super) fn submit(&mut self, disk: u8, awaited: Awaited, now: u64) -> DiskRequest {
        let Awaited { op, waiter, sequel } = awaited;
        let request = DiskRequest { id: RequestId(self.state.next_id), disk, op };
        assert!(self.is_possible(&request), "a device made a request that its disk cannot serve");
        self.state.next_id += 1;
        let pending =
            Pending { request: request.clone(), submitted_nanos: now, waiter: Some(waiter) };
        self.state.pending.push(pending);
        self.sequels.extend(sequel.map(|sequel| (request.id, sequel)));
        request
    }

    /// Ends a request. Returns its disk, and who waits for it unless it is an orphan.
    pub(super) fn finish(
        &mut self,
        id: RequestId,
        result: &DiskResult,
    ) -> Result<(u8, Option<Awaited>), InputError> {
        let found = self.state.pending.binary_search_by_key(&id, |pending| pending.request.id);
        let position = found.map_err(|_| InputError::UnknownRequest(id.0))?;
        let request = &self.state.pending[position].request;
        match (&request.op, result) {
            (_, DiskResult::Uncertain) if self.is_scsi(request) => {}
            (_, DiskResult::Uncertain) => return Err(InputError::UncertainOnBlk(id.0)),
            (DiskOp::Read { length, .. }, DiskResult::Data(data))
                if data.len() == *length as usize => {}
            (DiskOp::Read { .. }, _) | (_, DiskResult::Data(_)) => {
                return Err(InputError::WrongResult(id.0));
            }
            (_, DiskResult::Done) => {}
        }
        let Pending { request, submitted_nanos: _, waiter } = self.state.pending.remove(position);
        let sequel = self.sequels.remove(&id);
        Ok((request.disk, waiter.map(|waiter| Awaited { op: request.op, waiter, sequel })))
    }

    /// Makes orphans of the requests that `chosen` picks by disk and tag. Returns their waiters.
    pub(super) fn orphan(&mut self, chosen: impl Fn(u8, u64) -> bool) -> Vec<Waiter> {
        let take = |pending: &mut Pending| {
            pending.waiter.take_if(|waiter| chosen(pending.request.disk, waiter.tag))
        };
        self.state.pending.iter_mut().filter_map(take).collect()
    }

    /// Whether a driver waits for a request that `chosen` picks by disk and tag.
    pub(super) fn any_awaited(&self, chosen: impl Fn(u8, u64) -> bool) -> bool {
        self.state.pending.iter().any(|pending| {
            pending.waiter.as_ref().is_some_and(|waiter| chosen(pending.request.disk, waiter.tag))
        })
    }

    pub(super) fn outstanding(&self, scsi_driver_retries: bool) -> Vec<Outstanding> {
        let describe = |pending: &Pending| Outstanding {
            request: pending.request.clone(),
            submitted_nanos: pending.submitted_nanos,
            driver_retries: scsi_driver_retries
                && pending.waiter.is_some()
                && self.is_scsi(&pending.request),
        };
        self.state.pending.iter().map(describe).collect()
    }

    fn is_scsi(&self, request: &DiskRequest) -> bool {
        self.disks[usize::from(request.disk)].spec.bus == DiskBus::Scsi
    }

    /// Whether a request keeps the promises that `proto` makes to the back ends.
    fn is_possible(&self, request: &DiskRequest) -> bool {
        let Some(disk) = self.disks.get(usize::from(request.disk)) else { return false };
        let transfer = MAX_DISK_TRANSFER as u64;
        let zeroed = u64::from(MAX_ZEROED_SECTORS) * SECTOR_BYTES;
        let (allowed, offset, length, most) = match request.op {
            DiskOp::Read { offset, length } => (true, offset, length.into(), transfer),
            DiskOp::Write { offset, ref data } => {
                (!disk.spec.readonly, offset, data.len() as u64, transfer)
            }
            DiskOp::Flush => return !disk.spec.readonly,
            DiskOp::Discard { offset, length }
            | DiskOp::WriteZeroes { offset, length, unmap: true } => {
                (disk.discards(), offset, length, zeroed)
            }
            DiskOp::WriteZeroes { offset, length, unmap: false } => {
                (disk.writes_zeroes(), offset, length, zeroed)
            }
            DiskOp::Grow { .. } => return false,
        };
        allowed
            && (offset | length).is_multiple_of(SECTOR_BYTES)
            && (1..=most).contains(&length)
            && offset.checked_add(length).is_some_and(|end| end <= disk.spec.bytes)
    }
}
