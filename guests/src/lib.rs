//! The built-in guest: a bare-metal program that runs one [`Job`], checks its own results, prints
//! a [`Report`] and powers off. Its source is in `builtin/`.
//!
//! The workloads' C code is also compiled for the host. That copy is the denominator of normalized
//! performance, and tells what the guest must print and leave on its disk.

mod disk;
mod host;
mod job;
mod report;

pub use disk::DISK_BYTES;
pub use job::{Expected, Job, UnknownWorkload, Workload};
pub use report::Report;

/// The guest, as an ELF file that is entered by Linux's 64-bit boot protocol.
pub const KERNEL: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/guest.elf"));
