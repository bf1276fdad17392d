//! virtio-net, with no offloads: every frame is whole, and carries its own checksums.

mod state;
#[cfg(test)]
mod tests;

use std::collections::VecDeque;

use bytes::Bytes;
use proto::io::MAX_FRAME_BYTES;
use proto::spec::NicSpec;
use virtio_bindings::virtio_ids::VIRTIO_ID_NET;
use virtio_bindings::virtio_net::{
    VIRTIO_NET_F_MAC, VIRTIO_NET_F_MTU, VIRTIO_NET_F_STATUS, VIRTIO_NET_S_LINK_UP,
};
use vm_memory::GuestMemory;

pub use self::state::NetState;
use super::chain::Malformed;
use super::device::{Context, Device};
use super::requests::Requests;
use super::transport::{Identity, QUEUE_SIZE, Transport};

const IDENTITY: Identity = Identity {
    device_id: VIRTIO_ID_NET,
    features: 1 << VIRTIO_NET_F_MAC | 1 << VIRTIO_NET_F_MTU | 1 << VIRTIO_NET_F_STATUS,
    queues: 2,
};
const RECEIVE_QUEUE: usize = 0;
const TRANSMIT_QUEUE: usize = 1;

/// The most received frames that wait for the driver's buffers.
const MAX_BACKLOG: usize = 64;
const MTU: u16 = 1500;
const ETHERNET_HEADER_BYTES: usize = 14;
/// A `virtio_net_hdr` that says only "one buffer".
const HEADER: [u8; 12] = [0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 1, 0];

#[derive(Debug)]
pub(super) struct Net {
    index: u8,
    spec: NicSpec,
    transport: Transport,
    backlog: VecDeque<Bytes>,
}

impl Net {
    pub(super) fn new(index: u8, spec: NicSpec) -> Self {
        Self { index, spec, transport: Transport::new(IDENTITY), backlog: VecDeque::new() }
    }

    pub(super) fn has_room(&self) -> bool {
        self.backlog.len() < MAX_BACKLOG
    }

    pub(super) fn receive(&mut self, frame: &Bytes, memory: &impl GuestMemory) {
        if self.transport.is_running() && self.has_room() {
            self.backlog.push_back(frame.clone());
            let outcome = self.drain_backlog(memory);
            self.settle(outcome);
        }
    }

    fn drain_backlog(&mut self, memory: &impl GuestMemory) -> Result<(), Malformed> {
        while let Some(frame) = self.backlog.front() {
            let Some(chain) = self.transport.pop(RECEIVE_QUEUE, memory)? else { break };
            let mut written = HEADER.len() + frame.len();
            if written <= chain.writable.len() {
                chain.writable.write(memory, 0, &HEADER)?;
                chain.writable.write(memory, HEADER.len(), frame)?;
            } else {
                // The driver counts an empty buffer as a frame lost.
                written = 0;
            }
            self.transport.push(RECEIVE_QUEUE, memory, chain.head, written)?;
            self.backlog.pop_front();
        }
        Ok(())
    }

    fn transmit<M: GuestMemory>(&mut self, context: &mut Context<M>) -> Result<(), Malformed> {
        for _ in 0..QUEUE_SIZE {
            let Some(chain) = self.transport.pop(TRANSMIT_QUEUE, context.memory)? else { break };
            let length = chain.readable.len().saturating_sub(HEADER.len());
            if (ETHERNET_HEADER_BYTES..=MAX_FRAME_BYTES).contains(&length) {
                let frame = chain.readable.read_vec(context.memory, HEADER.len(), length)?;
                context.outbox.send_frame(self.index, frame);
            }
            self.transport.push(TRANSMIT_QUEUE, context.memory, chain.head, 0)?;
        }
        Ok(())
    }
}

impl Device for Net {
    fn transport(&mut self) -> &mut Transport {
        &mut self.transport
    }

    fn config(&self) -> Vec<u8> {
        let (status, queue_pairs) = (VIRTIO_NET_S_LINK_UP as u16, 1);
        let words = [status, queue_pairs, MTU].map(u16::to_le_bytes);
        [&self.spec.mac, words.as_flattened()].concat()
    }

    fn serve<M: GuestMemory>(&mut self, context: &mut Context<M>) -> Result<(), Malformed> {
        self.drain_backlog(context.memory)?;
        self.transmit(context)
    }

    fn stop(&mut self, _: &mut Requests) {
        self.backlog.clear();
    }
}
