//! What reaches the bus, and what the guest learns of its processor.

use epoch::cpu::{RAX, RBX, RCX, RDX};
use epoch::{Exit, Model};

use crate::rig::Access::*;
use crate::rig::*;

/// Runs `code` on every engine, in one epoch and in epochs of one.
fn on_each(code: &[u8], instructions: u64, check: impl Fn(&mut Rig)) {
    for kind in engines(&ALL) {
        for length in [1, 1 << 20] {
            let mut rig = Rig::new(kind, code);
            let stop = rig.run_epochs(|| length);
            assert_eq!(stop.exit, Exit::Halted, "{kind:?}");
            rig.assert_count(stop.executed, instructions);
            check(&mut rig);
        }
    }
}

#[test]
fn port_io_has_its_width() {
    let code = guest![
        "mov dx, 0x3f8",
        "in al, dx",
        "out 0x80, al",
        "in ax, dx",
        "out dx, ax",
        "in eax, 0x70",
        "out dx, eax",
        "hlt",
    ];
    on_each(code, 8, |rig| {
        let expected = [
            In(0x3f8, 1),
            Out(0x80, vec![1]),
            In(0x3f8, 2),
            Out(0x3f8, vec![2, 3]),
            In(0x70, 4),
            Out(0x3f8, vec![4, 5, 6, 7]),
        ];
        assert_eq!(rig.bus.log, expected, "{:?}", rig.kind);
    });
}

#[test]
fn string_io_is_one_access_an_item_and_one_instruction() {
    let code = guest![
        "mov dx, 0x1f0",
        "mov edi, 0x40000",
        "mov esi, edi",
        "mov ecx, 2",
        "rep insw",
        "mov ecx, 3",
        "rep outsb",
        "hlt",
    ];
    on_each(code, 8, |rig| {
        let out = |byte| Out(0x1f0, vec![byte]);
        let expected = [In(0x1f0, 2), In(0x1f0, 2), out(1), out(2), out(3)];
        assert_eq!(rig.bus.log, expected, "{:?}", rig.kind);
    });
}

#[test]
fn mmio_reads_writes_and_modifies() {
    let code = guest![
        "mov edi, 0x200000",
        "movzx eax, byte ptr [rdi + 1]",
        "mov [rdi + 8], rax",
        "add word ptr [rdi + 2], 5",
        "mov ecx, 2",
        "rep stosd",
        "hlt",
    ];
    on_each(code, 7, |rig| {
        let expected = [
            Read(DEVICE + 1, 1),
            Write(DEVICE + 8, vec![1, 0, 0, 0, 0, 0, 0, 0]),
            Read(DEVICE + 2, 2),
            Write(DEVICE + 2, vec![7, 3]),
            Write(DEVICE, vec![1, 0, 0, 0]),
            Write(DEVICE + 4, vec![1, 0, 0, 0]),
        ];
        assert_eq!(rig.bus.log, expected, "{:?}", rig.kind);
    });
}

#[test]
fn the_apics_msrs_are_the_buss() {
    let code = guest![
        "mov ecx, 0x6e0",
        "mov eax, 5",
        "mov edx, 6",
        "wrmsr",
        "xor eax, eax",
        "rdmsr",
        "hlt",
    ];
    on_each(code, 7, |rig| {
        assert_eq!((rig.bus.deadline, rig.gpr(RAX)), (6 << 32 | 5, 5), "{:?}", rig.kind);
    });
}

#[test]
fn the_bus_can_end_a_run_after_an_instruction() {
    for kind in engines(&ALL) {
        for length in [2, 1 << 20] {
            let mut rig = Rig::new(kind, guest!["nop", "out 0x11, al", "inc rax", "hlt"]);
            let stop = rig.run_epochs(|| length);
            assert_eq!(stop.exit, Exit::Requested, "{kind:?}");
            rig.assert_count(stop.executed, 2);
            assert_eq!(rig.state().rip, CODE + 3, "{kind:?}");
        }
    }
}

#[test]
fn cpuid_is_the_models() {
    /// MD_CLEAR, IBRS, STIBP, ARCH_CAPABILITIES and SSBD, which depend on the engine.
    const MITIGATIONS: u32 = 1 << 10 | 1 << 26 | 1 << 27 | 1 << 29 | 1 << 31;
    for kind in faithful_engines(&ALL) {
        let mut rig = Rig::new(kind, guest!["cpuid", "hlt"]);
        let start = rig.state();
        for leaf in [0, 1, 6, 7, 0xd, 0x4000_0000, 0x8000_0001, 0x8000_0002, 0x8000_0008] {
            let mut state = start.clone();
            state.gprs[RAX] = leaf.into();
            rig.engine.load(&state).unwrap();
            rig.finish();
            let mut answer = [RAX, RBX, RCX, RDX].map(|number| rig.gpr(number) as u32);
            answer[3] &= if leaf == 7 { !MITIGATIONS } else { !0 };
            assert_eq!(answer, Model::default().cpuid(leaf, 0), "{kind:?}, leaf {leaf:#x}");
        }
    }
}
