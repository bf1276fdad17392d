//! Transfers that change the code segment: far jumps, calls and returns, `IRET`, `SYSCALL` and
//! `SYSRET`. There are no call gates.

use epoch::cpu::{RCX, RSP, Segment};
use iced_x86::{Code, Mnemonic, Register};

use super::Op;
use super::segment::{Descriptor, LONG, is_conforming, is_null, privilege};
use crate::Translator;
use crate::arch::vector::{GP, NP};
use crate::arch::{Fault, R11, efer, flags, is_canonical, require};

// The attributes of the flat segments that `SYSCALL` and `SYSRET` load.
const KERNEL_CODE: u16 = 0xa09b;
const KERNEL_DATA: u16 = 0xc093;
const USER_CODE: u16 = 0xa0fb;
const USER_CODE_32: u16 = 0xc0fb;
const USER_DATA: u16 = 0xc0f3;

fn flat(selector: u16, attributes: u16) -> Segment {
    Segment { selector, base: 0, limit: u32::MAX, attributes }
}

/// The instruction pointer that a transfer to `offset` in `code` leaves.
fn target(code: &Descriptor, offset: u64) -> Result<u64, Fault> {
    if code.segment.attributes & LONG == 0 {
        return Ok(offset & 0xffff_ffff);
    }
    require(is_canonical(offset), Fault::GP).map(|()| offset)
}

impl Translator {
    pub(super) fn far_jump(&mut self, op: &mut Op) -> Result<(), Fault> {
        require(
            op.instruction.is_jmp_far_indirect() || op.instruction.is_call_far_indirect(),
            Fault::UD,
        )?;
        let (selector, offset) = self.far_pointer(op)?;
        let (code, cpl) = (self.descriptor(selector, op.bus)?, self.cpl());
        let allowed = match is_conforming(&code.segment) {
            true => code.privilege() <= cpl,
            false => code.privilege() == cpl && selector & 3 <= cpl,
        };
        require(code.is_code() && allowed, Fault::about(GP, selector))?;
        code.require_present(NP)?;
        let rip = target(&code, offset)?;
        let mut top = self.context.cpu.gprs[RSP];
        if op.instruction.mnemonic() == Mnemonic::Call {
            let bytes = op.instruction.memory_size().size() - 2;
            top = self.write_stack(op, top, bytes, self.context.cpu.cs.selector.into())?;
            top = self.write_stack(op, top, bytes, op.next)?;
        }
        let segment = self.use_descriptor(code, op.bus)?;
        self.set_code_segment(Segment { selector: selector & !3 | cpl, ..segment });
        (self.context.cpu.gprs[RSP], op.next) = (top, rip);
        Ok(())
    }

    /// The code segment of a return, which may go to the same ring or an outer one.
    fn return_segment(&mut self, op: &mut Op, selector: u16) -> Result<Descriptor, Fault> {
        let (code, ring) = (self.descriptor(selector, op.bus)?, selector & 3);
        let fits = if is_conforming(&code.segment) {
            code.privilege() <= ring
        } else {
            code.privilege() == ring
        };
        require(code.is_code() && fits && ring >= self.cpl(), Fault::about(GP, selector))?;
        code.require_present(NP)?;
        Ok(code)
    }

    /// Completes a return. An outer ring loses the data segments that it could not have loaded.
    fn return_to(&mut self, code: Segment, stack: Segment, rsp: u64) {
        let ring = code.selector & 3;
        if ring > self.cpl() {
            for register in [Register::ES, Register::DS, Register::FS, Register::GS] {
                let segment = self.segment_mut(register);
                if is_null(segment.selector) || privilege(segment) < ring && !is_conforming(segment)
                {
                    (segment.selector, segment.attributes) = (0, 0);
                }
            }
        }
        self.set_code_segment(code);
        (self.context.cpu.ss, self.context.cpu.gprs[RSP]) = (stack, rsp);
    }

    pub(super) fn far_return(&mut self, op: &mut Op) -> Result<(), Fault> {
        let bytes = match op.instruction.code() {
            Code::Retfw | Code::Retfw_imm16 => 2,
            Code::Retfd | Code::Retfd_imm16 => 4,
            _ => 8,
        };
        let arguments =
            if op.instruction.op_count() == 1 { op.instruction.immediate(0) } else { 0 };
        let top = self.context.cpu.gprs[RSP];
        let [offset, selector] = self.read_stack(op, top, bytes)?;
        let code = self.return_segment(op, selector as u16)?;
        let ring = selector as u16 & 3;
        let (mut stack, mut rsp) =
            (self.context.cpu.ss, top.wrapping_add(2 * bytes as u64 + arguments));
        if ring != self.cpl() {
            let [outer, selector] = self.read_stack(op, rsp, bytes)?;
            (stack, rsp) =
                (self.stack_segment(selector as u16, ring, op.bus)?, outer.wrapping_add(arguments));
        }
        let rip = target(&code, offset)?;
        let code = self.use_descriptor(code, op.bus)?;
        self.return_to(code, stack, rsp);
        op.next = rip;
        Ok(())
    }

    pub(super) fn interrupt_return(&mut self, op: &mut Op) -> Result<(), Fault> {
        require(self.context.cpu.rflags & flags::NT == 0, Fault::GP)?;
        let bytes = match op.instruction.mnemonic() {
            Mnemonic::Iret => 2,
            Mnemonic::Iretd => 4,
            _ => 8,
        };
        let [offset, selector, rflags, rsp, stack] =
            self.read_stack(op, self.context.cpu.gprs[RSP], bytes)?;
        let code = self.return_segment(op, selector as u16)?;
        let stack = self.stack_segment(stack as u16, selector as u16 & 3, op.bus)?;
        let rip = target(&code, offset)?;
        let code = self.use_descriptor(code, op.bus)?;
        let resume = if self.lent { 0 } else { flags::RF };
        let virtual_flags = if self.cpl() == 0 { flags::VIF | flags::VIP } else { 0 };
        self.restore_flags(rflags, bytes, resume | virtual_flags);
        self.return_to(code, stack, rsp);
        op.next = rip;
        Ok(())
    }

    /// After these two instructions the *new* trap flag decides whether a single step ends.
    fn set_flags_and_step(&mut self, rflags: u64) {
        self.context.cpu.rflags = rflags & flags::ALL & !flags::RF | flags::FIXED;
        self.run.no_single_step = true;
        if rflags & flags::TF != 0 {
            self.note_single_step();
        }
    }

    pub(super) fn syscall(&mut self, op: &mut Op) -> Result<(), Fault> {
        let cpu = &mut self.context.cpu;
        require(cpu.msrs.efer & efer::SCE != 0, Fault::UD)?;
        let selector = (cpu.msrs.star >> 32) as u16;
        (cpu.gprs[RCX], cpu.gprs[R11]) = (op.next, cpu.rflags);
        cpu.cs = flat(selector & !3, KERNEL_CODE);
        cpu.ss = flat(selector.wrapping_add(8), KERNEL_DATA);
        op.next = cpu.msrs.lstar;
        let rflags = cpu.rflags & !cpu.msrs.fmask;
        self.set_flags_and_step(rflags);
        Ok(())
    }

    pub(super) fn sysret(&mut self, op: &mut Op) -> Result<(), Fault> {
        require(self.context.cpu.msrs.efer & efer::SCE != 0, Fault::UD)?;
        self.require_ring_0()?;
        let cpu = &mut self.context.cpu;
        let selector = (cpu.msrs.star >> 48) as u16;
        if op.instruction.mnemonic() == Mnemonic::Sysretq {
            require(is_canonical(cpu.gprs[RCX]), Fault::GP)?;
            (cpu.cs, op.next) = (flat(selector.wrapping_add(16) | 3, USER_CODE), cpu.gprs[RCX]);
        } else {
            (cpu.cs, op.next) = (flat(selector | 3, USER_CODE_32), cpu.gprs[RCX] & 0xffff_ffff);
        }
        cpu.ss = flat(selector.wrapping_add(8) | 3, USER_DATA);
        let rflags = cpu.gprs[R11];
        self.set_flags_and_step(rflags);
        Ok(())
    }
}
