//! The control queue: task management, which aborts commands and resets units.
//!
//! Once a function is complete the driver frees the buffers of the commands that it named. So
//! those commands are answered first, wherever they are, and their disk requests become orphans.

use virtio_bindings::virtio_scsi::*;
use vm_memory::GuestMemory;

use super::{CONTROL_QUEUE, REQUEST_QUEUE, Reply, Request, Scsi};
use crate::virtio::chain::{Chain, Malformed};
use crate::virtio::device::{Context, field};
use crate::virtio::transport::QUEUE_SIZE;

/// The type, the subtype, the LUN and the tag.
const TMF_REQUEST_BYTES: usize = 24;
const FUNCTION_COMPLETE: u32 = VIRTIO_SCSI_S_OK;

/// The commands that a function names. `None` stands for all.
#[derive(Clone, Copy)]
struct Scope {
    disk: Option<u8>,
    tag: Option<u64>,
}

impl Scope {
    fn covers(self, disk: u8, tag: u64) -> bool {
        self.disk.is_none_or(|named| named == disk) && self.tag.is_none_or(|named| named == tag)
    }
}

impl Scsi {
    pub(super) fn serve_control<M: GuestMemory>(
        &mut self,
        context: &mut Context<M>,
    ) -> Result<(), Malformed> {
        let memory = context.memory;
        // Shared by all the functions, so that one notification does a bounded amount of work.
        let mut allowance = usize::from(QUEUE_SIZE);
        for _ in 0..QUEUE_SIZE {
            let Some(chain) = self.transport.pop(CONTROL_QUEUE, memory)? else { break };
            let mut kind = [0; 4];
            chain.readable.read(memory, 0, &mut kind)?;
            let response: &[u8] = match u32::from_le_bytes(kind) {
                VIRTIO_SCSI_T_TMF => &[self.manage(&chain, context, &mut allowance)? as u8],
                // No asynchronous event is supported.
                VIRTIO_SCSI_T_AN_QUERY | VIRTIO_SCSI_T_AN_SUBSCRIBE => {
                    &[0, 0, 0, 0, VIRTIO_SCSI_S_OK as u8]
                }
                _ => return Err(Malformed),
            };
            chain.writable.write(memory, 0, response)?;
            self.transport.push(CONTROL_QUEUE, memory, chain.head, response.len())?;
        }
        Ok(())
    }

    /// Performs a task management function, and returns its response code.
    fn manage<M: GuestMemory>(
        &mut self,
        chain: &Chain,
        context: &mut Context<M>,
        allowance: &mut usize,
    ) -> Result<u32, Malformed> {
        let mut request = [0; TMF_REQUEST_BYTES];
        chain.readable.read(context.memory, 0, &mut request)?;
        let function = u32::from_le_bytes(field(&request, 4));
        let Some(lun) = self.lun(field(&request, 8)) else { return Ok(VIRTIO_SCSI_S_BAD_TARGET) };
        let disk = match self.units.get(lun) {
            _ if function == VIRTIO_SCSI_T_TMF_I_T_NEXUS_RESET => None,
            Some(unit) => Some(unit.index),
            None => return Ok(VIRTIO_SCSI_S_INCORRECT_LUN),
        };
        let one = Scope { disk, tag: Some(u64::from_le_bytes(field(&request, 16))) };
        let all = Scope { disk, tag: None };
        // With no code, the function only asks.
        let (scope, code) = match function {
            VIRTIO_SCSI_T_TMF_ABORT_TASK => (one, Some(VIRTIO_SCSI_S_ABORTED)),
            VIRTIO_SCSI_T_TMF_ABORT_TASK_SET | VIRTIO_SCSI_T_TMF_CLEAR_TASK_SET => {
                (all, Some(VIRTIO_SCSI_S_ABORTED))
            }
            VIRTIO_SCSI_T_TMF_LOGICAL_UNIT_RESET | VIRTIO_SCSI_T_TMF_I_T_NEXUS_RESET => {
                (all, Some(VIRTIO_SCSI_S_RESET))
            }
            VIRTIO_SCSI_T_TMF_QUERY_TASK => (one, None),
            VIRTIO_SCSI_T_TMF_QUERY_TASK_SET => (all, None),
            _ => return Ok(VIRTIO_SCSI_S_FUNCTION_REJECTED),
        };
        self.empty_request_queue(scope, code, context.memory, allowance)?;

        let named =
            |disk, tag| scope.covers(disk, tag) && self.units.iter().any(|unit| unit.index == disk);
        let Some(code) = code else {
            let found = context.requests.any_awaited(named);
            return Ok(if found { VIRTIO_SCSI_S_FUNCTION_SUCCEEDED } else { FUNCTION_COMPLETE });
        };
        for waiter in context.requests.orphan(named) {
            self.answer(&waiter, Reply::Failed(code), context.memory)?;
        }
        Ok(FUNCTION_COMPLETE)
    }

    /// Answers the commands that still wait for room. A ring gives them up only in order, so
    /// those that the function does not end are sent back as busy, and the driver queues them anew.
    fn empty_request_queue(
        &mut self,
        scope: Scope,
        code: Option<u32>,
        memory: &impl GuestMemory,
        allowance: &mut usize,
    ) -> Result<(), Malformed> {
        while let Some(chain) = self.transport.pop(REQUEST_QUEUE, memory)? {
            *allowance = allowance.checked_sub(1).ok_or(Malformed)?;
            let Request { lun, cdb: _, waiter } = self.parse(&chain, memory)?;
            let unit = lun.and_then(|lun| self.units.get(lun));
            let named = unit.is_some_and(|unit| scope.covers(unit.index, waiter.tag));
            let reply = code.filter(|_| named).map_or(Reply::Busy, Reply::Failed);
            self.answer(&waiter, reply, memory)?;
        }
        Ok(())
    }
}
