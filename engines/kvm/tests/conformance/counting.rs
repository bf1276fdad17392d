//! The counting rule.

use epoch::cpu::{RAX, RCX, RDI};
use epoch::{Exit, Inexact, Stop};

use crate::rig::*;

#[test]
fn a_run_stops_after_exactly_its_budget() {
    for kind in instruction_counters() {
        let mut rig = Rig::new(kind, guest!["2: inc rax", "nop", "jmp 2b"]);
        let mut total = 0;
        for budget in [1, 1, 2, 3, 7, 100, 4099, 1] {
            assert_eq!(rig.run(budget), Stop { executed: budget, exit: Exit::BudgetSpent });
            total += budget;
            let state = rig.state();
            assert_eq!(state.gprs[RAX], total.div_ceil(3), "{kind:?}");
            assert_eq!(state.rip, CODE + [0, 3, 4][total as usize % 3], "{kind:?}");
        }
    }
}

#[test]
fn every_split_of_the_budget_and_every_engine_ends_alike() {
    const ROUNDS: u64 = 20;
    let mut first = None;
    for kind in faithful_engines(&ALL) {
        for longest in [1, 5, 60, 1 << 20] {
            let mut random = fastrand::Rng::with_seed(longest);
            let mut rig = workout(kind, ROUNDS);
            let stop = rig.run_epochs(|| random.u64(1..=longest));
            assert_eq!(stop.exit, Exit::Halted, "{kind:?}");
            rig.assert_count(stop.executed, ROUNDS * WORKOUT_ROUND + 1);
            let state = rig.state();
            let end = (state.gprs, state.rip, state.rflags, state.cr2, rig.bus.log);
            assert_eq!(&end, first.get_or_insert_with(|| end.clone()), "{kind:?}, up to {longest}");
        }
    }
}

#[test]
fn rep_counts_once_however_long() {
    for kind in instruction_counters() {
        for length in [0, 1, 9000] {
            let mut rig = Rig::new(kind, guest!["rep stosb", "nop", "hlt"]);
            rig.edit(|state| {
                (state.gprs[RAX], state.gprs[RCX], state.gprs[RDI]) = (7, length, DATA)
            });
            assert_eq!(rig.run(1), Stop { executed: 1, exit: Exit::BudgetSpent }, "{kind:?}");
            let state = rig.state();
            assert_eq!((state.rip, state.gprs[RCX], state.gprs[RDI]), (CODE + 2, 0, DATA + length));
            assert_eq!(rig.word(DATA + length - 1), if length == 0 { 0 } else { 7 });
        }
    }
}

#[test]
fn a_faulting_instruction_counts_as_none() {
    let faults: [(u8, &[u8]); 4] = [
        (0, guest!["nop", "div ecx"]),
        (6, guest!["nop", "ud2"]),
        (13, guest!["mov ecx, 0x12345", "rdmsr"]),
        (14, guest!["nop", "mov eax, [0x400000]"]),
    ];
    for kind in instruction_counters() {
        for (vector, code) in faults {
            let start = || Rig::new(kind, code).handle(vector, guest!["nop", "nop", "hlt"]);
            let mut rig = start();
            assert_eq!(rig.run(2).executed, 2, "{kind:?}, vector {vector}");
            assert_eq!(rig.state().rip, Rig::handler_address(vector) + 1, "{kind:?}");
            // RFLAGS in the frame, apart from RF.
            assert_eq!(rig.word(STACK - 24) & 0xffff, 2, "{kind:?}, vector {vector}");
            assert_eq!(start().finish(), 4, "{kind:?}, vector {vector}");
        }
    }
}

#[test]
fn a_software_interrupt_counts_as_one() {
    for kind in instruction_counters() {
        let mut rig = Rig::new(kind, guest!["int 0x41", "hlt"]).handle(0x41, guest!["iretq"]);
        assert_eq!(rig.run(1).executed, 1);
        assert_eq!(rig.state().rip, Rig::handler_address(0x41), "{kind:?}");
        assert_eq!(rig.finish(), 2, "{kind:?}");
    }
}

#[test]
fn hlt_counts_as_one_and_then_nothing_runs() {
    for kind in engines(&ALL) {
        let mut rig = Rig::new(kind, guest!["nop", "hlt", "nop"]);
        let executed = rig.finish();
        rig.assert_count(executed, 2);
        let state = rig.state();
        assert_eq!((state.halted, state.rip), (true, CODE + 2), "{kind:?}");
        assert_eq!(rig.run(5), Stop { executed: 0, exit: Exit::Halted }, "{kind:?}");
    }
}

#[test]
fn a_guest_that_only_faults_reaches_a_boundary() {
    for kind in engines(&ALL) {
        // Each handler starts with the other's fault.
        let rig = Rig::new(kind, guest!["ud2"]).handle(6, guest!["div ecx"]);
        let mut rig = rig.handle(0, guest!["ud2"]).with_own_stack(&[0, 6]);
        let stop = rig.run(10);
        assert_eq!(stop.executed, 0, "{kind:?}");
        let ended = matches!(
            stop.exit,
            Exit::BudgetSpent | Exit::Inexact(Inexact::Watchdog | Inexact::TimeSlice)
        );
        assert!(ended, "{kind:?}: {stop:?}");
    }
}

#[test]
fn a_triple_fault_ends_the_run_and_a_load_starts_afresh() {
    for kind in engines(&ALL) {
        let mut rig = Rig::new(kind, guest!["nop", "ud2", "hlt"]);
        let mut state = rig.state();
        let stop = rig.run_epochs(|| 100);
        assert_eq!(stop.exit, Exit::TripleFault, "{kind:?}");
        rig.assert_count(stop.executed, 1);
        state.rip = CODE + 3;
        rig.engine.load(&state).unwrap();
        let executed = rig.finish();
        rig.assert_count(executed, 1);
    }
}
