//! The hashes by which replicas find out that they differ. They are part of the machine model.

use proto::io::{DiskOp, DiskRequest, Output};
use serde::Serialize;
use twox_hash::XxHash3_64;

#[inline]
pub(crate) fn chain<const N: usize>(digest: u64, words: [u64; N]) -> u64 {
    XxHash3_64::oneshot_with_seed(digest, words.map(u64::to_le_bytes).as_flattened())
}

pub(crate) fn chain_output(digest: u64, output: &Output) -> u64 {
    // The first word tells the kinds apart.
    let (words, data): ([u64; 5], &[u8]) = match output {
        Output::Console { offset, bytes } => ([0, *offset, 0, 0, 0], bytes),
        Output::Packet { nic, frame } => ([1, (*nic).into(), 0, 0, 0], frame),
        Output::Disk(DiskRequest { id, disk, op }) => {
            let disk = u64::from(*disk);
            match op {
                DiskOp::Read { offset, length } => {
                    ([2, id.0, disk, *offset, (*length).into()], &[])
                }
                DiskOp::Write { offset, data } => ([3, id.0, disk, *offset, 0], data),
                DiskOp::Flush => ([4, id.0, disk, 0, 0], &[]),
                DiskOp::Discard { offset, length } => ([5, id.0, disk, *offset, *length], &[]),
                DiskOp::WriteZeroes { offset, length, unmap } => {
                    ([6 + u64::from(*unmap), id.0, disk, *offset, *length], &[])
                }
                DiskOp::Grow { bytes } => ([8, id.0, disk, *bytes, 0], &[]),
            }
        }
    };
    XxHash3_64::oneshot_with_seed(chain(digest, words), data)
}

/// A hash of a piece of state, by its stored form.
pub(crate) fn of(state: &impl Serialize) -> u64 {
    XxHash3_64::oneshot(&crate::state::encode(state))
}
