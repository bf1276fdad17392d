//! The two layers under a disk: a [`Store`] decides when data must be durable, and a [`Medium`]
//! is the file that it says so to. A qcow2 image is a store on top of other stores.

use std::fs::File;
use std::io;
use std::ops::Range;

use bytes::Bytes;
use rustix::fs::{Advice, fadvise};

use super::cached::Cached;
use super::host_file::HostFile;
use super::shared::Shared;
use super::{BLOCK_BYTES, Durability, Options};

/// Caches, and some devices, move data in units of this size whatever a request asks for.
pub const PAGE_BYTES: u64 = 4096;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Clear {
    /// The range reads as zeros, and keeps its space where that is possible.
    Zero,
    /// The range reads as zeros, and its space is freed where that is possible.
    Unmap,
    /// Nobody will read the range. Its space is freed where that is possible.
    Discard,
}

/// This replica's time as the disk's writer.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Turn {
    Begins,
    Ends,
}

/// Any call may fail and be repeated. Calls that run at once share no page, unless all are reads.
pub trait Store: Send + Sync {
    fn bytes(&self) -> io::Result<u64>;
    /// The size that it can be extended to.
    fn max_bytes(&self) -> io::Result<u64>;
    fn read(&self, offset: u64, length: usize) -> io::Result<Bytes>;
    fn write(&self, offset: u64, data: &Bytes) -> io::Result<()>;
    /// As durable as a write.
    fn clear(&self, range: Range<u64>, clear: Clear) -> io::Result<()>;
    /// Adds zeros until it has at least `bytes`. That is durable after a flush.
    fn extend(&self, bytes: u64) -> io::Result<()>;
    /// Makes every completed write durable.
    fn flush(&self) -> io::Result<()>;
    /// Whether so much is unsynced that a later write or flush would have to wait long.
    fn wants_sync(&self) -> bool {
        false
    }
    /// Syncs beside the requests, if that is still wanted. The next write meets any failure.
    fn sync_ahead(&self) {}
    /// True only if the range is known to read as zeroes.
    fn is_hole(&self, range: Range<u64>) -> bool;
    /// Says that another replica may have written, or may from now on. Never blocks.
    fn note_turn(&self, _: Turn) {}

    fn has_data_file(&self) -> bool {
        false
    }
}

pub trait Medium: Send + Sync {
    fn bytes(&self) -> io::Result<u64>;
    fn max_bytes(&self) -> io::Result<u64>;
    fn extend(&self, bytes: u64) -> io::Result<()>;
    /// Zeroes a range without writing to it. False if the storage cannot.
    fn clear(&self, range: Range<u64>, clear: Clear) -> io::Result<bool>;
    fn read(&self, offset: u64, length: usize) -> io::Result<Bytes>;
    fn write(&self, offset: u64, data: &[u8]) -> io::Result<()>;
    /// Begins to send a written range to the storage. It promises nothing.
    fn start_sync(&self, range: Range<u64>);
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

/// Clears a range of a store whose medium cannot. Holes stay holes.
pub fn clear_by_writing(store: &dyn Store, range: Range<u64>, clear: Clear) -> io::Result<()> {
    if clear == Clear::Discard {
        return Ok(());
    }
    for offset in range.clone().step_by(BLOCK_BYTES as usize) {
        let length = BLOCK_BYTES.min(range.end - offset) as usize;
        let zeros = Bytes::from(vec![0; length]);
        if store.read(offset, length)? != zeros {
            store.write(offset, &zeros)?;
        }
    }
    Ok(())
}

/// `None` for a whole block that is known to be zeros.
pub fn read_unless_hole(store: &dyn Store, block: Range<u64>) -> io::Result<Option<Bytes>> {
    let length = block.end - block.start;
    if length == BLOCK_BYTES && store.is_hole(block.clone()) {
        return Ok(None);
    }
    store.read(block.start, length as usize).map(Some)
}

/// The whole pages that `length` bytes at `offset` touch.
pub fn pages_around(offset: u64, length: usize) -> Range<u64> {
    offset - offset % PAGE_BYTES..(offset + length as u64).next_multiple_of(PAGE_BYTES)
}
