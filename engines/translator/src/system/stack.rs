//! The rarer instructions that use the stack: those with 16 bits, segments, flags or frames.

use epoch::cpu::{RBP, RSP};
use iced_x86::{Code, OpKind};

use super::Op;
use crate::Translator;
use crate::arch::{Fault, flags, low_mask};
use crate::mmu::{Intent, on_stack};

/// The most items in one frame: an exception's, with its error code.
const MAX_FRAME_ITEMS: usize = 6;

fn stack_bytes(op: &Op) -> usize {
    op.instruction.stack_pointer_increment().unsigned_abs() as usize
}

impl Translator {
    /// Reads `N` items of `bytes` each, upwards from `top`.
    pub(super) fn read_stack<const N: usize>(
        &mut self,
        op: &mut Op,
        top: u64,
        bytes: usize,
    ) -> Result<[u64; N], Fault> {
        let mut frame = [0; 8 * (MAX_FRAME_ITEMS + 1)];
        self.read(top, &mut frame[..N * bytes], self.is_user(), op.bus).map_err(on_stack)?;
        let word =
            |at: usize| u64::from_le_bytes(*frame[at..].first_chunk().expect("inside the frame"));
        Ok(std::array::from_fn(|item| word(item * bytes) & low_mask(bytes)))
    }

    /// Writes one item below `top`, and returns its address.
    pub(super) fn write_stack(
        &mut self,
        op: &mut Op,
        top: u64,
        bytes: usize,
        value: u64,
    ) -> Result<u64, Fault> {
        let top = top.wrapping_sub(bytes as u64);
        self.write(top, &value.to_le_bytes()[..bytes], self.is_user(), op.bus).map_err(on_stack)?;
        Ok(top)
    }

    fn push(&mut self, op: &mut Op, value: u64) -> Result<(), Fault> {
        let top = self.write_stack(op, self.context.cpu.gprs[RSP], stack_bytes(op), value)?;
        self.context.cpu.gprs[RSP] = top;
        Ok(())
    }

    pub(super) fn push_instruction(&mut self, op: &mut Op) -> Result<(), Fault> {
        let register = op.instruction.op0_register();
        let value =
            if op.instruction.op0_kind() == OpKind::Register && register.is_segment_register() {
                self.segment_mut(register).selector.into()
            } else {
                self.operand(op, 0)?
            };
        self.push(op, value)
    }

    pub(super) fn pop_instruction(&mut self, op: &mut Op) -> Result<(), Fault> {
        let (top, bytes) = (self.context.cpu.gprs[RSP], stack_bytes(op));
        let [value] = self.read_stack(op, top, bytes)?;
        // The destination's address is computed with the new stack pointer.
        self.context.cpu.gprs[RSP] = top.wrapping_add(bytes as u64);
        let register = op.instruction.op0_register();
        let stored =
            if op.instruction.op0_kind() == OpKind::Register && register.is_segment_register() {
                self.load_segment(op, register, value as u16)
            } else {
                self.set_operand(op, 0, value)
            };
        stored.inspect_err(|_| self.context.cpu.gprs[RSP] = top)
    }

    pub(super) fn push_flags(&mut self, op: &mut Op) -> Result<(), Fault> {
        self.push(op, self.context.cpu.rflags)
    }

    /// Takes from `value` those of the low `bytes` of the flags that this privilege may change.
    pub(super) fn restore_flags(&mut self, value: u64, bytes: usize, also: u64) {
        let mut changeable =
            flags::ARITHMETIC | flags::TF | flags::DF | flags::NT | flags::AC | flags::ID | also;
        if self.has_io_privilege() {
            changeable |= flags::IF;
        }
        if self.cpl() == 0 {
            changeable |= flags::IOPL;
        }
        changeable &= low_mask(bytes);
        let rflags = &mut self.context.cpu.rflags;
        *rflags = *rflags & !changeable | value & changeable;
    }

    pub(super) fn pop_flags(&mut self, op: &mut Op) -> Result<(), Fault> {
        let (top, bytes) = (self.context.cpu.gprs[RSP], stack_bytes(op));
        let [value] = self.read_stack(op, top, bytes)?;
        self.context.cpu.gprs[RSP] = top.wrapping_add(bytes as u64);
        self.restore_flags(value, bytes, 0);
        Ok(())
    }

    pub(super) fn enter(&mut self, op: &mut Op) -> Result<(), Fault> {
        const MAX_NESTING: u8 = 32;
        let bytes = if op.instruction.code() == Code::Enterw_imm16_imm8 { 2 } else { 8 };
        let nesting = op.instruction.immediate8_2nd() % MAX_NESTING;
        let outer = self.context.cpu.gprs[RBP];
        let frame = self.write_stack(op, self.context.cpu.gprs[RSP], bytes, outer)?;
        let mut top = frame;
        for level in 1..=nesting {
            let [link] = match level == nesting {
                true => [frame],
                false => {
                    self.read_stack(op, outer.wrapping_sub(u64::from(level) * bytes as u64), bytes)?
                }
            };
            top = self.write_stack(op, top, bytes, link)?;
        }
        top = top.wrapping_sub(op.instruction.immediate16().into());
        self.places(top, bytes, Intent::Write, self.is_user()).map_err(on_stack)?;
        self.set_register(RBP, bytes, frame);
        self.context.cpu.gprs[RSP] = top;
        Ok(())
    }

    /// `LEAVE` with 16 bits; the compiler has the other.
    pub(super) fn leave(&mut self, op: &mut Op) -> Result<(), Fault> {
        let frame = self.context.cpu.gprs[RBP];
        let [outer] = self.read_stack(op, frame, 2)?;
        self.context.cpu.gprs[RSP] = frame.wrapping_add(2);
        self.set_register(RBP, 2, outer);
        Ok(())
    }
}
