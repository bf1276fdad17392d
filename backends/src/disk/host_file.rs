//! An open file, and a model of a cache over it that dies with this process.
//!
//! Processes on one host share its page cache, so killing one loses no write, synced or not. The
//! model loses what a dying host would. It goes only by what the kernel would go by: the flags
//! that the file was really opened with, and calls to sync.

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::num::NonZeroU64;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::Mutex;

use bytes::Bytes;
use proto::aligned;
use proto::spec::SECTOR_BYTES;
use rustix::fs::{
    Advice, AtFlags, FallocateFlags, SeekFrom, StatxFlags, fadvise, fallocate, fcntl_getfl, seek,
    statx,
};
use rustix::io::Errno;

use super::store::{Clear, Medium};
use crate::sys::{read_into_room, start_writeback};

const SECTOR: usize = SECTOR_BYTES as usize;

pub struct HostFile {
    file: File,
    is_device: bool,
    /// Keeps one extension from cutting off another.
    extending: Mutex<()>,
    /// Sectors that have been written and not synced, by offset.
    volatile: Option<Mutex<BTreeMap<u64, Vec<u8>>>>,
}

impl HostFile {
    pub fn new(file: File, volatile_cache: bool) -> io::Result<Self> {
        let writes_through = fcntl_getfl(&file)?.bits() & libc::O_DSYNC as u32 != 0;
        let volatile = (volatile_cache && !writes_through).then(Mutex::default);
        Ok(Self {
            is_device: !file.metadata()?.is_file(),
            file,
            extending: Mutex::new(()),
            volatile,
        })
    }

    /// Drops the kernel's clean copies of these pages.
    pub fn forget(&self, pages: Range<u64>) -> io::Result<()> {
        match NonZeroU64::new(pages.end - pages.start) {
            None => Ok(()),
            length => Ok(fadvise(&self.file, pages.start, length, Advice::DontNeed)?),
        }
    }
}

impl Medium for HostFile {
    fn bytes(&self) -> io::Result<u64> {
        if self.is_device {
            return Ok(seek(&self.file, SeekFrom::End(0))?);
        }
        // Another host may have extended the file, so a network file system must ask its server.
        let flags = AtFlags::EMPTY_PATH | AtFlags::STATX_FORCE_SYNC;
        Ok(statx(&self.file, "", flags, StatxFlags::SIZE)?.stx_size)
    }

    fn max_bytes(&self) -> io::Result<u64> {
        if self.is_device {
            return self.bytes();
        }
        // A file system refuses a seek beyond the largest file that it can hold.
        let (mut possible, mut impossible) = (0, 1 << 63);
        while impossible - possible > 1 {
            let middle = u64::midpoint(possible, impossible);
            match seek(&self.file, SeekFrom::Start(middle)) {
                Ok(_) => possible = middle,
                Err(Errno::INVAL) => impossible = middle,
                Err(errno) => return Err(errno.into()),
            }
        }
        Ok(possible)
    }

    fn extend(&self, bytes: u64) -> io::Result<()> {
        let _extending = self.extending.lock().unwrap();
        if self.bytes()? >= bytes {
            Ok(())
        } else if self.is_device {
            Err(io::Error::new(io::ErrorKind::StorageFull, "the block device is too small"))
        } else {
            self.file.set_len(bytes)
        }
    }

    fn clear(&self, range: Range<u64>, clear: Clear) -> io::Result<bool> {
        let modes: &[_] = match clear {
            Clear::Zero => &[FallocateFlags::ZERO_RANGE, FallocateFlags::PUNCH_HOLE],
            Clear::Unmap => &[FallocateFlags::PUNCH_HOLE, FallocateFlags::ZERO_RANGE],
            Clear::Discard => &[FallocateFlags::PUNCH_HOLE],
        };
        let mut dirty = self.volatile.as_ref().map(|dirty| dirty.lock().unwrap());
        for &mode in modes {
            let length = range.end - range.start;
            match fallocate(&self.file, mode | FallocateFlags::KEEP_SIZE, range.start, length) {
                Ok(()) => {
                    dirty.iter_mut().for_each(|dirty| dirty.retain(|at, _| !range.contains(at)));
                    return Ok(true);
                }
                // A device refuses a range that is not in its own sectors, or that it has cached.
                Err(Errno::OPNOTSUPP | Errno::INVAL | Errno::BUSY) => {}
                Err(errno) => return Err(errno.into()),
            }
        }
        Ok(false)
    }

    fn read(&self, offset: u64, length: usize) -> io::Result<Bytes> {
        // Locked first, or a sync could move a sector from the model to the file unseen.
        let dirty = self.volatile.as_ref().map(|dirty| dirty.lock().unwrap());
        aligned::filled(length, |buffer| {
            let (start, mut done) = (buffer.len(), 0);
            while done < length {
                match read_into_room(&self.file, offset + done as u64, length - done, buffer)? {
                    0 => return Err(io::Error::other("it has been truncated")),
                    count => done += count,
                }
            }
            let range = offset..offset + length as u64;
            for (at, sector) in dirty.iter().flat_map(|dirty| dirty.range(range.clone())) {
                buffer[start + (at - offset) as usize..][..SECTOR].copy_from_slice(sector);
            }
            Ok(())
        })
    }

    fn write(&self, offset: u64, data: &[u8]) -> io::Result<()> {
        let Some(dirty) = &self.volatile else { return self.file.write_all_at(data, offset) };
        let sectors = (offset..).step_by(SECTOR).zip(data.chunks(SECTOR).map(<[u8]>::to_vec));
        dirty.lock().unwrap().extend(sectors);
        Ok(())
    }

    fn start_sync(&self, range: Range<u64>) {
        // The next sync reports whatever fails here.
        let _ = start_writeback(&self.file, range);
    }

    fn sync(&self) -> io::Result<()> {
        if let Some(dirty) = &self.volatile {
            let mut dirty = dirty.lock().unwrap();
            // Like the kernel, the model forgets dirty data that it failed to write.
            for (offset, sector) in std::mem::take(&mut *dirty) {
                self.file.write_all_at(&sector, offset)?;
            }
        }
        self.file.sync_data()
    }

    fn is_hole(&self, range: Range<u64>) -> bool {
        let dirty = self.volatile.as_ref().map(|dirty| dirty.lock().unwrap());
        if dirty.as_ref().is_some_and(|dirty| dirty.range(range.clone()).next().is_some()) {
            return false;
        }
        match seek(&self.file, SeekFrom::Data(range.start)) {
            Ok(data) => data >= range.end,
            // No data follows: a hole up to the end, unless the file has been cut short.
            Err(Errno::NXIO) => self.file.metadata().is_ok_and(|file| file.len() >= range.end),
            Err(_) => false,
        }
    }
}
