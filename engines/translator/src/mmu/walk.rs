//! Walks the guest's four levels of page tables, without changing them.

use epoch::CpuState;
use epoch::model::PHYSICAL_ADDRESS_BITS;

use crate::arch::{Fault, PAGE, cr0, efer, vector};
use crate::host::memory::Memory;

pub const PRESENT: u64 = 1 << 0;
const WRITABLE: u64 = 1 << 1;
const USER: u64 = 1 << 2;
pub const ACCESSED: u64 = 1 << 5;
const DIRTY: u64 = 1 << 6;
const LARGE: u64 = 1 << 7;
const NO_EXECUTE: u64 = 1 << 63;
pub const FRAME: u64 = (1 << PHYSICAL_ADDRESS_BITS) - PAGE;
const BEYOND_FRAME: u64 = (1 << 52) - (1 << PHYSICAL_ADDRESS_BITS);
/// The bits between the PAT bit and the frame of a 2 MiB page.
const BELOW_LARGE_FRAME: u64 = (1 << 21) - (1 << 13);

const ERROR_PROTECTION: u16 = 1 << 0;
const ERROR_WRITE: u16 = 1 << 1;
const ERROR_USER: u16 = 1 << 2;
const ERROR_RESERVED: u16 = 1 << 3;
const ERROR_FETCH: u16 = 1 << 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Intent {
    Read,
    Write,
    Fetch,
}

pub struct Walk {
    pub physical: u64,
    /// From the root down: the offset of each entry in RAM, and the bits that it lacks.
    entries: [(usize, u64); 4],
    depth: usize,
}

impl Walk {
    pub fn entries(&self) -> &[(usize, u64)] {
        &self.entries[..self.depth]
    }
}

/// Translates a canonical address. A table outside RAM has no present entries.
#[inline]
pub fn walk(
    cpu: &CpuState,
    memory: &Memory,
    address: u64,
    intent: Intent,
    user: bool,
) -> Result<Walk, Fault> {
    let has_nx = cpu.msrs.efer & efer::NXE != 0;
    let fault = |cause: u16| {
        let kind = match intent {
            Intent::Write => ERROR_WRITE,
            Intent::Fetch if has_nx => ERROR_FETCH,
            _ => 0,
        };
        let code = cause | kind | if user { ERROR_USER } else { 0 };
        Fault { vector: vector::PF, code: Some(code), detail: address }
    };

    let mut walk = Walk { physical: 0, entries: [(0, 0); 4], depth: 0 };
    let (mut frame, mut allowed, mut forbidden) = (cpu.cr3 & FRAME, WRITABLE | USER, 0);
    let mut shift = 39;
    let leaf = loop {
        let table = memory.ram.page_at(frame).ok_or_else(|| fault(0))?;
        let offset = table as usize * PAGE as usize + (address >> shift) as usize % 512 * 8;
        let entry = memory.word(offset);
        if entry & PRESENT == 0 {
            return Err(fault(0));
        }
        let reserved = match shift {
            21 if entry & LARGE != 0 => BELOW_LARGE_FRAME,
            12 | 21 => 0,
            _ => LARGE,
        };
        if entry & (reserved | BEYOND_FRAME | if has_nx { 0 } else { NO_EXECUTE }) != 0 {
            return Err(fault(ERROR_PROTECTION | ERROR_RESERVED));
        }
        walk.entries[walk.depth] = (offset, !entry & ACCESSED);
        walk.depth += 1;
        (frame, allowed, forbidden) = (entry & FRAME, allowed & entry, forbidden | entry);
        if shift == 12 || entry & LARGE != 0 {
            break entry;
        }
        shift -= 9;
    };

    let may_write = allowed & WRITABLE != 0 || !user && cpu.cr0 & cr0::WP == 0;
    let permitted = match intent {
        Intent::Read => true,
        Intent::Write => may_write,
        Intent::Fetch => forbidden & NO_EXECUTE == 0,
    };
    if !permitted || user && allowed & USER == 0 {
        return Err(fault(ERROR_PROTECTION));
    }
    if intent == Intent::Write {
        walk.entries[walk.depth - 1].1 |= !leaf & DIRTY;
    }
    let within = (1 << shift) - 1;
    walk.physical = frame & !within | address & within;
    Ok(walk)
}
