//! The processor's modes, as far as the compiler must tell them apart, and the limits of segments.

use epoch::CpuState;
use epoch::cpu::Segment;

use crate::Translator;
use crate::arch::{Fault, PAGE, PAGE_OFFSET, cr0, efer, flags, require, vector};
use crate::system::segment::{self, BIG, LONG};

/// The size of the address space outside 64-bit mode.
pub const FOUR_GIB: u64 = 1 << 32;

/// How code is compiled. It follows from the segment registers, and is part of a region's key.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    /// 64-bit code.
    Long,
    /// 32-bit code and stack, where `CS`, `SS`, `DS` and `ES` each cover all addresses from zero.
    Flat,
    /// Any other code. Each fetch and access is checked against its segment. Rust runs the
    /// instructions that branch or use the stack.
    Segmented32,
    Segmented16,
}

impl Mode {
    pub fn bitness(self) -> u32 {
        match self {
            Self::Long => 64,
            Self::Flat | Self::Segmented32 => 32,
            Self::Segmented16 => 16,
        }
    }

    pub fn is_segmented(self) -> bool {
        matches!(self, Self::Segmented32 | Self::Segmented16)
    }

    /// The size of a linear address.
    pub fn address_bytes(self) -> usize {
        if self == Self::Long { 8 } else { 4 }
    }
}

/// How regions reach memory. Only 64-bit code has windows, and even there an exact block uses the TLB.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reach {
    Tlb,
    /// Each window has its own addend.
    Windows,
    /// All of a program's windows have one addend.
    Linear,
}

impl Reach {
    pub fn has_windows(self) -> bool {
        self != Self::Tlb
    }
}

/// All that the code for some guest bytes depends on. Code goes on only in code of its own variant.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Variant {
    pub mode: Mode,
    pub user: bool,
    pub reach: Reach,
}

impl Variant {
    /// Which of its privilege's tables of guesses the code uses. Segmented code uses none.
    pub fn guesses(self) -> usize {
        match self.reach {
            Reach::Tlb => usize::from(self.mode != Mode::Long),
            Reach::Windows => 2,
            Reach::Linear => 3,
        }
    }
}

/// The offsets that a segment allows, in a form that compiled code can check with sums alone.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Bounds {
    /// Added to an offset, in 32 bits, this gives its distance from the lowest valid offset.
    pub rebase: u64,
    /// For reads and for writes: 4 GiB less the number of valid offsets.
    pub biases: [u64; 2],
    /// The linear address of the lowest valid offset.
    pub start: u64,
}

impl Bounds {
    /// Real mode does not look at the type of a segment.
    pub fn of(segment: &Segment, real: bool) -> Self {
        let (mut low, mut end) = (0, u64::from(segment.limit) + 1);
        if segment::expands_down(segment) {
            (low, end) = (end, if segment.attributes & BIG != 0 { FOUR_GIB } else { 1 << 16 });
        }
        let bias = |allowed| FOUR_GIB - if real || allowed { end.saturating_sub(low) } else { 0 };
        Self {
            rebase: low.wrapping_neg(),
            biases: [bias(segment::is_readable(segment)), bias(segment::is_writable(segment))],
            start: segment.base.wrapping_add(low),
        }
    }

    /// The linear address of `bytes` at `offset`, if the segment allows the access.
    pub fn linear(&self, offset: u64, bytes: usize, writes: bool) -> Option<u64> {
        let distance = offset.wrapping_add(self.rebase) % FOUR_GIB;
        (distance + bytes as u64 + self.biases[usize::from(writes)] <= FOUR_GIB)
            .then(|| self.start.wrapping_add(distance) % FOUR_GIB)
    }

    fn is_flat(&self) -> bool {
        self.rebase == 0 && self.biases == [0; 2] && self.start.is_multiple_of(FOUR_GIB)
    }
}

/// The exception for an access that its segment does not allow.
pub fn limit_fault(stack: bool) -> Fault {
    if stack { Fault::coded(vector::SS, 0) } else { Fault::GP }
}

impl Translator {
    /// `CS` never has the L bit outside long mode.
    #[inline]
    pub(crate) fn is_64_bit(&self) -> bool {
        self.context.cpu.cs.attributes & LONG != 0
    }

    /// Whether the processor is in 64-bit or compatibility mode.
    #[inline]
    pub(crate) fn is_long_mode(&self) -> bool {
        self.context.cpu.msrs.efer & efer::LMA != 0
    }

    pub(crate) fn is_real(&self) -> bool {
        self.context.cpu.cr0 & cr0::PE == 0
    }

    pub(crate) fn is_virtual_8086(&self) -> bool {
        self.context.cpu.rflags & flags::VM != 0
    }

    /// Whether a selector names a descriptor, and not a paragraph.
    pub(crate) fn uses_descriptors(&self) -> bool {
        !self.is_real() && !self.is_virtual_8086()
    }

    /// The linear address of the next instruction.
    #[inline]
    pub(crate) fn pc(&self) -> u64 {
        let cpu = &self.context.cpu;
        if self.is_64_bit() { cpu.rip } else { cpu.cs.base.wrapping_add(cpu.rip) % FOUR_GIB }
    }

    #[inline]
    pub(crate) fn set_pc(&mut self, pc: u64) {
        let long = self.is_64_bit();
        let cpu = &mut self.context.cpu;
        cpu.rip = if long { pc } else { pc.wrapping_sub(cpu.cs.base) % FOUR_GIB };
    }

    /// The linear address of the page after the one that has the next instruction.
    pub(crate) fn page_after_pc(&self) -> u64 {
        let following = (self.pc() & !PAGE_OFFSET).wrapping_add(PAGE);
        if self.is_64_bit() { following } else { following % FOUR_GIB }
    }

    /// Chooses the mode of the code to run next. It holds until Rust emulates an instruction or
    /// delivers an event.
    #[inline(always)]
    pub(crate) fn select_mode(&mut self) -> Result<(), Fault> {
        self.mode = if self.is_64_bit() { Mode::Long } else { self.prepare_legacy_mode()? };
        if self.has_losses() {
            self.settle_losses();
        }
        self.select_windows();
        let variant = self.variant();
        self.cache.allow_guesses(&mut self.context.tables, variant);
        Ok(())
    }

    #[inline]
    pub(crate) fn variant(&self) -> Variant {
        Variant { mode: self.mode, user: self.is_user(), reach: self.windows.reach }
    }

    fn prepare_legacy_mode(&mut self) -> Result<Mode, Fault> {
        // Model 1 has no compatibility mode: a 32-bit program dies of its first instruction.
        require(self.model.has_legacy_modes(), Fault::UD)?;
        let (real, cpl, in_page) = (self.is_real(), self.cpl(), self.pc() & PAGE_OFFSET);
        let uses_descriptors = self.uses_descriptors();
        let context = &mut *self.context;
        let CpuState { es, cs, ss, ds, fs, gs, rip, .. } = &context.cpu;
        require(*rip <= cs.limit.into(), Fault::GP)?;
        if matches!(cpl, 1 | 2) {
            self.cache.allow_middle_rings(&mut context.tables);
        }

        context.bounds = [es, cs, ss, ds, fs, gs].map(|segment| Bounds::of(segment, real));
        let [es_bounds, _, ss_bounds, ds_bounds, ..] = &context.bounds;
        if cs.attributes & ss.attributes & BIG != 0
            && (cs.base, cs.limit) == (0, u32::MAX)
            && [es_bounds, ss_bounds, ds_bounds].into_iter().all(Bounds::is_flat)
            && uses_descriptors
        {
            return Ok(Mode::Flat);
        }
        let room = in_page + u64::from(cs.limit) + 1 - rip;
        context.code_bias = 0xffff - room.min(2 * PAGE);
        Ok(if cs.attributes & BIG != 0 { Mode::Segmented32 } else { Mode::Segmented16 })
    }
}
