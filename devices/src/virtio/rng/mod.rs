//! virtio-rng. Randomness is an input: a buffer waits in its queue until the monitor brings some.

mod state;
#[cfg(test)]
mod tests;

use virtio_bindings::virtio_ids::VIRTIO_ID_RNG;
use vm_memory::GuestMemory;

pub use self::state::RngState;
use super::chain::Malformed;
use super::device::{Context, Device};
use super::requests::Requests;
use super::transport::{Identity, QUEUE_SIZE, Transport};

const IDENTITY: Identity = Identity { device_id: VIRTIO_ID_RNG, features: 0, queues: 1 };
const REQUEST_QUEUE: usize = 0;
/// The most that the device asks for at once. A driver must take a partly filled buffer.
const MAX_WANTED: usize = 4096;

#[derive(Debug)]
pub(super) struct Rng {
    transport: Transport,
    /// The size of the first waiting buffer.
    wanted: usize,
}

impl Rng {
    pub(super) fn new() -> Self {
        Self { transport: Transport::new(IDENTITY), wanted: 0 }
    }

    #[inline]
    pub(super) fn wanted(&self) -> usize {
        self.wanted
    }

    pub(super) fn receive(&mut self, bytes: &[u8], memory: &impl GuestMemory) {
        let outcome = self.fill(bytes, memory);
        self.settle(outcome);
    }

    fn fill(&mut self, mut bytes: &[u8], memory: &impl GuestMemory) -> Result<(), Malformed> {
        self.wanted = 0;
        for _ in 0..=QUEUE_SIZE {
            let Some(chain) = self.transport.pop(REQUEST_QUEUE, memory)? else { break };
            let room = chain.writable.len();
            if room == 0 {
                return Err(Malformed);
            }
            if bytes.is_empty() {
                self.transport.put_back(REQUEST_QUEUE);
                self.wanted = room.min(MAX_WANTED);
                break;
            }
            let (given, rest) = bytes.split_at(room.min(bytes.len()));
            chain.writable.write(memory, 0, given)?;
            self.transport.push(REQUEST_QUEUE, memory, chain.head, given.len())?;
            bytes = rest;
        }
        Ok(())
    }
}

impl Device for Rng {
    fn transport(&mut self) -> &mut Transport {
        &mut self.transport
    }

    fn config(&self) -> Vec<u8> {
        Vec::new()
    }

    fn serve<M: GuestMemory>(&mut self, context: &mut Context<M>) -> Result<(), Malformed> {
        self.fill(&[], context.memory)
    }

    fn stop(&mut self, _: &mut Requests) {
        self.wanted = 0;
    }
}
