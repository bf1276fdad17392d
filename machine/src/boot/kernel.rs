//! Tells what a kernel file is by its content, and finds the ELF image in it.
//!
//! A bzImage's own decompressor never runs: it would need 32-bit mode, and the guest's time.

use std::borrow::Cow;

use linux_loader::bootparam::{XLF_KERNEL_64, setup_header};
use vm_memory::ByteValued;

use super::elf::{self, Elf};
use super::{cmdline, unpack};
use crate::KernelError;

const HEADER_OFFSET: usize = 0x1f1;
const HEADER_MAGIC_OFFSET: usize = 0x202;
const HEADER_MAGIC: [u8; 4] = *b"HdrS";
const BOOT_FLAG: u16 = 0xaa55;
/// The first version of the protocol that says whether a kernel is 64-bit.
const PROTOCOL_2_12: u16 = 0x20c;
const SECTOR_BYTES: u64 = 512;
/// `syssize` counts paragraphs, and rounds up.
const PARAGRAPH_BYTES: u64 = 16;

pub(super) struct Kernel<'a> {
    pub(super) header: setup_header,
    pub(super) elf: Elf<'a>,
}

impl<'a> Kernel<'a> {
    pub(super) fn parse(file: &'a [u8]) -> Result<Self, KernelError> {
        if file.starts_with(elf::MAGIC) {
            Ok(Self { header: default_header(), elf: Elf::parse(Cow::Borrowed(file))? })
        } else if has(file, HEADER_MAGIC_OFFSET, &HEADER_MAGIC) {
            Self::parse_bzimage(file)
        } else {
            Err(identify(file))
        }
    }

    fn parse_bzimage(file: &'a [u8]) -> Result<Self, KernelError> {
        let mut header = setup_header::default();
        let stored = part(file, HEADER_OFFSET as u64, size_of::<setup_header>() as u64)?;
        header.as_mut_slice().copy_from_slice(stored);
        if header.version < PROTOCOL_2_12 {
            return Err(KernelError::TooOld);
        }
        if header.xloadflags & XLF_KERNEL_64 == 0 {
            return Err(KernelError::Architecture("32-bit x86"));
        }
        let setup_sectors = if header.setup_sects == 0 { 4 } else { header.setup_sects };
        let start = (u64::from(setup_sectors) + 1) * SECTOR_BYTES;
        part(file, start, u64::from(header.syssize.saturating_sub(1)) * PARAGRAPH_BYTES)?;
        let payload_start = start + u64::from(header.payload_offset);
        let image = unpack::unpack(part(file, payload_start, header.payload_length.into())?)?;
        if !image.starts_with(elf::MAGIC) {
            return Err(KernelError::Damaged("its payload is not an ELF file".into()));
        }
        Ok(Self { header, elf: Elf::parse(image)? })
    }
}

/// `length` bytes from `offset`, which the file's own headers say are there.
pub(super) fn part(file: &[u8], offset: u64, length: u64) -> Result<&[u8], KernelError> {
    let end = offset.saturating_add(length);
    let truncated = KernelError::Truncated { has: file.len() as u64, needs: end };
    file.get(offset as usize..end as usize).ok_or(truncated)
}

fn has(file: &[u8], offset: usize, magic: &[u8]) -> bool {
    file.get(offset..).is_some_and(|rest| rest.starts_with(magic))
}

/// An ELF kernel has no header of its own, so it gets what Linux's would say.
fn default_header() -> setup_header {
    setup_header {
        boot_flag: BOOT_FLAG,
        header: u32::from_le_bytes(HEADER_MAGIC),
        version: PROTOCOL_2_12,
        initrd_addr_max: 0x7fff_ffff,
        kernel_alignment: 2 << 20,
        cmdline_size: cmdline::MAX_BYTES as u32,
        ..setup_header::default()
    }
}

/// Says what a file is instead of a kernel for this machine.
fn identify(file: &[u8]) -> KernelError {
    if file.is_empty() {
        KernelError::Empty
    } else if has(file, 0x38, b"ARM\x64") {
        KernelError::Architecture("64-bit Arm")
    } else if has(file, 0x24, &0x016f_2818_u32.to_le_bytes()) {
        KernelError::Architecture("32-bit Arm")
    } else if has(file, 0x38, b"RSC\x05") {
        KernelError::Architecture("RISC-V")
    } else if file.starts_with(b"MZ") && file.len() < HEADER_MAGIC_OFFSET + HEADER_MAGIC.len() {
        let needs = (HEADER_OFFSET + size_of::<setup_header>()) as u64;
        KernelError::Truncated { has: file.len() as u64, needs }
    } else if file.starts_with(b"MZ") {
        KernelError::NotAKernel("an EFI or Windows program")
    } else if file.starts_with(b"07070") {
        KernelError::NotAKernel("a cpio archive, such as an initramfs")
    } else if unpack::is_compressed(file) {
        KernelError::NotAKernel("a compressed file, such as an initramfs")
    } else {
        KernelError::NotAKernel("in no known format")
    }
}
