//! Moves a `CpuState` into and out of KVM's vCPU.

use epoch::cpu::{CR0_PE, CR0_PG, CR0_WP, EFER_LMA, Fpu, Msrs, RFLAGS_FIXED, Segment, Table};
use epoch::{CpuState, EngineError};
use kvm_bindings::{kvm_debugregs, kvm_dtable, kvm_msr_entry, kvm_regs, kvm_segment, kvm_sregs};

use crate::vcpu::{RFLAGS_RF, Vcpu};
use crate::{Result, failed, msr};

/// Enabled, on the boot processor. KVM keeps CPUID's APIC bit in step with its own copy.
const APIC_BASE: u64 = 0xfee0_0900;
const RFLAGS_RESERVED: u64 = !0x003f_7fd7;
const RFLAGS_VM: u64 = 1 << 17;
const MXCSR_RESERVED: u32 = !0xffff;
const SEGMENT_PRESENT: u16 = 1 << 7;

/// Offsets in the XSAVE area.
const FCW: usize = 0;
const FSW: usize = 2;
const FTW: usize = 4;
const FOP: usize = 6;
const FIP: usize = 8;
const FDP: usize = 16;
const MXCSR: usize = 24;
const ST: usize = 32;
const XMM: usize = 160;
const XSTATE_BV: usize = 512;
const XSTATE_X87_AND_SSE: u8 = 0b11;

/// The registers that each cost an ioctl, and that we therefore remember until the guest runs.
#[derive(Clone, Copy)]
struct Costly {
    fpu: Fpu,
    msrs: Msrs,
    debug: ([u64; 4], u64, u64),
}

pub struct Transfer {
    has_spec_ctrl: bool,
    /// What KVM holds, and the vCPU's count of entries when that was so.
    known: Option<(u64, Costly)>,
}

impl Transfer {
    pub fn new(has_spec_ctrl: bool) -> Self {
        Self { has_spec_ctrl, known: None }
    }

    fn known(&self, vcpu: &Vcpu) -> Option<Costly> {
        self.known.filter(|(entries, _)| *entries == vcpu.entries).map(|(_, costly)| costly)
    }

    /// No event may be in flight.
    pub fn read(&mut self, vcpu: &mut Vcpu, halted: bool) -> Result<CpuState> {
        let costly = match self.known(vcpu) {
            Some(costly) => costly,
            None => Costly {
                fpu: read_fpu(vcpu)?,
                msrs: self.read_msrs(vcpu)?,
                debug: read_debug(vcpu)?,
            },
        };
        self.known = Some((vcpu.entries, costly));
        let Costly { fpu, msrs, debug: (dr, dr6, dr7) } = costly;
        let (regs, sregs) = (vcpu.regs(), vcpu.sregs());
        Ok(CpuState {
            gprs: gprs(regs),
            rip: regs.rip,
            rflags: rflags(regs),
            es: segment(&sregs.es),
            cs: segment(&sregs.cs),
            ss: segment(&sregs.ss),
            ds: segment(&sregs.ds),
            fs: Segment { base: sregs.fs.base, ..segment(&sregs.fs) },
            gs: Segment { base: sregs.gs.base, ..segment(&sregs.gs) },
            tr: Segment { attributes: attributes(&sregs.tr) | TSS_BUSY, ..segment(&sregs.tr) },
            ldt: segment(&sregs.ldt),
            gdt: Table { base: sregs.gdt.base, limit: sregs.gdt.limit },
            idt: Table { base: sregs.idt.base, limit: sregs.idt.limit },
            cr0: sregs.cr0,
            cr2: sregs.cr2,
            cr3: sregs.cr3,
            cr4: sregs.cr4,
            cr8: sregs.cr8,
            dr,
            dr6,
            dr7,
            msrs: Msrs { efer: sregs.efer, ..msrs },
            fpu,
            halted,
            interrupt_shadow: vcpu.in_shadow(),
        })
    }

    /// Writes a state that came from this vCPU by way of the translator. Only changes cost ioctls.
    pub fn write(&mut self, vcpu: &mut Vcpu, state: &CpuState) -> Result<()> {
        let known = self.known(vcpu);
        let costly =
            Costly { fpu: state.fpu, msrs: state.msrs, debug: (state.dr, state.dr6, state.dr7) };
        self.known = None;
        if known.is_none_or(|known| known.fpu != costly.fpu) {
            write_fpu(vcpu, &costly.fpu)?;
        }
        if known.is_none_or(|known| Msrs { efer: state.msrs.efer, ..known.msrs } != costly.msrs) {
            self.write_msrs(vcpu, costly.msrs)?;
        }
        if known.is_none_or(|known| known.debug != costly.debug) {
            let (db, dr6, dr7) = costly.debug;
            let registers = kvm_debugregs { db, dr6, dr7, ..Default::default() };
            vcpu.ioctl().set_debug_regs(&registers).map_err(failed("KVM_SET_DEBUGREGS"))?;
        }
        self.known = Some((vcpu.entries, costly));
        *vcpu.regs_mut() = kvm_regs_of(state);
        vcpu.set_sregs(kvm_sregs_of(state));
        vcpu.set_events(state.interrupt_shadow, None);
        Ok(())
    }

    /// Writes a state from elsewhere, and has KVM check it at once.
    pub fn load(&mut self, vcpu: &mut Vcpu, state: &CpuState) -> Result<()> {
        validate(state)?;
        if state.msrs.spec_ctrl != 0 && !self.has_spec_ctrl {
            return Err(EngineError::Unsupported(
                "the guest uses IA32_SPEC_CTRL, which this host lacks; use hosts of one kind"
                    .into(),
            ));
        }
        // The page tables may have changed too, and a change of CR0 makes KVM flush the TLB.
        let mut sregs = kvm_sregs_of(state);
        sregs.cr0 ^= CR0_WP;
        vcpu.ioctl()
            .set_sregs(&sregs)
            .map_err(|_| invalid("KVM rejects its control registers or segments"))?;
        self.write(vcpu, state)?;
        vcpu.flush()
    }

    fn msr_list(&self, msrs: &mut Msrs) -> kvm_bindings::Msrs {
        let entries: Vec<_> = msr::saved(msrs, self.has_spec_ctrl)
            .into_iter()
            .map(|(index, value)| kvm_msr_entry { index, data: *value, ..Default::default() })
            .collect();
        kvm_bindings::Msrs::from_entries(&entries).expect("we save fewer MSRs than KVM's limit")
    }

    fn read_msrs(&self, vcpu: &mut Vcpu) -> Result<Msrs> {
        let mut msrs = Msrs::default();
        let mut list = self.msr_list(&mut msrs);
        let count = vcpu.ioctl().get_msrs(&mut list).map_err(failed("KVM_GET_MSRS"))?;
        if let Some(entry) = list.as_slice().get(count) {
            let error = std::io::Error::other(format!("KVM has no MSR {:#x}", entry.index));
            return Err(failed("KVM_GET_MSRS")(error));
        }
        let places = msr::saved(&mut msrs, self.has_spec_ctrl);
        places.into_iter().zip(list.as_slice()).for_each(|((_, place), entry)| *place = entry.data);
        Ok(msrs)
    }

    fn write_msrs(&self, vcpu: &mut Vcpu, mut msrs: Msrs) -> Result<()> {
        let list = self.msr_list(&mut msrs);
        let count = vcpu.ioctl().set_msrs(&list).map_err(failed("KVM_SET_MSRS"))?;
        match list.as_slice().get(count) {
            Some(entry) => Err(invalid(format!("MSR {:#x} is {:#x}", entry.index, entry.data))),
            None => Ok(()),
        }
    }
}

fn invalid(what: impl Into<String>) -> EngineError {
    EngineError::InvalidState(what.into())
}

pub fn is_canonical(address: u64) -> bool {
    ((address as i64) << 16 >> 16) as u64 == address
}

/// Catches what KVM would take, and then fail to enter.
fn validate(state: &CpuState) -> Result<()> {
    let bases = [state.fs.base, state.gs.base, state.tr.base, state.gdt.base, state.idt.base];
    let faults = [
        (state.msrs.efer & EFER_LMA == 0, "it is not in long mode"),
        (!state.cr0 & (CR0_PE | CR0_PG) != 0, "paging is off"),
        (state.rflags & (RFLAGS_RESERVED | RFLAGS_VM) != 0, "RFLAGS has reserved bits set"),
        (state.rflags & RFLAGS_FIXED == 0, "bit 1 of RFLAGS is clear"),
        (state.fpu.mxcsr & MXCSR_RESERVED != 0, "MXCSR has reserved bits set"),
        (state.cs.attributes & SEGMENT_PRESENT == 0, "CS is not present"),
        (state.cr8 > 15, "CR8 has reserved bits set"),
        ((state.dr6 | state.dr7) >> 32 != 0, "DR6 or DR7 has reserved bits set"),
        (!bases.into_iter().all(is_canonical), "a base address is not canonical"),
    ];
    faults.into_iter().find(|(found, _)| *found).map_or(Ok(()), |(_, what)| Err(invalid(what)))
}

pub fn gprs(r: &kvm_regs) -> [u64; 16] {
    [
        r.rax, r.rcx, r.rdx, r.rbx, r.rsp, r.rbp, r.rsi, r.rdi, r.r8, r.r9, r.r10, r.r11, r.r12,
        r.r13, r.r14, r.r15,
    ]
}

/// RF is left out, because it depends on where the host last interrupted the guest.
pub fn rflags(regs: &kvm_regs) -> u64 {
    regs.rflags & !RFLAGS_RF
}

#[rustfmt::skip]
fn kvm_regs_of(state: &CpuState) -> kvm_regs {
    let [rax, rcx, rdx, rbx, rsp, rbp, rsi, rdi, r8, r9, r10, r11, r12, r13, r14, r15] = state.gprs;
    kvm_regs {
        rax, rcx, rdx, rbx, rsp, rbp, rsi, rdi, r8, r9, r10, r11, r12, r13, r14, r15,
        rip: state.rip,
        rflags: state.rflags & !RFLAGS_RF,
    }
}

fn kvm_sregs_of(state: &CpuState) -> kvm_sregs {
    let table = |Table { base, limit }| kvm_dtable { base, limit, padding: [0; 3] };
    kvm_sregs {
        cs: kvm_segment_of(state.cs),
        ds: kvm_segment_of(state.ds),
        es: kvm_segment_of(state.es),
        fs: kvm_segment_of(state.fs),
        gs: kvm_segment_of(state.gs),
        // KVM takes the ring from here, even if the segment is unusable.
        ss: kvm_segment { dpl: state.cs.selector as u8 & 3, ..kvm_segment_of(state.ss) },
        tr: kvm_segment_of(state.tr),
        ldt: kvm_segment_of(state.ldt),
        gdt: table(state.gdt),
        idt: table(state.idt),
        cr0: state.cr0,
        cr2: state.cr2,
        cr3: state.cr3,
        cr4: state.cr4,
        cr8: state.cr8,
        efer: state.msrs.efer,
        apic_base: APIC_BASE,
        interrupt_bitmap: [0; 4],
    }
}

const TSS_BUSY: u16 = 1 << 1;

fn attributes(s: &kvm_segment) -> u16 {
    let fields = [
        (s.type_, 0),
        (s.s, 4),
        (s.dpl, 5),
        (s.present, 7),
        (s.avl, 12),
        (s.l, 13),
        (s.db, 14),
        (s.g, 15),
    ];
    fields.into_iter().map(|(value, shift)| u16::from(value) << shift).sum()
}

/// Processors leave different remains in an unusable segment, so none are kept.
fn segment(from: &kvm_segment) -> Segment {
    let selector = from.selector;
    if from.unusable != 0 || from.present == 0 {
        return Segment { selector, ..Segment::default() };
    }
    Segment { selector, base: from.base, limit: from.limit, attributes: attributes(from) }
}

fn kvm_segment_of(Segment { selector, base, limit, attributes }: Segment) -> kvm_segment {
    let bit = |position: u16| (attributes >> position & 1) as u8;
    kvm_segment {
        base,
        limit,
        selector,
        type_: attributes as u8 & 0xf,
        s: bit(4),
        dpl: (attributes >> 5) as u8 & 3,
        present: bit(7),
        avl: bit(12),
        l: bit(13),
        db: bit(14),
        g: bit(15),
        unusable: 1 - bit(7),
        padding: 0,
    }
}

fn read_debug(vcpu: &mut Vcpu) -> Result<([u64; 4], u64, u64)> {
    let registers = vcpu.ioctl().get_debug_regs().map_err(failed("KVM_GET_DEBUGREGS"))?;
    Ok((registers.db, registers.dr6, registers.dr7))
}

fn bytes_of(area: &mut kvm_bindings::kvm_xsave) -> &mut [u8; 4096] {
    // SAFETY: the region is 1024 words of 4 bytes, and any bytes are valid words.
    unsafe { &mut *area.region.as_mut_ptr().cast() }
}

/// `KVM_GET_FPU` would lose MXCSR.
fn read_fpu(vcpu: &mut Vcpu) -> Result<Fpu> {
    fn at<const N: usize>(bytes: &[u8], offset: usize) -> [u8; N] {
        *bytes[offset..].first_chunk().expect("the offsets lie inside the area")
    }
    let mut area = vcpu.ioctl().get_xsave().map_err(failed("KVM_GET_XSAVE"))?;
    let bytes = bytes_of(&mut area);
    Ok(Fpu {
        fcw: u16::from_le_bytes(at(bytes, FCW)),
        fsw: u16::from_le_bytes(at(bytes, FSW)),
        ftw: bytes[FTW],
        fop: u16::from_le_bytes(at(bytes, FOP)),
        fip: u64::from_le_bytes(at(bytes, FIP)),
        fdp: u64::from_le_bytes(at(bytes, FDP)),
        mxcsr: u32::from_le_bytes(at(bytes, MXCSR)),
        st: std::array::from_fn(|index| at(bytes, ST + 16 * index)),
        xmm: std::array::from_fn(|index| at(bytes, XMM + 16 * index)),
    })
}

fn write_fpu(vcpu: &mut Vcpu, fpu: &Fpu) -> Result<()> {
    let Fpu { fcw, fsw, ftw, fop, fip, fdp, mxcsr, st, xmm } = fpu;
    let mut area = kvm_bindings::kvm_xsave::default();
    let bytes = bytes_of(&mut area);
    let mut put =
        |offset: usize, value: &[u8]| bytes[offset..][..value.len()].copy_from_slice(value);
    put(FCW, &fcw.to_le_bytes());
    put(FSW, &fsw.to_le_bytes());
    put(FTW, &[*ftw]);
    put(FOP, &fop.to_le_bytes());
    put(FIP, &fip.to_le_bytes());
    put(FDP, &fdp.to_le_bytes());
    put(MXCSR, &mxcsr.to_le_bytes());
    st.iter().enumerate().for_each(|(index, value)| put(ST + 16 * index, value));
    put(XMM, xmm.as_flattened());
    put(XSTATE_BV, &[XSTATE_X87_AND_SSE]);
    // SAFETY: KVM reads more than 4 KiB only in a process that asked for AMX, and we never do.
    unsafe { vcpu.ioctl().set_xsave(&area) }.map_err(failed("KVM_SET_XSAVE"))
}
