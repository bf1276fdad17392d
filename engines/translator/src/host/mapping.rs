//! Host memory with special needs: the code cache's two views, and memory below 2 GiB.

use std::io;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::ptr::{self, NonNull};

use epoch::EngineError;
use libc::{MAP_SHARED, PROT_EXEC, PROT_READ, PROT_WRITE};

fn failed(operation: &'static str) -> EngineError {
    EngineError::Host { operation, source: io::Error::last_os_error() }
}

pub struct Mapping {
    start: NonNull<u8>,
    bytes: usize,
}

impl Mapping {
    fn new(bytes: usize, protection: i32, flags: i32, fd: i32) -> Option<Self> {
        // SAFETY: the kernel picks the address, so no existing memory changes.
        let start = unsafe { libc::mmap(ptr::null_mut(), bytes, protection, flags, fd, 0) };
        NonNull::new(start.cast())
            .filter(|_| start != libc::MAP_FAILED)
            .map(|start| Self { start, bytes })
    }

    /// Zeros that an instruction can reach with a 32-bit address, on huge pages if possible.
    pub fn low(bytes: usize) -> Result<Self, EngineError> {
        let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_32BIT;
        let mapping = Self::new(bytes, PROT_READ | PROT_WRITE, flags, -1)
            .ok_or_else(|| failed("mapping the translator's tables"))?;
        // SAFETY: the range is ours, and the advice changes no contents.
        unsafe { libc::madvise(mapping.start.as_ptr().cast(), bytes, libc::MADV_HUGEPAGE) };
        Ok(mapping)
    }

    pub fn start(&self) -> NonNull<u8> {
        self.start
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: the range is ours, and its owner keeps no pointer beyond our life.
        unsafe { libc::munmap(self.start.as_ptr().cast(), self.bytes) };
    }
}

/// Memory for compiled code. One view can be written and another executed; neither can be both.
pub struct CodeMemory {
    writable: Mapping,
    executable: Mapping,
}

impl CodeMemory {
    pub fn new(bytes: usize) -> Result<Self, EngineError> {
        // SAFETY: the name is a C string.
        let fd = unsafe { libc::memfd_create(c"understudy-code".as_ptr(), libc::MFD_CLOEXEC) };
        if fd < 0 {
            return Err(failed("creating the code cache"));
        }
        // SAFETY: the descriptor is new, and nobody else owns it.
        let file = std::fs::File::from(unsafe { OwnedFd::from_raw_fd(fd) });
        file.set_len(bytes as u64)
            .map_err(|source| EngineError::Host { operation: "sizing the code cache", source })?;
        let view = |protection| {
            Mapping::new(bytes, protection, MAP_SHARED, file.as_raw_fd())
                .ok_or_else(|| failed("mapping the code cache"))
        };
        Ok(Self {
            writable: view(PROT_READ | PROT_WRITE)?,
            executable: view(PROT_READ | PROT_EXEC)?,
        })
    }

    pub fn len(&self) -> usize {
        self.writable.bytes
    }

    /// Where the code at `position` runs.
    pub fn address(&self, position: u32) -> u64 {
        self.executable.start.as_ptr() as u64 + u64::from(position)
    }

    fn bytes(&mut self) -> &mut [u8] {
        // SAFETY: the view is ours and writable, and the other view only runs while we are not
        // borrowed.
        unsafe { std::slice::from_raw_parts_mut(self.writable.start.as_ptr(), self.writable.bytes) }
    }

    pub fn write(&mut self, position: u32, code: &[u8]) {
        self.bytes()[position as usize..][..code.len()].copy_from_slice(code);
    }

    /// Points the 32-bit displacement at `position` to `target`, and returns its former target.
    pub fn retarget(&mut self, position: u32, target: u32) -> u32 {
        let next = position + 4;
        let field = self.bytes()[position as usize..].first_chunk_mut().expect("inside the cache");
        let former = std::mem::replace(field, target.wrapping_sub(next).to_le_bytes());
        u32::from_le_bytes(former).wrapping_add(next)
    }
}
