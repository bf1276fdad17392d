//! The virtio-mmio transport, version 2: a device's registers and its split virtqueues.

mod state;
#[cfg(test)]
mod tests;

use std::sync::atomic::Ordering;

use virtio_bindings::virtio_config::{
    VIRTIO_CONFIG_S_DRIVER_OK, VIRTIO_CONFIG_S_FEATURES_OK, VIRTIO_CONFIG_S_NEEDS_RESET,
    VIRTIO_F_VERSION_1,
};
use virtio_bindings::virtio_mmio::*;
use virtio_bindings::virtio_ring::{VIRTIO_RING_F_INDIRECT_DESC, VRING_AVAIL_F_NO_INTERRUPT};
use virtio_queue::{Queue, QueueOwnedT, QueueT};
use vm_memory::{Bytes, GuestAddress, GuestMemory};

use self::state::Registers;
pub use self::state::TransportState;
use super::chain::{Chain, MAX_DESCRIPTORS, Malformed};
use crate::Irq;

pub(super) const QUEUE_SIZE: u16 = MAX_DESCRIPTORS as u16;

const MAGIC: u32 = u32::from_le_bytes(*b"virt");
const VERSION: u32 = 2;
const VENDOR: u32 = u32::from_le_bytes(*b"UNDR");
const COMMON_FEATURES: u64 = 1 << VIRTIO_F_VERSION_1 | 1 << VIRTIO_RING_F_INDIRECT_DESC;
const RUNNING: u32 = VIRTIO_CONFIG_S_FEATURES_OK | VIRTIO_CONFIG_S_DRIVER_OK;

/// What kind of device sits behind a transport.
#[derive(Clone, Copy, Debug)]
pub(super) struct Identity {
    pub(super) device_id: u32,
    pub(super) features: u64,
    pub(super) queues: usize,
}

/// What a write to a register asks of the device.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Event {
    /// Look at the queues.
    Notified,
    /// The driver took its buffers back: forget them all.
    Stopped,
}

#[derive(Debug)]
pub(super) struct Transport {
    identity: Identity,
    registers: Registers,
    queues: Vec<Queue>,
    /// Taken after every access and input, so never part of the state.
    edge: bool,
}

impl Transport {
    pub(super) fn new(identity: Identity) -> Self {
        let queue = |_| Queue::new(QUEUE_SIZE).expect("the size is a power of two");
        let queues = (0..identity.queues).map(queue).collect();
        Self { identity, registers: Registers::default(), queues, edge: false }
    }

    pub(super) fn reset(&mut self) {
        *self = Self::new(self.identity);
    }

    pub(super) fn is_running(&self) -> bool {
        self.registers.status & (RUNNING | VIRTIO_CONFIG_S_NEEDS_RESET) == RUNNING
    }

    /// Stops the device until the driver resets it.
    pub(super) fn fail(&mut self) {
        if self.is_running() {
            self.registers.status |= VIRTIO_CONFIG_S_NEEDS_RESET;
            self.interrupt(VIRTIO_MMIO_INT_CONFIG);
        }
    }

    pub(super) fn take_irq(&mut self) -> Irq {
        Irq { edge: std::mem::take(&mut self.edge), level: self.registers.interrupt_status != 0 }
    }

    pub(super) fn read(&self, offset: u32) -> u32 {
        let registers = &self.registers;
        let queue = self.queues.get(registers.queue_select as usize);
        match offset {
            VIRTIO_MMIO_MAGIC_VALUE => MAGIC,
            VIRTIO_MMIO_VERSION => VERSION,
            VIRTIO_MMIO_DEVICE_ID => self.identity.device_id,
            VIRTIO_MMIO_VENDOR_ID => VENDOR,
            VIRTIO_MMIO_DEVICE_FEATURES => match registers.device_features_select {
                half @ (0 | 1) => (self.offered_features() >> (32 * half)) as u32,
                _ => 0,
            },
            VIRTIO_MMIO_QUEUE_NUM_MAX => queue.map_or(0, |queue| queue.max_size().into()),
            VIRTIO_MMIO_QUEUE_READY => queue.is_some_and(Queue::ready).into(),
            VIRTIO_MMIO_INTERRUPT_STATUS => registers.interrupt_status,
            VIRTIO_MMIO_STATUS => registers.status,
            // A length of all ones says that there is no shared memory region.
            VIRTIO_MMIO_SHM_LEN_LOW | VIRTIO_MMIO_SHM_LEN_HIGH => u32::MAX,
            _ => 0,
        }
    }

    pub(super) fn write(&mut self, offset: u32, value: u32) -> Option<Event> {
        let registers = &mut self.registers;
        match offset {
            VIRTIO_MMIO_DEVICE_FEATURES_SEL => registers.device_features_select = value,
            VIRTIO_MMIO_DRIVER_FEATURES_SEL => registers.driver_features_select = value,
            VIRTIO_MMIO_DRIVER_FEATURES if registers.status & VIRTIO_CONFIG_S_FEATURES_OK == 0 => {
                let select = registers.driver_features_select as usize;
                *registers.driver_features.get_mut(select)? = value;
            }
            VIRTIO_MMIO_QUEUE_SEL => registers.queue_select = value,
            VIRTIO_MMIO_QUEUE_READY => return self.set_queue_ready(value == 1),
            VIRTIO_MMIO_QUEUE_NOTIFY => return Some(Event::Notified),
            VIRTIO_MMIO_INTERRUPT_ACK => registers.interrupt_status &= !value,
            VIRTIO_MMIO_STATUS => return self.set_status(value),
            _ => self.configure_queue(offset, value),
        }
        None
    }

    /// Takes the next chain that the driver has made available.
    pub(super) fn pop<M: GuestMemory>(
        &mut self,
        queue: usize,
        memory: &M,
    ) -> Result<Option<Chain>, Malformed> {
        if !self.is_running() || !self.queues[queue].ready() {
            return Ok(None);
        }
        let next = self.queues[queue].iter(memory).map_err(|_| Malformed)?.next();
        next.map(|descriptors| Chain::gather(descriptors, memory)).transpose()
    }

    /// Leaves the chain that was just taken in its queue, for later.
    pub(super) fn put_back(&mut self, queue: usize) {
        self.queues[queue].go_to_previous_position();
    }

    /// Returns a chain to the driver, with `written` bytes in it.
    pub(super) fn push(
        &mut self,
        queue: usize,
        memory: &impl GuestMemory,
        head: u16,
        written: usize,
    ) -> Result<(), Malformed> {
        let queue = &mut self.queues[queue];
        queue.add_used(memory, head, written as u32).map_err(|_| Malformed)?;
        let flags: u16 = memory
            .load(GuestAddress(queue.avail_ring()), Ordering::Relaxed)
            .map_err(|_| Malformed)?;
        if u32::from(flags) & VRING_AVAIL_F_NO_INTERRUPT == 0 {
            self.interrupt(VIRTIO_MMIO_INT_VRING);
        }
        Ok(())
    }

    fn interrupt(&mut self, cause: u32) {
        self.registers.interrupt_status |= cause;
        self.edge = true;
    }

    fn offered_features(&self) -> u64 {
        COMMON_FEATURES | self.identity.features
    }

    fn set_status(&mut self, value: u32) -> Option<Event> {
        if value == 0 {
            self.reset();
            return Some(Event::Stopped);
        }
        let [low, high] = self.registers.driver_features.map(u64::from);
        let features = high << 32 | low;
        let acceptable =
            features & !self.offered_features() == 0 && features & 1 << VIRTIO_F_VERSION_1 != 0;
        let refused = if acceptable { 0 } else { VIRTIO_CONFIG_S_FEATURES_OK };
        // Only a reset clears a bit.
        self.registers.status |= value & u32::from(u8::MAX) & !refused;
        // A driver may fill its queues before it says that it is ready.
        self.is_running().then_some(Event::Notified)
    }

    fn set_queue_ready(&mut self, ready: bool) -> Option<Event> {
        let queue = self.queues.get_mut(self.registers.queue_select as usize)?;
        let withdrawn = queue.ready() && !ready;
        queue.set_ready(ready);
        withdrawn.then(|| {
            self.fail();
            Event::Stopped
        })
    }

    fn configure_queue(&mut self, offset: u32, value: u32) {
        let selected = self.queues.get_mut(self.registers.queue_select as usize);
        let Some(queue) = selected.filter(|queue| !queue.ready()) else { return };
        match offset {
            VIRTIO_MMIO_QUEUE_NUM => queue.set_size(value.try_into().unwrap_or(0)),
            VIRTIO_MMIO_QUEUE_DESC_LOW => queue.set_desc_table_address(Some(value), None),
            VIRTIO_MMIO_QUEUE_DESC_HIGH => queue.set_desc_table_address(None, Some(value)),
            VIRTIO_MMIO_QUEUE_AVAIL_LOW => queue.set_avail_ring_address(Some(value), None),
            VIRTIO_MMIO_QUEUE_AVAIL_HIGH => queue.set_avail_ring_address(None, Some(value)),
            VIRTIO_MMIO_QUEUE_USED_LOW => queue.set_used_ring_address(Some(value), None),
            VIRTIO_MMIO_QUEUE_USED_HIGH => queue.set_used_ring_address(None, Some(value)),
            _ => {}
        }
    }
}
