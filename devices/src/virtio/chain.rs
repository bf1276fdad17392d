//! A descriptor chain, checked once and copied out of the guest's reach.

use proto::aligned;
use serde::{Deserialize, Serialize};
use virtio_queue::DescriptorChain;
use vm_memory::{Bytes, GuestAddress, GuestMemory, Permissions};

/// The most descriptors in a chain, indirect ones included.
pub(super) const MAX_DESCRIPTORS: usize = 256;

/// The driver broke the rules of its virtqueue. The device stops until it is reset.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Malformed;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
struct Segment {
    address: u64,
    length: u32,
}

/// Scattered pieces of guest memory, used as one run of bytes.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Buffer {
    segments: Vec<Segment>,
}

impl Buffer {
    pub(super) fn len(&self) -> usize {
        self.segments.iter().map(|segment| segment.length as usize).sum()
    }

    /// Whether a restored buffer is one that a chain could have given.
    pub(super) fn is_valid(&self, memory: &impl GuestMemory) -> bool {
        self.segments.len() <= MAX_DESCRIPTORS
            && self.segments.iter().all(|segment| segment.is_in(memory))
    }

    pub(super) fn read(
        &self,
        memory: &impl GuestMemory,
        offset: usize,
        into: &mut [u8],
    ) -> Result<(), Malformed> {
        self.for_each_piece(offset, into.len(), |address, range| {
            memory.read_slice(&mut into[range], address)
        })
    }

    /// The caller has limited `length`.
    pub(super) fn read_vec(
        &self,
        memory: &impl GuestMemory,
        offset: usize,
        length: usize,
    ) -> Result<Vec<u8>, Malformed> {
        let mut bytes = vec![0; length];
        self.read(memory, offset, &mut bytes)?;
        Ok(bytes)
    }

    /// As [`Self::read_vec`], for a disk's data. It starts on a page of the host's memory, so that
    /// direct I/O needs no second copy.
    pub(super) fn read_aligned(
        &self,
        memory: &impl GuestMemory,
        offset: usize,
        length: usize,
    ) -> Result<bytes::Bytes, Malformed> {
        if length < aligned::ALIGNMENT {
            return self.read_vec(memory, offset, length).map(Into::into);
        }
        aligned::filled(length, |bytes| {
            self.for_each_piece(offset, length, |address, range| {
                memory.write_all_volatile_to(address, bytes, range.len())
            })
        })
    }

    pub(super) fn write(
        &self,
        memory: &impl GuestMemory,
        offset: usize,
        bytes: &[u8],
    ) -> Result<(), Malformed> {
        self.for_each_piece(offset, bytes.len(), |address, range| {
            memory.write_slice(&bytes[range], address)
        })
    }

    /// Visits the pieces of `length` bytes from `offset`, each with its place among those bytes.
    fn for_each_piece<E>(
        &self,
        mut offset: usize,
        length: usize,
        mut visit: impl FnMut(GuestAddress, std::ops::Range<usize>) -> Result<(), E>,
    ) -> Result<(), Malformed> {
        let mut done = 0;
        for segment in &self.segments {
            let skipped = offset.min(segment.length as usize);
            let taken = (segment.length as usize - skipped).min(length - done);
            if taken != 0 {
                let address = GuestAddress(segment.address + skipped as u64);
                visit(address, done..done + taken).map_err(|_| Malformed)?;
            }
            offset -= skipped;
            done += taken;
        }
        if done == length { Ok(()) } else { Err(Malformed) }
    }
}

impl Segment {
    fn is_in(&self, memory: &impl GuestMemory) -> bool {
        memory.check_range(GuestAddress(self.address), self.length as usize, Permissions::ReadWrite)
    }
}

#[derive(Debug)]
pub(super) struct Chain {
    pub(super) head: u16,
    pub(super) readable: Buffer,
    pub(super) writable: Buffer,
}

impl Chain {
    pub(super) fn gather<M: GuestMemory>(
        descriptors: DescriptorChain<&M>,
        memory: &M,
    ) -> Result<Self, Malformed> {
        let head = descriptors.head_index();
        let (mut readable, mut writable) = (Buffer::default(), Buffer::default());
        for descriptor in descriptors.take(MAX_DESCRIPTORS) {
            let segment = Segment { address: descriptor.addr().0, length: descriptor.len() };
            let in_order = descriptor.is_write_only() || writable.segments.is_empty();
            if !in_order || !segment.is_in(memory) {
                return Err(Malformed);
            }
            let buffer = if descriptor.is_write_only() { &mut writable } else { &mut readable };
            buffer.segments.push(segment);
            if !descriptor.has_next() {
                return Ok(Self { head, readable, writable });
            }
        }
        // The walk ended before the chain did: a loop, a bad link or too many descriptors.
        Err(Malformed)
    }
}
