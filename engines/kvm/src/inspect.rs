//! Looks into a stopped guest through its page tables: its next instruction, and its handlers.
//!
//! Unlike `KVM_TRANSLATE`, the walk sets no accessed bits, so looking changes nothing.

use epoch::Ram;
use epoch::ram::PAGE_BYTES;
use iced_x86::{Decoder, DecoderOptions, Instruction};
use kvm_bindings::kvm_sregs;
use vm_memory::{Bytes, GuestAddress};

use crate::state::is_canonical;

pub const DIVIDE_ERROR: u8 = 0;
pub const INVALID_OPCODE: u8 = 6;
pub const DOUBLE_FAULT: u8 = 8;
pub const GENERAL_PROTECTION: u8 = 13;
pub const PAGE_FAULT: u8 = 14;

const PRESENT: u64 = 1 << 0;
const LARGE_PAGE: u64 = 1 << 7;
const FRAME: u64 = 0x000f_ffff_ffff_f000;
const MAX_INSTRUCTION_BYTES: usize = 15;
const GATE_BYTES: u64 = 16;
const GATE_PRESENT: u64 = 1 << 47;

pub struct View<'a> {
    pub ram: &'a Ram,
    pub sregs: &'a kvm_sregs,
}

impl View<'_> {
    /// The host's address for a physical one, valid to the end of its page.
    fn host_address(&self, physical: u64) -> Option<*mut u8> {
        let page = self.ram.page_at(physical)? as usize;
        Some(self.ram.host_base().wrapping_add(page * PAGE_BYTES + physical as usize % PAGE_BYTES))
    }

    fn translate(&self, address: u64) -> Option<u64> {
        let (mut entry, mut shift) = (self.sregs.cr3, 48);
        loop {
            shift -= 9;
            let slot = self.host_address((entry & FRAME) + (address >> shift & 0x1ff) * 8)?;
            // SAFETY: the slot is an aligned word of RAM.
            entry = unsafe { slot.cast::<u64>().read() };
            if entry & PRESENT == 0 {
                return None;
            }
            if shift == 12 || entry & LARGE_PAGE != 0 {
                let within = (1 << shift) - 1;
                return Some(entry & FRAME & !within | address & within);
            }
        }
    }

    /// Fills as much of `buffer` as is mapped to RAM, and returns how much that was.
    fn read(&self, address: u64, buffer: &mut [u8]) -> usize {
        let mut done = 0;
        while done < buffer.len() {
            let address = address.wrapping_add(done as u64);
            let Some(from) = self.translate(address).and_then(|at| self.host_address(at)) else {
                break;
            };
            let length = (buffer.len() - done).min(PAGE_BYTES - address as usize % PAGE_BYTES);
            // SAFETY: the source ends within its page of RAM, and the target within `buffer`.
            unsafe { from.copy_to_nonoverlapping(buffer[done..].as_mut_ptr(), length) };
            done += length;
        }
        done
    }

    pub fn bytes<const N: usize>(&self, address: u64) -> Option<[u8; N]> {
        let mut bytes = [0; N];
        (self.read(address, &mut bytes) == N).then_some(bytes)
    }

    /// Clears bits in a byte of the guest's stack.
    pub fn clear_bits(&self, address: u64, bits: u8) {
        if let Some([byte]) = self.bytes(address).filter(|[byte]| byte & bits != 0)
            && let Some(physical) = self.translate(address)
        {
            let written = self.ram.guest().write_obj(byte & !bits, GuestAddress(physical));
            written.expect("the byte was just read from RAM");
        }
    }

    /// An instruction that cannot be fetched or decoded comes back as `Code::INVALID`.
    pub fn instruction(&self, rip: u64) -> Instruction {
        let mut bytes = [0; MAX_INSTRUCTION_BYTES];
        let length = self.read(rip, &mut bytes);
        let bitness = if self.sregs.cs.l != 0 { 64 } else { 32 };
        Decoder::with_ip(bitness, &bytes[..length], rip, DecoderOptions::NONE).decode()
    }

    /// Where the guest's handler for `vector` starts, if it has one.
    pub fn handler(&self, vector: u8) -> Option<u64> {
        let offset = u64::from(vector) * GATE_BYTES;
        if offset + GATE_BYTES - 1 > self.sregs.idt.limit.into() {
            return None;
        }
        let gate = u128::from_le_bytes(self.bytes(self.sregs.idt.base.wrapping_add(offset))?);
        let (low, high) = (gate as u64, (gate >> 64) as u64);
        let address = low & 0xffff | low >> 48 << 16 | high << 32;
        (low & GATE_PRESENT != 0 && is_canonical(address)).then_some(address)
    }
}

pub fn is_repeated_string(instruction: &Instruction) -> bool {
    instruction.is_string_instruction()
        && (instruction.has_rep_prefix() || instruction.has_repne_prefix())
}
