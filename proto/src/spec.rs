//! The description of a machine: all that is fixed for its life, and the same on every replica.

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use crate::bounded::at_most;

/// Version of the processor and devices that a guest sees, and of their saved state.
pub const MACHINE_MODEL: u32 = 1;

pub const MIN_MEMORY_BYTES: u64 = 64 << 20;
pub const MAX_MEMORY_BYTES: u64 = 16 << 30;
pub const MAX_DISKS: usize = 8;
pub const MAX_NICS: usize = 4;
pub const MAX_EPOCH_LENGTH: u64 = 1 << 30;
pub const SECTOR_BYTES: u64 = 512;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct MachineSpec {
    /// A whole number of 4 KiB pages.
    pub memory_bytes: u64,
    /// The length of a full epoch, in the engine's unit.
    pub epoch_length: u64,
    pub tsc_khz: u32,
    /// The real-time clock at guest time zero, in nanoseconds since 1970.
    pub boot_unix_nanos: u64,
    #[serde(deserialize_with = "at_most::<MAX_DISKS, _, _>")]
    pub disks: Vec<DiskSpec>,
    #[serde(deserialize_with = "at_most::<MAX_NICS, _, _>")]
    pub nics: Vec<NicSpec>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct DiskSpec {
    pub bytes: u64,
    pub bus: DiskBus,
    pub readonly: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum DiskBus {
    /// virtio-scsi, whose driver retries an uncertain completion.
    #[default]
    Scsi,
    /// virtio-blk, which has no such status: the monitor reissues the request.
    Blk,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct NicSpec {
    pub mac: [u8; 6],
}

/// What a machine boots, and boots again when its guest reboots.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct BootImage {
    /// A bzImage or an ELF file, as the user gave it.
    pub kernel: Bytes,
    pub initramfs: Option<Bytes>,
    /// The user's part of the command line.
    pub cmdline: String,
}

/// What an engine counts to end an epoch.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Unit {
    Instructions,
    ConditionalBranches,
    /// Nothing: epochs end by the host's clock, and no replica can reproduce them.
    Uncounted,
}

impl Unit {
    pub fn name(self) -> &'static str {
        match self {
            Self::Instructions => "instructions",
            Self::ConditionalBranches => "conditional branches",
            Self::Uncounted => "uncounted",
        }
    }
}
