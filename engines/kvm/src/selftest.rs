//! Tests a performance counter on small guests before a real one depends on it.

use std::time::Duration;

use epoch::cpu::{RBX, RDI};
use epoch::{Bus, CpuState, Model, Ram};
use proto::spec::Unit;
use vm_memory::{Bytes, GuestAddress};

use crate::kick::{self, Alarm};
use crate::perf::{Event, PerfCounter};
use crate::processor::{self, Processor};
use crate::tsc::{self, Frozen};
use crate::{Counter, Result, failed, host};

const MEMORY_BYTES: u64 = 2 << 20;
const PAGE_TABLES: u64 = 0x1000;
const CODE: u64 = 0x8000;
const DATA: u64 = 0x10000;
const R8: usize = 8;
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
    0xeb, 0x00,                         // jmp +0                   (no conditional branch)
    0x49, 0xff, 0xc8,                   // dec r8
    0x75, 0xe7,                         // jnz again
    0xf4,                               // hlt
];
const EXITS_INSTRUCTIONS: u64 = 8;
const EXITS_BRANCHES: u64 = 2;
const EXITS_ROUNDS: u64 = 64;

/// Straight-line code lets an overflow's interrupt come latest.
const SKID_NOPS: usize = 600;
const SKID_SAMPLES: u64 = 64;
const SKID_PERIOD: u64 = 1009;
/// A counter that runs this far past its overflow is of no use.
pub const MAX_SKID: u64 = 100_000;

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

/// Longer than any of these guests runs.
const PATIENCE: Duration = Duration::from_millis(100);

#[derive(Clone, Copy, Debug)]
pub struct Findings {
    pub event: Event,
    /// The most events that passed between an overflow and its interrupt.
    pub skid: u64,
    pub freezes_tsc: bool,
}

/// Finds the best counter that is exact here.
pub fn run() -> Result<Findings> {
    // A thread of its own, because a counter may pin the one that opens it.
    let thread = std::thread::Builder::new().name("pmu-self-test".into()).spawn(find_counter);
    let outcome = thread.map_err(failed("starting the self-test"))?.join();
    outcome.unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}

fn find_counter() -> Result<Findings> {
    let mut complaints = Vec::new();
    for event in Event::candidates() {
        let counter = PerfCounter::open(event)?;
        if !host::has_nested_paging() {
            let cause = "this KVM does not use the processor's nested paging";
            return Err(host::unavailable(
                cause,
                "load kvm_intel with ept=1 or kvm_amd with npt=1",
            ));
        }
        match Guest::new()?.measure(counter, event.unit())? {
            Ok(skid) => {
                let freezes_tsc = tsc::can_scale() && Guest::new()?.tsc_freezes()?;
                return Ok(Findings { event, skid, freezes_tsc });
            }
            Err(complaint) => complaints.push(format!("{}: {complaint}", event.unit().name())),
        }
    }
    Err(host::unavailable(
        format!("no performance counter is exact on this host ({})", complaints.join("; ")),
        "stop other users of the PMU, on Zen turn SpecLockMap off",
    ))
}

/// A test's result, or what was wrong with the counter.
type Verdict<T> = std::result::Result<T, String>;

struct Guest {
    cpu: Processor,
    alarm: Alarm,
}

impl Guest {
    fn new() -> Result<Self> {
        let ram = Ram::new(MEMORY_BYTES).map_err(failed("mapping the self-test's memory"))?;
        let cpu = Processor::new(ram, Model::default(), Counter::Pmu)?;
        let guest = Self { cpu, alarm: Alarm::new()? };
        // Three levels, ending in one large page.
        for (level, entry) in
            (0..).zip([(PAGE_TABLES + 0x1000) | 3, (PAGE_TABLES + 0x2000) | 3, 0x83])
        {
            guest.write(PAGE_TABLES + level * 0x1000, &u64::to_le_bytes(entry));
        }
        Ok(guest)
    }

    fn write(&self, address: u64, bytes: &[u8]) {
        let written = self.cpu.memory.ram.guest().write_slice(bytes, GuestAddress(address));
        written.expect("the self-test fits in its memory");
    }

    fn start(&mut self, code: &[u8], r8: u64) -> Result<()> {
        self.write(CODE, code);
        let mut state = CpuState::long_mode(CODE, PAGE_TABLES, 0);
        state.gprs[epoch::cpu::RSP] = CODE;
        (state.gprs[RBX], state.gprs[RDI], state.gprs[R8]) = (TSC_VALUE, DATA, r8);
        self.cpu.load(&state)
    }

    fn enter(&mut self) -> Result<processor::Event> {
        self.alarm.keep_set(PATIENCE)?;
        self.cpu.enter(0, &mut NoDevices)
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
        let (mut total, mut worst) = (0, 0);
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
            worst = worst.max((total - start).saturating_sub(SKID_PERIOD));
            if total - start > MAX_SKID {
                return Ok(Err(format!("its interrupt did not come within {MAX_SKID} events")));
            }
        }
        Ok(Ok(worst))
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

struct NoDevices;

impl Bus for NoDevices {
    fn io_read(&mut self, _: u16, _: &mut [u8]) {}
    fn io_write(&mut self, _: u16, _: &[u8]) {}
    fn mmio_read(&mut self, _: u64, _: &mut [u8]) {}
    fn mmio_write(&mut self, _: u64, _: &[u8]) {}
    fn read_msr(&mut self, _: u32) -> Option<u64> {
        None
    }
    fn write_msr(&mut self, _: u32, _: u64) -> bool {
        false
    }
    fn tsc(&self, _: u64) -> u64 {
        0
    }
    fn interrupt_pending(&self) -> bool {
        false
    }
    fn acknowledge_interrupt(&mut self) -> Option<u8> {
        None
    }
    fn stop_requested(&self) -> bool {
        false
    }
}
