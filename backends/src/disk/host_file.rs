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

use proto::spec::SECTOR_BYTES;
use rustix::fs::{Advice, SeekFrom, fadvise, fcntl_getfl, seek};
use rustix::io::Errno;

use super::store::Medium;

const SECTOR: usize = SECTOR_BYTES as usize;

pub struct HostFile {
    file: File,
    /// Sectors that have been written and not synced, by offset.
    volatile: Option<Mutex<BTreeMap<u64, Vec<u8>>>>,
}

impl HostFile {
    pub fn new(file: File, volatile_cache: bool) -> io::Result<Self> {
        let writes_through = fcntl_getfl(&file)?.bits() & libc::O_DSYNC as u32 != 0;
        Ok(Self { file, volatile: (volatile_cache && !writes_through).then(Mutex::default) })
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
    fn read(&self, offset: u64, buffer: &mut [u8]) -> io::Result<()> {
        // Locked first, or a sync could move a sector from the model to the file unseen.
        let dirty = self.volatile.as_ref().map(|dirty| dirty.lock().unwrap());
        self.file.read_exact_at(buffer, offset).map_err(|cause| match cause.kind() {
            io::ErrorKind::UnexpectedEof => io::Error::other("it has been truncated"),
            _ => cause,
        })?;
        let range = offset..offset + buffer.len() as u64;
        for (at, sector) in dirty.iter().flat_map(|dirty| dirty.range(range.clone())) {
            buffer[(at - offset) as usize..][..SECTOR].copy_from_slice(sector);
        }
        Ok(())
    }

    fn write(&self, offset: u64, data: &[u8]) -> io::Result<()> {
        let Some(dirty) = &self.volatile else { return self.file.write_all_at(data, offset) };
        let sectors = (offset..).step_by(SECTOR).zip(data.chunks(SECTOR).map(<[u8]>::to_vec));
        dirty.lock().unwrap().extend(sectors);
        Ok(())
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
