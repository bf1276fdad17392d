//! The two layers under a disk: a [`Store`] decides when data must be durable, and a [`Medium`]
//! is the file that it says so to.

use std::fs::File;
use std::io;
use std::ops::Range;

use bytes::Bytes;
use rustix::fs::{Advice, fadvise};

use super::cached::Cached;
use super::host_file::HostFile;
use super::shared::Shared;
use super::{Durability, Options};

/// Caches, and some devices, move data in units of this size whatever a request asks for.
pub const PAGE_BYTES: u64 = 4096;

/// Any call may fail and be repeated. Calls that run at once share no page, unless all are reads.
pub trait Store: Send + Sync {
    fn read(&self, offset: u64, length: usize) -> io::Result<Bytes>;
    fn write(&self, offset: u64, data: &Bytes) -> io::Result<()>;
    /// Makes every completed write durable.
    fn flush(&self) -> io::Result<()>;
    /// True only if the range is known to read as zeroes.
    fn is_hole(&self, range: Range<u64>) -> bool;
}

pub trait Medium: Send + Sync {
    fn read(&self, offset: u64, buffer: &mut [u8]) -> io::Result<()>;
    fn write(&self, offset: u64, data: &[u8]) -> io::Result<()>;
    /// After a failure, any write since the last success may be lost.
    fn sync(&self) -> io::Result<()>;
    fn is_hole(&self, range: Range<u64>) -> bool;
}

pub fn open(file: File, options: &Options) -> io::Result<Box<dyn Store>> {
    // Whatever last wrote the image may have left it in this host's cache. After a sync that
    // failed, that cache even holds clean pages that the storage never got.
    if !options.readonly {
        file.sync_data()?;
    }
    fadvise(&file, 0, None, Advice::DontNeed)?;
    Ok(match options.durability {
        Durability::Shared => Box::new(Shared::open(&file, options)?),
        Durability::Cached => Box::new(Cached::new(HostFile::new(file, options.volatile_cache)?)),
    })
}

/// The whole pages that `length` bytes at `offset` touch.
pub fn pages_around(offset: u64, length: usize) -> Range<u64> {
    offset - offset % PAGE_BYTES..(offset + length as u64).next_multiple_of(PAGE_BYTES)
}
