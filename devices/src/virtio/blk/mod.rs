//! virtio-blk. It has no status that makes a driver retry, so its results are never uncertain.

mod state;
#[cfg(test)]
mod tests;

use proto::io::{DiskOp, DiskResult, MAX_DISK_TRANSFER};
use proto::spec::SECTOR_BYTES;
use virtio_bindings::virtio_blk::{
    VIRTIO_BLK_F_FLUSH, VIRTIO_BLK_F_RO, VIRTIO_BLK_F_SEG_MAX, VIRTIO_BLK_F_SIZE_MAX,
    VIRTIO_BLK_ID_BYTES, VIRTIO_BLK_S_IOERR, VIRTIO_BLK_S_OK, VIRTIO_BLK_S_UNSUPP,
    VIRTIO_BLK_T_FLUSH, VIRTIO_BLK_T_GET_ID, VIRTIO_BLK_T_IN, VIRTIO_BLK_T_OUT,
};
use virtio_bindings::virtio_ids::VIRTIO_ID_BLOCK;
use vm_memory::GuestMemory;

pub use self::state::BlkState;
use super::chain::{Chain, MAX_DESCRIPTORS, Malformed};
use super::device::{Context, Device, field};
use super::requests::{Disk, Requests, Waiter};
use super::transport::{Identity, QUEUE_SIZE, Transport};

const REQUEST_QUEUE: usize = 0;
/// The type, a reserved word and the sector.
const HEADER_BYTES: usize = 16;
/// The header and the status take a descriptor each.
const SEG_MAX: usize = MAX_DESCRIPTORS - 2;
/// A driver learns the largest transfer only as the product of this and `SEG_MAX`.
const SIZE_MAX: usize = MAX_DISK_TRANSFER / MAX_DESCRIPTORS;

/// What a request comes to.
enum Action {
    Answer {
        status: u32,
        data: Vec<u8>,
    },
    Submit(DiskOp),
    /// There is no room for it yet.
    Wait,
}

#[derive(Debug)]
pub(super) struct Blk {
    disk: Disk,
    transport: Transport,
}

fn identity(disk: Disk) -> Identity {
    let features = 1 << VIRTIO_BLK_F_SIZE_MAX
        | 1 << VIRTIO_BLK_F_SEG_MAX
        | 1 << VIRTIO_BLK_F_FLUSH
        | u64::from(disk.spec.readonly) << VIRTIO_BLK_F_RO;
    Identity { device_id: VIRTIO_ID_BLOCK, features, queues: 1 }
}

impl Blk {
    pub(super) fn new(disk: Disk) -> Self {
        Self { disk, transport: Transport::new(identity(disk)) }
    }

    pub(super) fn serves(&self, disk: u8) -> bool {
        self.disk.index == disk
    }

    pub(super) fn complete(
        &mut self,
        waiter: &Waiter,
        result: &DiskResult,
        memory: &impl GuestMemory,
    ) {
        let data = if let DiskResult::Data(data) = result { &data[..] } else { &[] };
        let outcome = self.answer(waiter, VIRTIO_BLK_S_OK, data, memory);
        self.settle(outcome);
    }

    fn answer(
        &mut self,
        waiter: &Waiter,
        status: u32,
        data: &[u8],
        memory: &impl GuestMemory,
    ) -> Result<(), Malformed> {
        let status_offset = waiter.reply.len().checked_sub(1).ok_or(Malformed)?;
        waiter.reply.write(memory, 0, data)?;
        waiter.reply.write(memory, status_offset, &[status as u8])?;
        self.transport.push(REQUEST_QUEUE, memory, waiter.head, data.len() + 1)
    }

    fn decide<M: GuestMemory>(
        &self,
        chain: &Chain,
        context: &Context<M>,
    ) -> Result<Action, Malformed> {
        let mut header = [0; HEADER_BYTES];
        chain.readable.read(context.memory, 0, &mut header)?;
        let sector = u64::from_le_bytes(field(&header, 8));
        let data_in = chain.writable.len().checked_sub(1).ok_or(Malformed)?;
        let data_out = chain.readable.len() - HEADER_BYTES;

        let plain = |status| Action::Answer { status, data: Vec::new() };
        let admitted = |bytes| context.requests.admits(self.disk.index, bytes);
        let readonly = self.disk.spec.readonly;
        Ok(match u32::from_le_bytes(field(&header, 0)) {
            VIRTIO_BLK_T_IN if !self.fits(sector, data_in) => plain(VIRTIO_BLK_S_IOERR),
            VIRTIO_BLK_T_IN if data_in == 0 => plain(VIRTIO_BLK_S_OK),
            VIRTIO_BLK_T_IN if admitted(0) => Action::Submit(DiskOp::Read {
                offset: sector * SECTOR_BYTES,
                length: data_in as u32,
            }),
            VIRTIO_BLK_T_OUT if readonly || !self.fits(sector, data_out) => {
                plain(VIRTIO_BLK_S_IOERR)
            }
            VIRTIO_BLK_T_OUT if data_out == 0 => plain(VIRTIO_BLK_S_OK),
            VIRTIO_BLK_T_OUT if admitted(data_out) => Action::Submit(DiskOp::Write {
                offset: sector * SECTOR_BYTES,
                data: chain.readable.read_vec(context.memory, HEADER_BYTES, data_out)?.into(),
            }),
            VIRTIO_BLK_T_FLUSH if readonly => plain(VIRTIO_BLK_S_OK),
            VIRTIO_BLK_T_FLUSH if admitted(0) => Action::Submit(DiskOp::Flush),
            VIRTIO_BLK_T_IN | VIRTIO_BLK_T_OUT | VIRTIO_BLK_T_FLUSH => Action::Wait,
            VIRTIO_BLK_T_GET_ID => {
                let mut data = self.disk.serial_number().into_bytes();
                data.resize(data_in.min(VIRTIO_BLK_ID_BYTES as usize), 0);
                Action::Answer { status: VIRTIO_BLK_S_OK, data }
            }
            _ => plain(VIRTIO_BLK_S_UNSUPP),
        })
    }

    fn fits(&self, sector: u64, bytes: usize) -> bool {
        bytes <= MAX_DISK_TRANSFER
            && (bytes as u64).is_multiple_of(SECTOR_BYTES)
            && self.disk.contains(sector, bytes as u64 / SECTOR_BYTES)
    }
}

impl Device for Blk {
    fn transport(&mut self) -> &mut Transport {
        &mut self.transport
    }

    fn config(&self) -> Vec<u8> {
        let limits = [SIZE_MAX as u32, SEG_MAX as u32].map(u32::to_le_bytes);
        [&self.disk.sectors().to_le_bytes(), limits.as_flattened()].concat()
    }

    fn serve<M: GuestMemory>(&mut self, context: &mut Context<M>) -> Result<(), Malformed> {
        for _ in 0..QUEUE_SIZE {
            let Some(chain) = self.transport.pop(REQUEST_QUEUE, context.memory)? else { break };
            let action = self.decide(&chain, context)?;
            let waiter = Waiter { head: chain.head, reply: chain.writable, tag: 0, unused: 0 };
            match action {
                Action::Answer { status, data } => {
                    self.answer(&waiter, status, &data, context.memory)?;
                }
                Action::Submit(op) => context.submit(self.disk.index, op, waiter),
                Action::Wait => {
                    self.transport.put_back(REQUEST_QUEUE);
                    break;
                }
            }
        }
        Ok(())
    }

    fn stop(&mut self, requests: &mut Requests) {
        requests.orphan(|disk, _| self.serves(disk));
    }
}
