//! The time-stamp counter, and time slices.

use epoch::cpu::{RAX, RBX, RDX};
use epoch::{Exit, Inexact, Stop};
use understudy_kvm::Counter;

use crate::rig::*;

#[test]
fn a_software_count_gives_the_tsc_of_each_instruction() {
    for kind in engines(&[Kind::Translator, Kind::Kvm(Counter::Step)]) {
        let mut rig = Rig::new(kind, guest!["nop", "nop", "rdtsc", "hlt"]);
        rig.bus.tsc = 7 << 32 | 100;
        rig.finish();
        assert_eq!((rig.gpr(RDX), rig.gpr(RAX)), (7, 102), "{kind:?}");
    }
}

#[test]
fn a_slice_ends_by_itself_and_the_tsc_follows_the_bus_without_going_back() {
    let code = guest!["2: rdtsc", "shl rdx, 32", "lea rbx, [rax + rdx]", "jmp 2b"];
    for kind in faithful_engines(&[SLICES]) {
        let mut rig = Rig::new(kind, code);
        let mut last = 0;
        for clock in [1 << 40, 1 << 40, 1 << 40, 1 << 44, 1 << 44] {
            rig.bus.tsc = clock;
            // A busy host may give the guest no time in a slice.
            while rig.gpr(RBX) == last || rig.gpr(RBX) < clock && last < clock {
                assert_eq!(
                    rig.run(1),
                    Stop { executed: 0, exit: Exit::Inexact(Inexact::TimeSlice) }
                );
                assert!(rig.gpr(RBX) >= last && rig.counter("time_slices") < 10_000);
            }
            last = rig.gpr(RBX);
            assert!((clock..clock * 2).contains(&last), "{last:#x} at {clock:#x}");
        }
    }
}

#[test]
fn a_frozen_tsc_has_one_value_throughout_an_epoch() {
    let code = guest![
        "2: rdtsc",
        "xor eax, r8d",
        "or ebx, eax",
        "mov ecx, 200",
        "3: dec ecx",
        "jnz 3b",
        "jmp 2b",
    ];
    for kind in engines(&[PMU]) {
        if !plan(Counter::Pmu).as_ref().unwrap().freezes_tsc() {
            return skip("this host cannot scale its TSC");
        }
        let mut exact = 0;
        let mut rig = Rig::new(kind, code);
        for value in 1..=4 {
            rig.bus.tsc = value * 1000;
            rig.edit(|state| (state.rip, state.gprs[8], state.gprs[RBX]) = (CODE, value * 1000, 0));
            let late = rig.counter("tsc_ticks");
            rig.run(1_200_000);
            if rig.counter("tsc_ticks") == late {
                assert_eq!(rig.gpr(RBX), 0);
                exact += 1;
            }
        }
        assert!(exact > 0, "the guest was late for a tick in every epoch");
    }
}
