//! Who may use a disk, told by byte-range locks far beyond the end of any image.
//!
//! Every replica holds a shared lock on the one byte that stands for its machine, for as long as
//! it has the disk open, so the claim has no gap during a takeover. One replica at a time also
//! holds the writer's byte exclusively.

use std::fs::File;
use std::io;
use std::ops::Range;

use super::Problem;
use crate::sys::{Lock, is_locked, set_lock};

const MACHINES: i64 = 1 << 60;
const WRITING_MACHINES: Range<i64> = 4 * MACHINES..5 * MACHINES;
const READING_MACHINES: Range<i64> = 5 * MACHINES..6 * MACHINES;
const WRITER: i64 = 6 * MACHINES;
/// QEMU locks the first byte while it may write to an image, and will not while the second is held.
const QEMU_WRITES: i64 = 101;
const QEMU_MAY_NOT_WRITE: i64 = 201;

pub struct Locks {
    file: File,
}

impl Locks {
    pub fn claim(file: File, machine: u64, readonly: bool) -> Result<Self, Problem> {
        let locks = Self { file };
        match locks.try_claim((machine % MACHINES as u64) as i64, readonly) {
            Ok(true) => Ok(locks),
            Ok(false) => Err(Problem::InUse),
            Err(cause) => Err(Problem::Lock(cause)),
        }
    }

    /// Locks first and looks second, so of two machines that race, at least one sees the other.
    fn try_claim(&self, machine: i64, readonly: bool) -> io::Result<bool> {
        let file = &self.file;
        let has_others = |region: Range<i64>| -> io::Result<bool> {
            let ours = region.start + machine;
            Ok(is_locked(file, region.start..ours)? || is_locked(file, ours + 1..region.end)?)
        };
        let region = if readonly { READING_MACHINES } else { WRITING_MACHINES };
        Ok(set_lock(file, Lock::Shared, byte(region.start + machine))?
            && set_lock(file, Lock::Shared, byte(QEMU_MAY_NOT_WRITE))?
            && !is_locked(file, byte(QEMU_WRITES))?
            && !has_others(WRITING_MACHINES)?
            && (readonly || !has_others(READING_MACHINES)?))
    }

    /// Whether another replica of `machine` has claimed the file for writing.
    pub fn has_fellow(&self, machine: u64) -> io::Result<bool> {
        is_locked(&self.file, byte(WRITING_MACHINES.start + (machine % MACHINES as u64) as i64))
    }

    pub fn try_become_writer(&self) -> io::Result<bool> {
        set_lock(&self.file, Lock::Exclusive, byte(WRITER))
    }

    pub fn release_writer(&self) {
        // If this fails the lock lasts until the file is closed, which errs on the safe side.
        let _ = set_lock(&self.file, Lock::Released, byte(WRITER));
    }

    pub fn release_all(&self) {
        let _ = set_lock(&self.file, Lock::Released, 0..WRITER + 1);
    }
}

fn byte(offset: i64) -> Range<i64> {
    offset..offset + 1
}
