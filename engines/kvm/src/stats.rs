//! The kernel's own count of a vCPU's VM exits, most of which never reach us.

use std::fs::File;
use std::os::fd::FromRawFd;
use std::os::unix::fs::FileExt;

use kvm_bindings::KVMIO;
use kvm_ioctls::VcpuFd;
use vmm_sys_util::ioctl::ioctl;
use vmm_sys_util::ioctl_io_nr;

ioctl_io_nr!(KVM_GET_STATS_FD, KVMIO, 0xce);

/// `struct kvm_stats_desc`, before its name.
const DESCRIPTOR_BYTES: u64 = 16;
const DESCRIPTOR_OFFSET_FIELD: u64 = 8;
const NAME: [u8; 6] = *b"exits\0";

pub struct ExitCount {
    file: File,
    position: u64,
}

fn read<const N: usize>(file: &File, position: u64) -> Option<[u8; N]> {
    let mut bytes = [0; N];
    file.read_exact_at(&mut bytes, position).ok()?;
    Some(bytes)
}

impl ExitCount {
    /// `None` on a kernel that keeps no such statistics.
    pub fn open(vcpu: &VcpuFd) -> Option<Self> {
        // SAFETY: the request has no argument.
        let fd = unsafe { ioctl(vcpu, KVM_GET_STATS_FD()) };
        // SAFETY: the descriptor is new, and nobody else owns it.
        let file = (fd >= 0).then(|| unsafe { File::from_raw_fd(fd) })?;
        let word = |position| read(&file, position).map(u32::from_ne_bytes).map(u64::from);
        // The fields of `struct kvm_stats_header`.
        let (name_bytes, count, descriptors, data) = (word(4)?, word(8)?, word(16)?, word(20)?);
        let descriptor = (0..count)
            .map(|index| descriptors + index * (DESCRIPTOR_BYTES + name_bytes))
            .find(|descriptor| read(&file, descriptor + DESCRIPTOR_BYTES) == Some(NAME))?;
        let position = data + word(descriptor + DESCRIPTOR_OFFSET_FIELD)?;
        Some(Self { file, position })
    }

    pub fn get(&self) -> Option<u64> {
        read(&self.file, self.position).map(u64::from_ne_bytes)
    }
}
