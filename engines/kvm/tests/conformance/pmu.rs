//! What only the performance counter can get wrong.

use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};

use epoch::cpu::RAX;
use epoch::{Exit, Inexact, Stop};
use perf_event_open_sys as perf;
use proto::spec::Unit;
use understudy_kvm::{Counter, Plan};

use crate::rig::*;

fn pmu_plan() -> Option<Plan> {
    engines(&[PMU]).first().map(|_| plan(Counter::Pmu).as_ref().unwrap().clone())
}

/// The replicas change from KVM to the translator at different points, and must not show it.
#[test]
fn replicas_with_different_margins_agree_at_every_boundary() {
    let Some(plan) = pmu_plan() else { return };
    let code = guest![
        "2: mov eax, 1",
        "cpuid",
        "mov rax, cr4",
        "mov cr4, rax",
        "mov rax, cr3",
        "mov cr3, rax",
        "invlpg [rsp]",
        "mov ecx, 0xc0000082",
        "rdmsr",
        "inc eax",
        "wrmsr",
        "mov ecx, 0xc0000100",
        "rdmsr",
        "mov rax, dr7",
        "mov dr7, rax",
        "fld1",
        "fstp st(0)",
        "fxsave [0x41000]",
        "pause",
        "movq xmm1, r8",
        "paddq xmm0, xmm1",
        "mov al, 0x40",
        "out 0x10, al",
        "sti",
        "inc r8",
        "cli",
        "mov eax, [0x400000]",
        "mov ecx, 40",
        "3: add r9, rcx",
        "loop 3b",
        "jmp 2b",
    ];
    let margin = plan.margin().unwrap();
    let mut replicas = [margin, margin + 211].map(|margin| {
        let mut rig = Rig::with_plan(&plan.clone().with_margin(margin), code)
            .handle(0x40, guest!["add r10, [rsp]", "add r10, [rsp + 16]", "iretq"])
            .handle(
                14,
                guest!["add r10, [rsp + 24]", "add rsp, 8", "add qword ptr [rsp], 7", "iretq"],
            );
        rig.edit(|state| state.cr4 |= 1 << 9);
        rig
    });
    const EPOCHS: u64 = 6;
    for epoch in 0..EPOCHS {
        let budget = margin + 701 + epoch * 13;
        let [first, second] = replicas.each_mut().map(|rig| {
            assert_eq!(rig.run(budget), Stop { executed: budget, exit: Exit::BudgetSpent });
            (rig.state(), rig.memory())
        });
        assert_eq!(first, second, "epoch {epoch}");
    }
    for rig in replicas {
        assert!(rig.counter("overflows") > 0 && rig.counter("handed_back") > 0);
    }
}

#[test]
fn an_overshoot_is_reported_and_widens_the_margin() {
    let Some(plan) = pmu_plan() else { return };
    let code = guest!["2: inc rax", ".rept 2000", "jc 3f", "3:", ".endr", "jmp 2b"];
    let mut rig = Rig::with_plan(&plan.with_margin(0), code);
    // With this budget the counter is aimed at the very end, and any skid is too much.
    let overshot = (0..20).any(|_| rig.run(128).exit == Exit::Inexact(Inexact::Overshoot));
    assert!(overshot);
    assert_eq!(rig.counter("overshoots"), 1);
    assert!(rig.counter("margin") > 0);
    assert_eq!(rig.run(128), Stop { executed: 128, exit: Exit::BudgetSpent });
}

#[test]
fn the_watchdog_ends_an_epoch_in_which_nothing_is_counted() {
    let Some(plan) = pmu_plan() else { return };
    let code = match plan.unit() {
        Unit::ConditionalBranches => guest!["2: inc rax", "jmp 2b"],
        // A handler that faults at once.
        _ => guest!["inc rax", "ud2"],
    };
    for budget in [5, 1 << 20] {
        let mut rig = Rig::with_plan(&plan, code).handle(6, guest!["ud2"]).with_own_stack(&[6]);
        assert_eq!(rig.run_epochs(|| budget).exit, Exit::Inexact(Inexact::Watchdog));
        assert!(rig.gpr(RAX) > 0);
    }
}

#[test]
fn a_lost_counter_is_reported_and_taken_back() {
    let Some(plan) = pmu_plan() else { return };
    // Older pinned events come first, and no processor has this many counters.
    let rivals: Vec<_> = (0..32).map(|_| disabled_pinned_counter()).collect();
    let mut rig = Rig::with_plan(&plan, guest!["2: inc rax", "jnz 2b"]);
    let budget = plan.margin().unwrap() + 1000;
    let full = Stop { executed: budget, exit: Exit::BudgetSpent };
    assert_eq!(rig.run(budget), full);
    for rival in &rivals {
        // SAFETY: the argument is a plain number.
        assert_eq!(unsafe { perf::ioctls::ENABLE(rival.as_raw_fd(), 0) }, 0);
    }
    assert_eq!(rig.run(budget).exit, Exit::Inexact(Inexact::CounterLost));
    drop(rivals);
    assert_eq!(rig.run(budget), full);
}

fn disabled_pinned_counter() -> OwnedFd {
    let mut attr = perf::bindings::perf_event_attr::default();
    attr.size = size_of_val(&attr) as u32;
    attr.config = perf::bindings::PERF_COUNT_HW_INSTRUCTIONS.into();
    attr.set_pinned(1);
    attr.set_disabled(1);
    // SAFETY: `attr` has the size that it states, and a descriptor that comes back is ours alone.
    unsafe {
        let fd = perf::perf_event_open(&mut attr, 0, -1, -1, 0);
        assert!(fd >= 0, "{}", std::io::Error::last_os_error());
        OwnedFd::from_raw_fd(fd)
    }
}

#[test]
fn the_probe_agrees_with_the_plan_and_gives_a_fix_for_each_failure() {
    let report = understudy_kvm::probe();
    assert_eq!(report.unit, plan(Counter::Pmu).as_ref().ok().map(Plan::unit));
    assert_eq!(report.hardware, understudy_kvm::is_hardware());
    assert!(!report.checks.is_empty());
    assert!(report.checks.iter().all(|check| check.ok == check.fix.is_none()));
    if let Err(error) = plan(Counter::Pmu) {
        assert!(error.to_string().contains("--engine translator"), "{error}");
    }
}
