//! The processor's state as plain data, the same for every engine.

use serde::{Deserialize, Serialize};

pub const RAX: usize = 0;
pub const RCX: usize = 1;
pub const RDX: usize = 2;
pub const RBX: usize = 3;
pub const RSP: usize = 4;
pub const RBP: usize = 5;
pub const RSI: usize = 6;
pub const RDI: usize = 7;

/// The names of the general registers, by their number in an instruction.
pub const GPR_NAMES: [&str; 16] = [
    "rax", "rcx", "rdx", "rbx", "rsp", "rbp", "rsi", "rdi", "r8", "r9", "r10", "r11", "r12", "r13",
    "r14", "r15",
];

pub const CR0_PE: u64 = 1 << 0;
pub const CR0_MP: u64 = 1 << 1;
pub const CR0_ET: u64 = 1 << 4;
pub const CR0_NE: u64 = 1 << 5;
pub const CR0_WP: u64 = 1 << 16;
pub const CR0_PG: u64 = 1 << 31;
pub const CR4_PAE: u64 = 1 << 5;
pub const EFER_LME: u64 = 1 << 8;
pub const EFER_LMA: u64 = 1 << 10;
pub const RFLAGS_FIXED: u64 = 1 << 1;
pub const RFLAGS_IF: u64 = 1 << 9;

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct CpuState {
    pub gprs: [u64; 16],
    pub rip: u64,
    pub rflags: u64,
    pub es: Segment,
    pub cs: Segment,
    pub ss: Segment,
    pub ds: Segment,
    pub fs: Segment,
    pub gs: Segment,
    pub tr: Segment,
    pub ldt: Segment,
    pub gdt: Table,
    pub idt: Table,
    pub cr0: u64,
    pub cr2: u64,
    pub cr3: u64,
    pub cr4: u64,
    pub cr8: u64,
    pub dr: [u64; 4],
    pub dr6: u64,
    pub dr7: u64,
    pub msrs: Msrs,
    pub fpu: Fpu,
    /// The processor waits in `HLT`; `rip` is already past it.
    pub halted: bool,
    /// The last instruction was `STI` or a load of `SS`, so no interrupt comes before the next.
    pub interrupt_shadow: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Segment {
    pub selector: u16,
    pub base: u64,
    /// In bytes, whatever the granularity.
    pub limit: u32,
    /// Bits 40 to 55 of the descriptor, with the limit's four bits clear. Zero if unusable.
    pub attributes: u16,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Table {
    pub base: u64,
    pub limit: u16,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Msrs {
    pub efer: u64,
    pub star: u64,
    pub lstar: u64,
    pub cstar: u64,
    pub fmask: u64,
    pub kernel_gs_base: u64,
    pub sysenter_cs: u64,
    pub sysenter_esp: u64,
    pub sysenter_eip: u64,
    pub pat: u64,
    pub misc_enable: u64,
    pub spec_ctrl: u64,
}

/// The x87 and SSE registers, as `FXSAVE` lays them out.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Fpu {
    pub fcw: u16,
    pub fsw: u16,
    /// The abridged tag word.
    pub ftw: u8,
    pub fop: u16,
    pub fip: u64,
    pub fdp: u64,
    pub mxcsr: u32,
    pub st: [[u8; 10]; 8],
    pub xmm: [[u8; 16]; 16],
}

impl Default for Fpu {
    /// The state after `FNINIT`, with every SSE exception masked.
    fn default() -> Self {
        Self {
            fcw: 0x37f,
            fsw: 0,
            ftw: 0,
            fop: 0,
            fip: 0,
            fdp: 0,
            mxcsr: 0x1f80,
            st: [[0; 10]; 8],
            xmm: [[0; 16]; 16],
        }
    }
}

impl CpuState {
    /// The descriptors that [`CpuState::long_mode`] has loaded, with the selectors of Linux's
    /// 64-bit boot protocol.
    pub const BOOT_GDT: [u64; 4] = [0, 0, 0x00af_9b00_0000_ffff, 0x00cf_9300_0000_ffff];

    /// Ring 0 of 64-bit mode, with interrupts off. [`CpuState::BOOT_GDT`] belongs at `gdt`.
    pub fn long_mode(rip: u64, cr3: u64, gdt: u64) -> Self {
        let flat = |selector, attributes| Segment { selector, base: 0, limit: !0, attributes };
        let data = flat(0x18, 0xc093);
        Self {
            gprs: [0; 16],
            rip,
            rflags: RFLAGS_FIXED,
            es: data,
            cs: flat(0x10, 0xa09b),
            ss: data,
            ds: data,
            fs: data,
            gs: data,
            tr: Segment { selector: 0, base: 0, limit: 0x67, attributes: 0x8b },
            ldt: Segment::default(),
            gdt: Table { base: gdt, limit: size_of_val(&Self::BOOT_GDT) as u16 - 1 },
            idt: Table::default(),
            cr0: CR0_PE | CR0_MP | CR0_ET | CR0_NE | CR0_WP | CR0_PG,
            cr2: 0,
            cr3,
            cr4: CR4_PAE,
            cr8: 0,
            dr: [0; 4],
            dr6: 0xffff_0ff0,
            dr7: 0x400,
            msrs: Msrs {
                efer: EFER_LME | EFER_LMA,
                pat: 0x0007_0406_0007_0406,
                misc_enable: 1, // Fast strings.
                ..Msrs::default()
            },
            fpu: Fpu::default(),
            halted: false,
            interrupt_shadow: false,
        }
    }
}
