//! The disks on which the workloads run on the host: a file, for timing, and a model in memory.

use std::fs::{File, OpenOptions};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::Path;
use std::time::Duration;
use std::{io, thread};

use crate::host::{self, BLOCK_BYTES, Block, DISK_BLOCKS, Disk};

/// The size of the disk that the read and write workloads use.
pub const DISK_BYTES: u64 = DISK_BLOCKS * BLOCK_BYTES as u64;

pub(crate) struct MemoryDisk(Vec<u8>);

impl MemoryDisk {
    /// The disk as a job with this seed finds it.
    pub fn new(seed: u64) -> Self {
        let mut bytes = Vec::with_capacity(DISK_BYTES as usize);
        for number in 0..DISK_BLOCKS {
            bytes.extend_from_slice(&host::fresh_block(seed, number).0);
        }
        Self(bytes)
    }

    pub fn bytes(&self) -> &[u8] {
        &self.0
    }

    fn block(&mut self, number: u64) -> &mut [u8] {
        &mut self.0[number as usize * BLOCK_BYTES..][..BLOCK_BYTES]
    }
}

impl Disk for MemoryDisk {
    fn read(&mut self, number: u64, block: &mut Block) -> io::Result<()> {
        block.0.copy_from_slice(self.block(number));
        Ok(())
    }

    fn write(&mut self, number: u64, block: &Block) -> io::Result<()> {
        self.block(number).copy_from_slice(&block.0);
        Ok(())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

pub(crate) struct FileDisk {
    file: File,
    delay: Duration,
}

impl FileDisk {
    pub fn open(path: &Path, delay: Duration) -> io::Result<Self> {
        let open = |flags| OpenOptions::new().read(true).write(true).custom_flags(flags).open(path);
        let file = match open(libc::O_DIRECT | libc::O_DSYNC) {
            // The file system has no O_DIRECT.
            Err(error) if error.raw_os_error() == Some(libc::EINVAL) => open(libc::O_DSYNC),
            result => result,
        }?;
        Ok(Self { file, delay })
    }
}

impl Disk for FileDisk {
    fn read(&mut self, number: u64, block: &mut Block) -> io::Result<()> {
        thread::sleep(self.delay);
        self.file.read_exact_at(&mut block.0, number * BLOCK_BYTES as u64)
    }

    fn write(&mut self, number: u64, block: &Block) -> io::Result<()> {
        thread::sleep(self.delay);
        self.file.write_all_at(&block.0, number * BLOCK_BYTES as u64)
    }

    fn flush(&mut self) -> io::Result<()> {
        thread::sleep(self.delay);
        self.file.sync_data()
    }
}
