//! A disk that another host may take over at any moment.
//!
//! That host could not flush our cache, so a write completes only once the storage has it. And
//! that host may have written since we last looked, so no read is answered from our cache.

use std::fs::{File, OpenOptions};
use std::io::{self, Write};
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::os::unix::fs::OpenOptionsExt;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;

use bytes::Bytes;
use proto::aligned;
use rustix::fs::{Advice, fadvise};

use super::Options;
use super::host_file::HostFile;
use super::store::{Clear, Medium, Store, clear_by_writing, pages_around};

pub struct Shared {
    /// Bypasses the cache. Some file systems cannot, and some not for a single sector.
    direct: Option<HostFile>,
    /// Goes through the cache, which is emptied around each use.
    buffered: HostFile,
    /// How often the file has been extended, and how many of those times are durable.
    extensions: AtomicU64,
    durable_extensions: AtomicU64,
}

impl Shared {
    pub fn open(file: &File, options: &Options) -> io::Result<Self> {
        // By descriptor, so that it is the file that was checked and locked.
        let reopen = |flags| {
            OpenOptions::new()
                .read(true)
                .write(!options.readonly)
                .custom_flags(libc::O_DSYNC | flags)
                .open(format!("/proc/self/fd/{}", file.as_raw_fd()))
        };
        let direct = match reopen(libc::O_DIRECT) {
            Err(cause) if cause.kind() == io::ErrorKind::InvalidInput => None,
            other => Some(HostFile::new(other?, options.volatile_cache)?),
        };
        let buffered = reopen(0)?;
        // Reading ahead would cache pages that no request then drops.
        fadvise(&buffered, 0, None, Advice::Random)?;
        let buffered = HostFile::new(buffered, options.volatile_cache)?;
        Ok(Self { direct, buffered, extensions: 0.into(), durable_extensions: 0.into() })
    }

    fn transfer<T>(
        &self,
        pages: Range<u64>,
        transfer: impl Fn(&HostFile) -> io::Result<T>,
    ) -> io::Result<T> {
        if let Some(direct) = &self.direct {
            match transfer(direct) {
                Err(cause) if cause.kind() == io::ErrorKind::InvalidInput => {}
                outcome => return outcome,
            }
        }
        self.buffered.forget(pages.clone())?;
        let outcome = transfer(&self.buffered)?;
        self.buffered.forget(pages).map(|()| outcome)
    }
}

impl Store for Shared {
    fn bytes(&self) -> io::Result<u64> {
        self.buffered.bytes()
    }

    fn max_bytes(&self) -> io::Result<u64> {
        self.buffered.max_bytes()
    }

    fn read(&self, offset: u64, length: usize) -> io::Result<Bytes> {
        self.transfer(pages_around(offset, length), |file| file.read(offset, length))
    }

    fn write(&self, offset: u64, data: &Bytes) -> io::Result<()> {
        let data = match data.as_ptr().addr().is_multiple_of(aligned::ALIGNMENT) {
            true => data.clone(),
            false => aligned::filled(data.len(), |buffer| buffer.write_all(data))?,
        };
        let extensions = self.extensions.load(SeqCst);
        self.transfer(pages_around(offset, data.len()), |file| file.write(offset, &data))?;
        self.durable_extensions.fetch_max(extensions, SeqCst);
        Ok(())
    }

    fn clear(&self, range: Range<u64>, clear: Clear) -> io::Result<()> {
        match self.buffered.clear(range.clone(), clear)? {
            false => clear_by_writing(self, range, clear),
            true if clear == Clear::Discard => Ok(()),
            // `O_DSYNC` covers only writes.
            true => self.buffered.sync(),
        }
    }

    fn extend(&self, bytes: u64) -> io::Result<()> {
        self.buffered.extend(bytes)?;
        self.extensions.fetch_add(1, SeqCst);
        Ok(())
    }

    /// Every completed write is durable already, with the length that the file had when it began.
    fn flush(&self) -> io::Result<()> {
        let extensions = self.extensions.load(SeqCst);
        if self.durable_extensions.load(SeqCst) < extensions {
            self.buffered.sync()?;
            self.durable_extensions.fetch_max(extensions, SeqCst);
        }
        Ok(())
    }

    fn is_hole(&self, range: Range<u64>) -> bool {
        self.buffered.is_hole(range)
    }
}
