//! Tests a performance counter on small guests before a real one depends on it.

use std::time::Duration;

use epoch::cpu::RBX;
use epoch::{CpuLevel, Model};
use proto::spec::Unit;

use crate::kick::{self, Alarm};
use crate::perf::{Event, PerfCounter};
use crate::processor::{self, Processor};
use crate::small_guest::{CODE, R8, TestBus, place_code, small_memory};
use crate::tsc::{self, Frozen};
use crate::{Counter, Result, failed, host, trial};

const R9: usize = 9;

/// Every kind of VM exit that a count must survive: to us, to KVM alone, and for a new page.
#[rustfmt::skip]
const EXITS: &[u8] = &[
    0xe6, 0x80,                         // again: out 0x80, al      (not counted)
    0x0f, 0xa2,                         // cpuid                    (not counted)
    0xb9, 0x00, 0x04, 0x00, 0x00,       // mov ecx, 1024
    0xf3, 0xaa,                         // rep stosb
    0xf0, 0xff, 0x07,                   // lock inc dword [rdi]     (Zen's SpecLockMap)
    0xf3, 0x90,                         // pause
    0x72, 0x00,                         // jc +0                    (never taken)
    0x73, 0x01, 0xcc,                   // jnc +1; int3             (taken forward)
    0xeb, 0x00,                         // jmp +0                   (no conditional branch)
    0x49, 0xff, 0xc8,                   // dec r8
    0x75, 0xe4,                         // jnz again
    0xf4,                               // hlt
];
const EXITS_INSTRUCTIONS: u64 = 9;
const EXITS_BRANCHES: u64 = 3;
const EXITS_ROUNDS: u64 = 64;

/// Straight-line code lets an overflow's interrupt come latest.
const SKID_NOPS: usize = 600;
const SKID_SAMPLES: u64 = 64;
const SKID_PERIOD: u64 = 1009;
/// A counter that runs this far past its overflow is of no use.
pub const MAX_SKID: u64 = 100_000;
/// So many samples are left out if they are so many times longer than all others. A margin that
/// covered them would cost more in every epoch than their rare repairs do.
const OUTLIERS: usize = 2;
const OUTLIER_FACTOR: u64 = 8;
/// Another user of the PMU may soon be gone, so the test waits and starts again.
const SLOT_ATTEMPTS: u32 = 4;
const SLOT_WAIT: Duration = Duration::from_millis(20);

/// Ors together the differences between each reading of the TSC and RBX, until the alarm.
#[rustfmt::skip]
const WATCH_TSC: &[u8] = &[
    0x0f, 0x31,                         // again: rdtsc
    0x31, 0xd8,                         // xor eax, ebx
    0x41, 0x09, 0xc1,                   // or r9d, eax
    0x6a, 0x7f, 0x59,                   // push 127; pop rcx
    0xe2, 0xfe,                         // loop $
    0x49, 0xff, 0xc0,                   // inc r8
    0xeb, 0xef,                         // jmp again
];
const TSC_VALUE: u64 = 0x1234_5678;
const TSC_TICKS: u32 = 3;
const TSC_ATTEMPTS: u32 = 20;

/// Added to twice the worst skid.
const SPARE_MARGIN: u64 = 64;
/// Longer than any of these guests runs.
const PATIENCE: Duration = Duration::from_millis(100);

#[derive(Clone, Copy, Debug)]
pub struct Findings {
    pub event: Event,
    /// The most events that passed between an overflow and its interrupt, apart from outliers.
    pub skid: u64,
    pub freezes_tsc: bool,
}

impl Findings {
    /// How far before an epoch's end the counter should overflow.
    pub fn margin(&self) -> u64 {
        2 * self.skid + SPARE_MARGIN
    }

    /// See [`Plan::fingerprint`](crate::Plan::fingerprint).
    pub fn fingerprint(&self, model: Model, results: u64) -> u64 {
        if model.level == CpuLevel::Legacy {
            return results;
        }
        let code = match self.event {
            Event::Instructions => 0,
            Event::ConditionalBranches(code) => code,
        };
        let words = [results, host::design(), code, self.freezes_tsc.into()];
        twox_hash::XxHash3_64::oneshot(words.map(u64::to_le_bytes).as_flattened())
    }
}

/// What is known of the counter on the host that started a machine.
#[derive(Clone, Copy, Debug)]
pub struct Leader {
    pub unit: Unit,
    pub model: Model,
    pub fingerprint: u64,
}

impl Leader {
    fn is_like(&self, findings: Findings) -> bool {
        let results = translator::host_fingerprint(self.model);
        findings.fingerprint(self.model, results) == self.fingerprint
    }
}

/// Finds the best counter that is exact here, and also returns why it failed the trial, if every
/// one did. A host that follows another takes that host's counter if it can, and needs no trial.
pub fn run(leader: Option<Leader>) -> Result<(Findings, Option<String>)> {
    // A thread of its own, because a counter may pin the one that opens it.
    let thread = std::thread::Builder::new().name("pmu-self-test".into());
    let thread = thread.spawn(move || find_counter(leader));
    let outcome = thread.map_err(failed("starting the self-test"))?.join();
    outcome.unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}

fn find_counter(leader: Option<Leader>) -> Result<(Findings, Option<String>)> {
    let mut candidates: Vec<_> = Event::candidates().collect();
    candidates.sort_by_key(|event| leader.is_some_and(|leader| event.unit() != leader.unit));
    let (mut complaints, mut second_best) = (Vec::new(), None);
    for event in candidates {
        if second_best.is_some() && leader.is_some_and(|leader| event.unit() != leader.unit) {
            break;
        }
        let counter = PerfCounter::open(event)?;
        if !host::has_nested_paging() {
            let cause = "this KVM does not use the processor's nested paging";
            return Err(host::unavailable(
                cause,
                "load kvm_intel with ept=1 or kvm_amd with npt=1",
            ));
        }
        let skid = match measure_patiently(counter, event)? {
            Ok(skid) => skid,
            Err(complaint) => {
                tracing::info!(%event, %complaint, "a counter failed the self-test");
                complaints.push(format!("{event}: {complaint}"));
                continue;
            }
        };
        let freezes_tsc = tsc::can_scale() && Guest::new()?.tsc_freezes()?;
        let findings = Findings { event, skid, freezes_tsc };
        match leader
            .map_or_else(|| trial::run(findings).map(|()| true), |it| Ok(it.is_like(findings)))
        {
            Ok(true) => return Ok((findings, None)),
            // The other host may have passed over this counter, after a trial that was disturbed.
            Ok(false) => second_best = second_best.or(Some((findings, None))),
            Err(failure) => {
                tracing::info!(%event, %failure, "a counter failed the trial");
                second_best = second_best.or(Some((findings, Some(failure.to_string()))))
            }
        }
    }
    second_best.ok_or_else(|| {
        host::unavailable(
            format!("no performance counter is exact on this host ({})", complaints.join("; ")),
            "stop other users of the PMU, on Zen turn SpecLockMap off",
        )
    })
}

fn measure_patiently(counter: PerfCounter, event: Event) -> Result<Verdict<u64>> {
    let mut verdict = Guest::new()?.measure(counter, event.unit())?;
    for _ in 1..SLOT_ATTEMPTS {
        if verdict.as_ref().is_err_and(|complaint| complaint == TAKEN) {
            std::thread::sleep(SLOT_WAIT);
            verdict = Guest::new()?.measure(PerfCounter::open(event)?, event.unit())?;
        }
    }
    Ok(verdict)
}

/// The worst of more than [`OUTLIERS`] samples, apart from outliers.
fn usual_skid(mut samples: Vec<u64>) -> u64 {
    samples.sort_unstable_by(|a, b| b.cmp(a));
    let usual = samples[OUTLIERS];
    let limit = (OUTLIER_FACTOR * usual.max(SPARE_MARGIN)).min(MAX_SKID);
    samples.into_iter().find(|&skid| skid <= limit).unwrap_or(usual)
}

/// A test's result, or what was wrong with the counter.
type Verdict<T> = std::result::Result<T, String>;

struct Guest {
    cpu: Processor,
    alarm: Alarm,
}

impl Guest {
    fn new() -> Result<Self> {
        let cpu = Processor::new(small_memory()?, Model::default(), Counter::Pmu)?;
        Ok(Self { cpu, alarm: Alarm::new()? })
    }

    fn start(&mut self, code: &[u8], r8: u64) -> Result<()> {
        let mut state = place_code(&self.cpu.memory.ram, code, r8);
        state.gprs[RBX] = TSC_VALUE;
        self.cpu.load(&state)
    }

    fn enter(&mut self) -> Result<processor::Event> {
        self.alarm.keep_set(PATIENCE)?;
        self.cpu.enter(0, &mut TestBus::default())
    }

    /// The worst skid of a counter that is exact.
    fn measure(mut self, mut counter: PerfCounter, unit: Unit) -> Result<Verdict<u64>> {
        let per_round =
            if unit == Unit::Instructions { EXITS_INSTRUCTIONS } else { EXITS_BRANCHES };
        self.start(EXITS, EXITS_ROUNDS)?;
        while !self.cpu.halted {
            if self.enter()? == processor::Event::TripleFault {
                return Ok(Err("the test's guest crashed".into()));
            }
        }
        match counter.take()? {
            Some(counted) if counted == per_round * EXITS_ROUNDS => self.skid(counter, unit),
            Some(counted) => Ok(Err(format!("counted {counted} of {}", per_round * EXITS_ROUNDS))),
            None => Ok(Err(TAKEN.into())),
        }
    }

    /// Overflows again and again, and checks each count against the guest's own progress.
    fn skid(&mut self, mut counter: PerfCounter, unit: Unit) -> Result<Verdict<u64>> {
        let nops = if unit == Unit::Instructions { SKID_NOPS } else { 0 };
        // again: nop...; inc r8; jnz again
        let mut code = vec![0x90; nops];
        code.extend([0x49, 0xff, 0xc0, 0x0f, 0x85]);
        code.extend((-(code.len() as i32 + 4)).to_le_bytes());
        self.start(&code, 0)?;
        let (mut total, mut samples, mut too_late) = (0, Vec::new(), 0);
        for _ in 0..SKID_SAMPLES {
            counter.arm(SKID_PERIOD)?;
            let (signals, start) = (kick::overflows(), total);
            while kick::overflows() == signals && total - start <= MAX_SKID {
                self.enter()?;
                let Some(events) = counter.take()? else { return Ok(Err(TAKEN.into())) };
                total += events;
                let regs = self.cpu.vcpu.regs();
                let offset = regs.rip.wrapping_sub(CODE);
                let before_jnz = u64::from(offset > nops as u64);
                let rounds = regs.r8 - before_jnz;
                let expected = match unit {
                    Unit::Instructions => {
                        rounds * (nops as u64 + 2) + offset.min(nops as u64) + before_jnz
                    }
                    _ => rounds,
                };
                if total != expected {
                    return Ok(Err(format!("counted {total} of {expected} across interrupts")));
                }
            }
            samples.push((total - start).saturating_sub(SKID_PERIOD));
            too_late += usize::from(total - start > MAX_SKID);
            if too_late > OUTLIERS {
                return Ok(Err(format!("its interrupt did not come within {MAX_SKID} events")));
            }
        }
        Ok(Ok(usual_skid(samples)))
    }

    /// Whether a guest reads one value across several ticks, apart from those known to be late.
    fn tsc_freezes(mut self) -> Result<bool> {
        let Ok(mut tsc) = Frozen::new(&mut self.cpu.vcpu) else { return Ok(false) };
        let mut good = 0;
        for _ in 0..TSC_ATTEMPTS {
            self.start(WATCH_TSC, 0)?;
            tsc.hold(&mut self.cpu.vcpu, TSC_VALUE)?;
            self.enter()?;
            let late = tsc.may_have_ticked(self.cpu.vcpu.left_guest_at);
            let gprs = self.cpu.save()?.gprs;
            if !late && gprs[R9] != 0 {
                return Ok(false);
            }
            good += u32::from(!late && gprs[R8] > 0);
            if good == TSC_TICKS {
                return Ok(true);
            }
        }
        Ok(false)
    }
}

const TAKEN: &str = "another user of the PMU took its slot";

#[cfg(test)]
mod tests {
    use epoch::{Engine, Exit};
    use translator::{StretchEnd, Translator};

    use super::*;

    #[test]
    fn only_a_rare_and_far_longer_skid_is_left_out() {
        for (samples, skid) in [
            (vec![60, 0, 200, 64], 200),
            (vec![0, 0, 0, 9], 9),
            (vec![60, 90_000, 300_000, 64], 64),
            (vec![60, 90_000, 70_000, 80_000], 90_000),
            (vec![60, 90_000, 300_000, 80_000], 90_000),
        ] {
            assert_eq!(usual_skid(samples), skid);
        }
    }

    #[test]
    fn a_follower_looks_for_the_event_that_its_leader_chose() {
        let with =
            |code| Findings { event: Event::ConditionalBranches(code), skid: 9, freezes_tsc: true };
        let model = Model::at(CpuLevel::V2);
        let fingerprint = with(0x1c4).fingerprint(model, translator::host_fingerprint(model));
        let leader = Leader { unit: Unit::ConditionalBranches, model, fingerprint };
        assert!(leader.is_like(with(0x1c4)) && !leader.is_like(with(0x11c4)));
    }

    #[test]
    fn the_expected_counts_are_the_translators() {
        // A PMU counts neither the OUT and the CPUID of each round, nor the last HLT.
        let instructions = (EXITS_INSTRUCTIONS + 2) * EXITS_ROUNDS + 1;
        let branches = EXITS_BRANCHES * EXITS_ROUNDS;
        for (unit, count) in
            [(Unit::Instructions, instructions), (Unit::ConditionalBranches, branches)]
        {
            let ram = small_memory().unwrap();
            let state = place_code(&ram, EXITS, EXITS_ROUNDS);
            let mut translator =
                Translator::for_stretches(ram, Model::default(), unit, |_| false).unwrap();
            translator.load(&state).unwrap();
            let stretch = translator.run_stretch(2 * count, &mut TestBus::default()).unwrap();
            assert_eq!((stretch.executed, stretch.end), (count, StretchEnd::Exit(Exit::Halted)));
        }
    }
}
