//! All that crosses the machine's edge. Inputs enter between epochs; outputs leave by the gate.

use bytes::Bytes;
use serde::{Deserialize, Serialize};

/// The most data that one disk request moves.
pub const MAX_DISK_TRANSFER: usize = 1 << 20;
/// The most disk requests that a machine has outstanding; further ones wait in their virtqueue.
pub const MAX_OUTSTANDING_REQUESTS: usize = 128;
/// The most write data that outstanding requests hold together.
pub const MAX_OUTSTANDING_BYTES: usize = 16 << 20;
/// Since model 2, a disk takes no further request while those outstanding move this much. All of it
/// may be on the link to a backup at once, ahead of a small reply.
pub const MAX_BYTES_IN_FLIGHT: usize = 4 << 20;
/// The same for a further write. Some must pass the gate while the storage is busy with the others.
pub const MAX_WRITE_BYTES_IN_FLIGHT: usize = 8 << 20;
/// What a frame holds besides its payload: an Ethernet header with one VLAN tag, and no checksum.
pub const FRAME_HEADER_BYTES: usize = 18;
/// The longest Ethernet frame at the standard MTU.
pub const MAX_FRAME_BYTES: usize = 1500 + FRAME_HEADER_BYTES;
/// The longest Ethernet frame at the largest MTU.
pub const MAX_JUMBO_FRAME_BYTES: usize = crate::spec::MAX_MTU as usize + FRAME_HEADER_BYTES;

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Input {
    /// The host's clock, in nanoseconds since the machine first started (the paper's Tme).
    Clock {
        nanos: u64,
    },
    /// Bytes for the guest's console. `offset` counts every byte that it ever received.
    Console {
        offset: u64,
        bytes: Bytes,
    },
    Disk {
        request: RequestId,
        result: DiskResult,
    },
    /// On an interface with offloads, a header comes before the frame. So it does in an output.
    Packet {
        nic: u8,
        frame: Bytes,
    },
    Entropy {
        bytes: Bytes,
    },
    PowerButton,
    /// A disk has grown to this size on every replica. Since model 2.
    DiskResized {
        disk: u8,
        bytes: u64,
    },
    /// The machine was started from a snapshot, at this time since 1970. Since model 2.
    Restored {
        unix_nanos: u64,
        /// Random, so that a guest can tell two restores of one snapshot apart.
        generation_id: [u8; 16],
    },
}

impl Input {
    /// The size of the data that it carries.
    pub fn bytes(&self) -> usize {
        match self {
            Self::Console { bytes, .. }
            | Self::Entropy { bytes }
            | Self::Packet { frame: bytes, .. }
            | Self::Disk { result: DiskResult::Data(bytes), .. } => bytes.len(),
            _ => 0,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Output {
    /// Bytes from the guest's console. `offset` counts every byte that it ever sent.
    Console {
        offset: u64,
        bytes: Bytes,
    },
    Disk(DiskRequest),
    Packet {
        nic: u8,
        frame: Bytes,
    },
}

/// Numbers a machine's disk requests in order. No number is used twice, even across reboots.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct RequestId(pub u64);

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct DiskRequest {
    pub id: RequestId,
    /// An index into the machine's disks.
    pub disk: u8,
    pub op: DiskOp,
}

/// Offsets and lengths are in bytes, whole sectors, and inside the disk.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum DiskOp {
    Read {
        offset: u64,
        length: u32,
    },
    Write {
        offset: u64,
        data: Bytes,
    },
    Flush,
    /// The guest no longer needs these bytes. Since model 2.
    Discard {
        offset: u64,
        length: u64,
    },
    /// With `unmap`, the back end may free the bytes' storage. Since model 2.
    WriteZeroes {
        offset: u64,
        length: u64,
        unmap: bool,
    },
    /// Makes the disk this long. It comes from the operator, never from a guest. Since model 2.
    Grow {
        bytes: u64,
    },
}

/// A back end retries a failing disk until it works, so no result says "error".
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum DiskResult {
    /// A request other than a read is complete.
    Done,
    /// A read's data, all of it.
    Data(Bytes),
    /// The request may or may not have been performed, and the driver must retry it (rule P7).
    Uncertain,
}
