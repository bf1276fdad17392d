//! Checks an ELF kernel without any guest memory, and then has linux-loader place it.

use std::borrow::Cow;
use std::io::Cursor;
use std::ops::Range;

use epoch::ram::{DEVICE_HOLE_START, GuestRam};
use linux_loader::elf::{Elf64_Ehdr, Elf64_Phdr, PT_LOAD};
use linux_loader::loader::KernelLoader;
use vm_memory::{ByteValued, GuestAddress};

use super::kernel::part;
use crate::{KernelError, layout};

pub(super) const MAGIC: &[u8] = b"\x7fELF";

const EI_CLASS: usize = 4;
const EI_DATA: usize = 5;
const ELFCLASS64: u8 = 2;
const ELFDATA2LSB: u8 = 1;
const EM_386: u16 = 3;
const EM_PPC64: u16 = 21;
const EM_ARM: u16 = 40;
const EM_X86_64: u16 = 62;
const EM_AARCH64: u16 = 183;
const EM_RISCV: u16 = 243;
const PT_INTERP: u32 = 3;
/// Linux has about five.
const MAX_PROGRAM_HEADERS: u16 = 64;

pub(super) struct Elf<'a> {
    file: Cow<'a, [u8]>,
    /// The parts of segments that the file leaves out, which start as zeros.
    zeroed: Vec<Range<u64>>,
    pub(super) entry: u64,
    /// The physical address after the last segment.
    pub(super) end: u64,
}

impl<'a> Elf<'a> {
    pub(super) fn parse(file: Cow<'a, [u8]>) -> Result<Self, KernelError> {
        let header: Elf64_Ehdr = structure(&file, 0)?;
        check_architecture(&header)?;
        let headers = program_headers(&file, &header)?;
        if headers.iter().any(|header| header.p_type == PT_INTERP) {
            return Err(KernelError::NotAKernel("an ordinary program"));
        }
        let (mut zeroed, mut end, mut has_entry) = (Vec::new(), 0, false);
        for segment in headers.iter().filter(|header| header.p_type == PT_LOAD) {
            if segment.p_filesz > segment.p_memsz {
                return Err(KernelError::Damaged("a segment overflows its memory".into()));
            }
            if segment.p_memsz == 0 {
                continue;
            }
            if segment.p_filesz != 0 {
                part(&file, segment.p_offset, segment.p_filesz)?;
            }
            let range = segment.p_paddr..segment.p_paddr.saturating_add(segment.p_memsz);
            if range.start < layout::KERNEL_START {
                return Err(KernelError::LoadAddress(range.start));
            }
            if range.end > DEVICE_HOLE_START {
                return Err(KernelError::LoadAddress(range.start.max(DEVICE_HOLE_START)));
            }
            has_entry |= range.contains(&header.e_entry);
            end = end.max(range.end);
            zeroed.push(range.start + segment.p_filesz..range.end);
        }
        if !has_entry {
            return Err(KernelError::Entry(header.e_entry));
        }
        Ok(Self { file, zeroed, entry: header.e_entry, end })
    }

    /// The caller has checked that the memory reaches [`Elf::end`].
    pub(super) fn load(&self, memory: &GuestRam) -> Result<(), KernelError> {
        self.zeroed.iter().for_each(|range| super::clear(memory, range.clone()));
        // With an offset, even of zero, the loader leaves alone the notes, which we do not use.
        let (offset, mut file) = (Some(GuestAddress(0)), Cursor::new(&self.file[..]));
        linux_loader::loader::Elf::load(memory, offset, &mut file, None)
            .map_err(|error| KernelError::Damaged(error.to_string()))?;
        Ok(())
    }
}

fn structure<T: ByteValued + Default>(file: &[u8], offset: u64) -> Result<T, KernelError> {
    let mut value = T::default();
    value.as_mut_slice().copy_from_slice(part(file, offset, size_of::<T>() as u64)?);
    Ok(value)
}

fn check_architecture(header: &Elf64_Ehdr) -> Result<(), KernelError> {
    Err(KernelError::Architecture(match header.e_machine {
        _ if header.e_ident[EI_DATA] != ELFDATA2LSB => "a big-endian processor",
        EM_X86_64 if header.e_ident[EI_CLASS] == ELFCLASS64 => return Ok(()),
        EM_386 | EM_X86_64 => "32-bit x86",
        EM_ARM => "32-bit Arm",
        EM_AARCH64 => "64-bit Arm",
        EM_PPC64 => "POWER",
        EM_RISCV => "RISC-V",
        _ => "another processor",
    }))
}

fn program_headers(file: &[u8], header: &Elf64_Ehdr) -> Result<Vec<Elf64_Phdr>, KernelError> {
    const ENTRY_BYTES: u64 = size_of::<Elf64_Phdr>() as u64;
    if header.e_phnum == 0 {
        return Err(KernelError::NotAKernel("an object file, such as a kernel module"));
    }
    if u64::from(header.e_phentsize) != ENTRY_BYTES
        || header.e_phoff < size_of::<Elf64_Ehdr>() as u64
        || header.e_phnum > MAX_PROGRAM_HEADERS
    {
        return Err(KernelError::Damaged("its table of segments is malformed".into()));
    }
    let offset = |index| header.e_phoff.saturating_add(u64::from(index) * ENTRY_BYTES);
    (0..header.e_phnum).map(|index| structure(file, offset(index))).collect()
}
