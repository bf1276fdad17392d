//! An interrupt is taken at the first boundary where it is pending and nothing holds it back.

use epoch::cpu::{RAX, RBX, RCX, RFLAGS_IF};
use epoch::{Exit, Stop};

use crate::rig::*;

const VECTOR: u8 = 0x40;

/// The value of RBX at which the handler ran, on every engine and wherever the epochs end.
fn assert_taken_at(code: &[u8], kinds: &[Kind], rbx: u64) {
    for kind in engines(kinds) {
        for length in [1, 2, 3, 1 << 20] {
            let mut rig = Rig::new(kind, code).handle(VECTOR, guest!["hlt"]);
            rig.edit(|state| state.gprs[RAX] = VECTOR.into());
            assert_eq!(rig.run_epochs(|| length).exit, Exit::Halted);
            let state = rig.state();
            let expected = (Rig::handler_address(VECTOR) + 1, rbx, 0);
            let found = (state.rip, state.gprs[RBX], state.gprs[RCX]);
            assert_eq!(found, expected, "{kind:?}, epochs of {length}");
        }
    }
}

#[test]
fn right_after_the_write_that_raises_it() {
    let code = guest!["sti", "inc ebx", "out 0x10, al", "inc ebx", "cli", "hlt"];
    assert_taken_at(code, &ALL, 1);
}

#[test]
fn one_instruction_after_sti() {
    let code = guest!["out 0x10, al", "inc ebx", "sti", "inc ebx", "inc ebx", "cli", "hlt"];
    assert_taken_at(code, &COUNTING, 2);
}

#[test]
fn not_between_sti_and_cli() {
    let code =
        guest!["out 0x10, al", "sti", "cli", "inc ebx", "sti", "hlt", "inc ebx", "cli", "hlt"];
    assert_taken_at(code, &ALL, 1);
}

#[test]
fn right_after_popf() {
    let code = guest!["out 0x10, al", "push 0x202", "inc ebx", "popfq", "inc ebx", "cli", "hlt"];
    assert_taken_at(code, &COUNTING, 1);
}

#[test]
fn after_the_whole_of_a_rep_in_the_shadow() {
    let code = guest![
        "out 0x10, al",
        "mov edi, 0x40000",
        "mov ecx, 3000",
        "sti",
        "rep stosb",
        "inc ebx",
        "cli",
        "hlt",
    ];
    assert_taken_at(code, &COUNTING, 0);
}

#[test]
fn not_in_the_shadow_of_mov_ss() {
    for kind in instruction_counters() {
        let code = guest!["mov eax, ss", "mov ss, eax", "inc ebx", "inc ebx", "cli", "hlt"];
        let mut rig = Rig::new(kind, code).handle(VECTOR, guest!["hlt"]);
        rig.edit(|state| state.rflags |= RFLAGS_IF);
        assert_eq!(rig.run(2).executed, 2);
        let state = rig.state();
        assert_eq!((state.interrupt_shadow, state.gprs[RBX]), (true, 0), "{kind:?}");
        rig.bus.pending.push_back(VECTOR);
        assert_eq!(rig.finish(), 2, "{kind:?}");
        assert_eq!(rig.gpr(RBX), 1, "{kind:?}");
    }
}

#[test]
fn not_once_the_budget_is_spent() {
    for kind in instruction_counters() {
        let code = guest!["sti", "mov al, 0x40", "out 0x10, al", "nop"];
        let mut rig = Rig::new(kind, code).handle(VECTOR, guest!["hlt"]);
        assert_eq!(rig.run(3), Stop { executed: 3, exit: Exit::BudgetSpent });
        assert_eq!((rig.state().rip, rig.bus.pending.len()), (CODE + 5, 1), "{kind:?}");
        assert_eq!(rig.finish(), 1, "{kind:?}");
    }
}

#[test]
fn it_wakes_a_halted_processor_only_with_interrupts_on() {
    for kind in engines(&ALL) {
        let code = guest!["sti", "hlt", "cli", "hlt"];
        let mut rig = Rig::new(kind, code).handle(VECTOR, guest!["inc ebx", "iretq"]);
        rig.finish();
        for instructions in [4, 0] {
            rig.bus.pending.push_back(VECTOR);
            let executed = rig.finish();
            rig.assert_count(executed, instructions);
            assert_eq!((rig.gpr(RBX), rig.state().rip), (1, CODE + 4), "{kind:?}");
        }
    }
}
