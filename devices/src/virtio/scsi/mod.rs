//! virtio-scsi: one target, with a logical unit for each disk.
//!
//! Only work on the data leaves the machine. An uncertain result becomes
//! `VIRTIO_SCSI_S_RESET`, which Linux retries: that is how rule P7 reaches an unmodified guest.

mod command;
mod control;
mod events;
mod operation;
mod pages;
mod state;
#[cfg(test)]
mod tests;

use proto::io::{DiskOp, DiskResult, MAX_OUTSTANDING_REQUESTS};
use proto::spec::{DiskBus, MAX_DISKS, Model};
use virtio_bindings::virtio_ids::VIRTIO_ID_SCSI;
use virtio_bindings::virtio_scsi::{
    VIRTIO_SCSI_CDB_DEFAULT_SIZE, VIRTIO_SCSI_F_CHANGE, VIRTIO_SCSI_F_HOTPLUG,
    VIRTIO_SCSI_S_BAD_TARGET, VIRTIO_SCSI_S_FAILURE, VIRTIO_SCSI_S_OK, VIRTIO_SCSI_S_OVERRUN,
    VIRTIO_SCSI_S_RESET, VIRTIO_SCSI_SENSE_DEFAULT_SIZE,
};
use vm_memory::GuestMemory;

use self::command::{Cdb, Command, MAX_TRANSFER_SECTORS, Sense};
use self::operation::Operation;
pub use self::state::ScsiState;
use super::chain::{Chain, MAX_DESCRIPTORS, Malformed};
use super::device::{Context, Device, field};
use super::disk::{Disk, Growth};
use super::requests::{Awaited, Requests, Sequel, Waiter};
use super::transport::{Identity, QUEUE_SIZE, Transport};

const CONTROL_QUEUE: usize = 0;
const EVENT_QUEUE: usize = 1;
const REQUEST_QUEUE: usize = 2;

/// A request up to its CDB: the LUN, the tag, the task attribute, the priority and the CRN.
const REQUEST_HEAD_BYTES: usize = 19;
/// A response up to its sense data.
const RESPONSE_HEAD_BYTES: usize = 12;
const EVENT_BYTES: u32 = 16;
const CONFIG_SENSE_SIZE: u32 = 20;
const CONFIG_CDB_SIZE: u32 = 24;

const STATUS_GOOD: u8 = 0;
const STATUS_CHECK_CONDITION: u8 = 2;
const STATUS_BUSY: u8 = 8;

/// How a command ends.
#[derive(Clone, Copy, Debug)]
enum Reply<'a> {
    /// With the data for the driver, if there is any.
    Good(&'a [u8]),
    CheckCondition(Sense),
    /// The driver should send it again.
    Busy,
    /// It did not reach the unit, or was cut short: a `VIRTIO_SCSI_S_*` code.
    Failed(u32),
}

/// A command as the driver queued it.
struct Request {
    /// `None` if it is for another target.
    lun: Option<usize>,
    cdb: Cdb,
    waiter: Waiter,
}

#[derive(Debug)]
pub(super) struct Scsi {
    model: Model,
    /// By logical unit number.
    units: Vec<Disk>,
    transport: Transport,
    sense_size: u8,
    cdb_size: u8,
}

fn identity(model: Model) -> Identity {
    // No disk comes or goes, but Linux offers buffers for events only with `HOTPLUG`.
    let newer = 1 << VIRTIO_SCSI_F_HOTPLUG | 1 << VIRTIO_SCSI_F_CHANGE;
    Identity { device_id: VIRTIO_ID_SCSI, features: 0, queues: 3 }.since_model_2(model, newer)
}

impl Scsi {
    pub(super) fn new(model: Model, disks: &[Disk]) -> Self {
        Self {
            model,
            units: Disk::all_on(DiskBus::Scsi, disks).collect(),
            transport: Transport::new(identity(model)),
            sense_size: VIRTIO_SCSI_SENSE_DEFAULT_SIZE as u8,
            cdb_size: VIRTIO_SCSI_CDB_DEFAULT_SIZE as u8,
        }
    }

    pub(super) fn units(&self) -> &[Disk] {
        &self.units
    }

    /// Whether the driver is known to repeat a command that ends with `VIRTIO_SCSI_S_RESET`.
    ///
    /// Firmware does not: it fails the read, and the boot with it. No feature promises a retry,
    /// but Linux and the built-in guest accept `CHANGE`, and SeaBIOS and OVMF leave it. Model 1
    /// has no firmware, and expects the retry of every driver.
    pub(super) fn driver_retries(&self) -> bool {
        self.model == Model::V1 || self.transport.negotiated(VIRTIO_SCSI_F_CHANGE)
    }

    pub(super) fn complete<M: GuestMemory>(
        &mut self,
        disk: u8,
        Awaited { op: _, waiter, sequel }: Awaited,
        result: &DiskResult,
        context: &mut Context<M>,
    ) {
        let reply = match result {
            DiskResult::Done if sequel == Some(Sequel::Flush) => {
                return context.submit(disk, Awaited { op: DiskOp::Flush, waiter, sequel: None });
            }
            DiskResult::Done => Reply::Good(&[]),
            DiskResult::Data(data) => Reply::Good(data),
            DiskResult::Uncertain => Reply::Failed(VIRTIO_SCSI_S_RESET),
        };
        let outcome = self.answer(&waiter, reply, context.memory);
        self.settle(outcome);
    }

    fn request_bytes(&self) -> usize {
        REQUEST_HEAD_BYTES + usize::from(self.cdb_size)
    }

    fn response_bytes(&self) -> usize {
        RESPONSE_HEAD_BYTES + usize::from(self.sense_size)
    }

    /// The logical unit that an address names, if it is on our target. With no disks there is none.
    fn lun(&self, address: [u8; 4]) -> Option<usize> {
        let [bus, target, high, low] = address;
        let ours = bus == 1 && target == 0 && !self.units.is_empty();
        ours.then_some(usize::from(u16::from_be_bytes([high & 0x3f, low])))
    }

    fn parse(&self, chain: &Chain, memory: &impl GuestMemory) -> Result<Request, Malformed> {
        let data_out = chain.readable.len().checked_sub(self.request_bytes()).ok_or(Malformed)?;
        if chain.writable.len() < self.response_bytes() {
            return Err(Malformed);
        }
        let mut header = [0; REQUEST_HEAD_BYTES + size_of::<Cdb>()];
        let present = header.len().min(self.request_bytes());
        chain.readable.read(memory, 0, &mut header[..present])?;
        let waiter = Waiter {
            head: chain.head,
            reply: chain.writable.clone(),
            tag: u64::from_le_bytes(field(&header, 8)),
            unused: data_out as u32,
        };
        let (lun, cdb) = (self.lun(field(&header, 0)), field(&header, REQUEST_HEAD_BYTES));
        Ok(Request { lun, cdb, waiter })
    }

    /// Answers a command or submits it. Returns `false` if it must wait for room.
    fn start<M: GuestMemory>(
        &mut self,
        chain: &Chain,
        context: &mut Context<M>,
    ) -> Result<bool, Malformed> {
        let memory = context.memory;
        let Request { lun, cdb, mut waiter } = self.parse(chain, memory)?;
        let data_out = waiter.unused as usize;
        let data_in = waiter.reply.len() - self.response_bytes();
        let Some(lun) = lun else {
            self.answer(&waiter, Reply::Failed(VIRTIO_SCSI_S_BAD_TARGET), memory)?;
            return Ok(true);
        };
        let command = command::unit_attention(&cdb, self.units.get_mut(lun))
            .unwrap_or_else(|| command::decode(&cdb, lun, &self.units));
        let reply = match &command {
            _ if data_in != 0 && data_out != 0 => Reply::Failed(VIRTIO_SCSI_S_FAILURE),
            Err(sense) => Reply::CheckCondition(*sense),
            Ok(command) if command.data_in() > data_in || command.data_out() > data_out => {
                Reply::Failed(VIRTIO_SCSI_S_OVERRUN)
            }
            Ok(Command::Answer(data)) => Reply::Good(data),
            Ok(Command::Request(operation)) => {
                let disk = self.units[lun];
                if !context.requests.admits(disk.index, operation.held_bytes()) {
                    return Ok(false);
                }
                let taken = operation.data_out();
                let data = chain.readable.read_aligned(memory, self.request_bytes(), taken)?;
                waiter.unused -= taken as u32;
                match operation.request(data, &disk) {
                    Ok(Some(op)) => {
                        let durable = matches!(operation, Operation::Write { durable: true, .. });
                        let sequel = durable.then_some(Sequel::Flush);
                        context.submit(disk.index, Awaited { op, waiter, sequel });
                        return Ok(true);
                    }
                    Ok(None) => Reply::Good(&[]),
                    Err(sense) => Reply::CheckCondition(sense),
                }
            }
        };
        self.answer(&waiter, reply, memory)?;
        Ok(true)
    }

    fn answer(
        &mut self,
        waiter: &Waiter,
        reply: Reply,
        memory: &impl GuestMemory,
    ) -> Result<(), Malformed> {
        let (mut status, mut code) = (STATUS_GOOD, VIRTIO_SCSI_S_OK);
        let (mut data, mut sense) = (&[][..], Vec::new());
        match reply {
            Reply::Good(bytes) => data = bytes,
            Reply::CheckCondition(why) => (status, sense) = (STATUS_CHECK_CONDITION, why.encode()),
            Reply::Busy => status = STATUS_BUSY,
            Reply::Failed(why) => code = why,
        }
        sense.truncate(self.sense_size.into());
        let written = self.response_bytes() + data.len();
        let unfilled = waiter.reply.len().checked_sub(written).ok_or(Malformed)?;
        let residual = waiter.unused.saturating_add(unfilled as u32);

        let mut response = Vec::with_capacity(self.response_bytes());
        response.extend((sense.len() as u32).to_le_bytes());
        response.extend(residual.to_le_bytes());
        response.extend([0, 0, status, code as u8]);
        response.extend(sense);
        response.resize(self.response_bytes(), 0);
        waiter.reply.write(memory, 0, &response)?;
        waiter.reply.write(memory, response.len(), data)?;
        self.transport.push(REQUEST_QUEUE, memory, waiter.head, written)
    }
}

impl Device for Scsi {
    fn transport(&mut self) -> &mut Transport {
        &mut self.transport
    }

    fn config(&self) -> Vec<u8> {
        let (request_queues, max_channel_and_target) = (1, 0);
        // The request and the response take a descriptor each.
        let seg_max = MAX_DESCRIPTORS as u32 - 2;
        let (cmd_per_lun, max_lun) = (MAX_OUTSTANDING_REQUESTS as u32, MAX_DISKS as u32 - 1);
        // The halves of a large write then overlap on their way through the link and the disks.
        let max_sectors = MAX_TRANSFER_SECTORS / if self.model >= Model::V2 { 2 } else { 1 };
        let words = [
            request_queues,
            seg_max,
            max_sectors,
            cmd_per_lun,
            EVENT_BYTES,
            self.sense_size.into(),
            self.cdb_size.into(),
            max_channel_and_target,
            max_lun,
        ];
        words.into_iter().flat_map(u32::to_le_bytes).collect()
    }

    fn write_config(&mut self, offset: u32, value: u32) {
        match (offset, u8::try_from(value)) {
            (CONFIG_SENSE_SIZE, Ok(size)) => self.sense_size = size,
            (CONFIG_CDB_SIZE, Ok(size)) => self.cdb_size = size,
            _ => {}
        }
    }

    fn serve<M: GuestMemory>(&mut self, context: &mut Context<M>) -> Result<(), Malformed> {
        for _ in 0..QUEUE_SIZE {
            let Some(chain) = self.transport.pop(REQUEST_QUEUE, context.memory)? else { break };
            if !self.start(&chain, context)? {
                self.transport.put_back(REQUEST_QUEUE);
                break;
            }
        }
        self.send_events(context.memory)?;
        self.serve_control(context)
    }

    fn stop(&mut self, requests: &mut Requests) {
        requests.orphan(|disk, _| self.units.iter().any(|unit| unit.index == disk));
        self.units.iter_mut().for_each(|unit| unit.growth = Growth::default());
        self.sense_size = VIRTIO_SCSI_SENSE_DEFAULT_SIZE as u8;
        self.cdb_size = VIRTIO_SCSI_CDB_DEFAULT_SIZE as u8;
    }
}
