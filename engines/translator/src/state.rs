//! Checks a processor state from outside, and installs it.

use epoch::{CpuState, EngineError, Model};

use crate::Translator;
use crate::arch::{cr0, flags, is_canonical};
use crate::compile::site::Pace;
use crate::host::x87::MXCSR_MASK;
use crate::system::control::{is_valid_cr0, is_valid_cr3, is_valid_cr4, is_valid_efer};

fn validate(state: &CpuState, model: Model) -> Result<(), EngineError> {
    let msrs = &state.msrs;
    let addresses = [
        state.fs.base,
        state.gs.base,
        state.gdt.base,
        state.idt.base,
        msrs.kernel_gs_base,
        msrs.lstar,
    ];
    let checks = [
        (state.rflags & !(flags::ALL | flags::VM) == flags::FIXED, "RFLAGS has a reserved bit"),
        (is_valid_cr0(state.cr0), "CR0 has bits that cannot go together"),
        (is_valid_cr3(state.cr3), "CR3 is beyond the physical addresses"),
        (is_valid_cr4(state.cr4, model), "CR4 has a feature that the processor does not"),
        (is_valid_efer(msrs.efer), "EFER has a reserved bit"),
        (state.cr8 < 16, "CR8 has a reserved bit"),
        ((state.dr6 | state.dr7) >> 32 == 0, "DR6 or DR7 has a reserved bit"),
        (state.fpu.mxcsr & !MXCSR_MASK == 0, "MXCSR has a reserved bit"),
        (model.is_valid_xcr0(state.extended.xcr0), "XCR0 is not one that the processor can hold"),
        (addresses.into_iter().all(is_canonical), "a base address is not canonical"),
    ];
    let problem = checks.into_iter().find(|(holds, _)| !holds).map(|(_, problem)| problem);
    match problem.or(state.mode_problem(model)) {
        None => Ok(()),
        Some(problem) => Err(EngineError::InvalidState(problem.into())),
    }
}

impl Translator {
    pub(crate) fn install(&mut self, state: &CpuState) -> Result<(), EngineError> {
        validate(state, self.model)?;
        self.absorb_outside_writes();
        self.set_root(state.cr3);
        let former = &self.context.cpu;
        // Outside long mode the TLB knows no root, so `set_root` has flushed it.
        let same_paging =
            (former.cr0 ^ state.cr0) & cr0::WP == 0 && former.msrs.efer == state.msrs.efer;
        self.context.cpu = state.clone();
        if !same_paging || self.has_debug_points() {
            self.flush_tlb();
        }
        if matches!(self.cpl(), 1 | 2) {
            self.cache.allow_middle_rings(&mut self.context.tables);
        }
        let fpu = &mut self.context.cpu.fpu;
        (fpu.fop, fpu.fip, fpu.fdp) = (0, 0, 0);
        self.normalise_x87();
        self.units_changed();
        self.cache.keep_expected_entry();
        (self.pace, self.needs_step) = (Pace::Either, false);
        Ok(())
    }
}
