//! The guest's time-stamp counter, which KVM lets us scale and offset but not intercept.
//!
//! It is `(host * ratio >> shift) + offset`, as the processor computes it. [`Running`] lets it run
//! at the model's rate. [`Frozen`] slows it to one tick a millisecond and keeps the guest out while
//! it ticks, so that every replica reads the same value throughout an epoch.

use std::time::Duration;

use kvm_bindings::{KVM_VCPU_TSC_CTRL, KVM_VCPU_TSC_OFFSET, KVMIO, kvm_device_attr};
use vmm_sys_util::ioctl::ioctl_with_ref;
use vmm_sys_util::ioctl_iow_nr;

use crate::host::{self, Vendor};
use crate::kick::{self, Alarm};
use crate::vcpu::Vcpu;
use crate::{Result, failed};

ioctl_iow_nr!(KVM_SET_DEVICE_ATTR, KVMIO, 0xe1, kvm_device_attr);

/// Rates that differ by less than one part in this many count as equal.
const RATE_TOLERANCE: u32 = 1000;
/// The slowest rate that KVM takes.
const FROZEN_KHZ: u32 = 1;
/// How long before a tick the guest is called out: at least, and at most.
const LEAST_GUARD: Duration = Duration::from_micros(40);
const MAX_GUARD: Duration = Duration::from_micros(320);
/// What each tick takes off a guard that was widened.
const GUARD_DECAY: Duration = Duration::from_nanos(20);

fn host_tsc() -> u64 {
    // SAFETY: every x86-64 processor has the instruction.
    unsafe { std::arch::x86_64::_rdtsc() }
}

pub fn host_khz(vcpu: &mut Vcpu) -> Result<u32> {
    match vcpu.ioctl().get_tsc_khz() {
        Ok(khz) if khz > 0 => Ok(khz),
        _ => Err(host::unavailable(
            "the host's TSC is unstable",
            "boot with tsc=reliable if it is not",
        )),
    }
}

struct Scale {
    host_khz: u32,
    ratio: u128,
    shift: u32,
    offset: Option<u64>,
}

impl Scale {
    fn new(vcpu: &mut Vcpu, khz: u32) -> Result<Self> {
        let host_khz = host_khz(vcpu)?;
        let shift = match host::vendor() {
            Vendor::Intel => 48,
            Vendor::Amd => 32,
        };
        let mut ratio = 1 << shift;
        if khz.abs_diff(host_khz) > host_khz / RATE_TOLERANCE {
            if !can_scale() || vcpu.ioctl().set_tsc_khz(khz).is_err() {
                let cause = format!("this host cannot scale its {host_khz} kHz TSC to {khz} kHz");
                return Err(host::unavailable(cause, "use hosts with one clock rate"));
            }
            ratio = (u128::from(khz) << shift) / u128::from(host_khz);
        }
        Ok(Self { host_khz, ratio, shift, offset: None })
    }

    fn scaled(&self, host: u64) -> u64 {
        ((u128::from(host) * self.ratio) >> self.shift) as u64
    }

    /// The host's first TSC value that scales to `ticks`.
    fn host_at(&self, ticks: u64) -> u64 {
        (u128::from(ticks) << self.shift).div_ceil(self.ratio) as u64
    }

    fn duration(&self, cycles: u64) -> Duration {
        Duration::from_nanos(cycles.saturating_mul(1_000_000) / u64::from(self.host_khz))
    }

    fn set_offset(&mut self, vcpu: &mut Vcpu, offset: u64) -> Result<()> {
        if self.offset == Some(offset) {
            return Ok(());
        }
        let attribute = kvm_device_attr {
            flags: 0,
            group: KVM_VCPU_TSC_CTRL,
            attr: KVM_VCPU_TSC_OFFSET.into(),
            addr: &raw const offset as u64,
        };
        // SAFETY: KVM reads the attribute and the word that it points to, and both outlive the call.
        if unsafe { ioctl_with_ref(vcpu.ioctl(), KVM_SET_DEVICE_ATTR(), &attribute) } < 0 {
            let error = std::io::Error::last_os_error();
            return Err(failed("KVM_VCPU_TSC_OFFSET, which needs Linux 5.16,")(error));
        }
        self.offset = Some(offset);
        Ok(())
    }
}

pub fn can_scale() -> bool {
    host::open_kvm().is_ok_and(|kvm| kvm.check_extension(kvm_ioctls::Cap::TscControl))
}

/// Runs while the guest does, and catches up with the machine's clock between runs.
pub struct Running {
    scale: Scale,
    /// The guest has seen nothing later.
    floor: u64,
}

impl Running {
    pub fn new(vcpu: &mut Vcpu, khz: u32) -> Result<Self> {
        Ok(Self { scale: Scale::new(vcpu, khz)?, floor: 0 })
    }

    /// Goes on from `value`, or from where it stopped if that is later.
    pub fn start(&mut self, vcpu: &mut Vcpu, value: u64) -> Result<()> {
        let offset = value.max(self.floor).wrapping_sub(self.scale.scaled(host_tsc()));
        self.scale.set_offset(vcpu, offset)
    }

    pub fn now(&self) -> u64 {
        self.scale.scaled(host_tsc()).wrapping_add(self.scale.offset.unwrap_or(0))
    }

    pub fn stop(&mut self) {
        self.floor = self.now();
    }

    /// Lets the next start go back, for a state from another time.
    pub fn forget(&mut self) {
        self.floor = 0;
    }
}

pub struct Frozen {
    scale: Scale,
    guard: Duration,
    /// The scaled counter's present value, for whose end the alarm is set.
    ticks: u64,
    /// The thread's count of context switches when that value began.
    switches: i64,
    alarm: Alarm,
}

impl Frozen {
    pub fn new(vcpu: &mut Vcpu) -> Result<Self> {
        let scale = Scale::new(vcpu, FROZEN_KHZ)?;
        Ok(Self { scale, guard: LEAST_GUARD, ticks: 0, switches: 0, alarm: Alarm::new()? })
    }

    /// Makes the guest read `value` until its next exit, which comes within a millisecond.
    pub fn hold(&mut self, vcpu: &mut Vcpu, value: u64) -> Result<()> {
        loop {
            // In this order, a delay between the two makes the alarm early and not late.
            let (time, now) = (kick::now(), host_tsc());
            let ticks = self.scale.scaled(now);
            let tick = self.scale.host_at(ticks + 1);
            let Some(safe) = self.scale.duration(tick - now).checked_sub(self.guard) else {
                wait_until(tick);
                continue;
            };
            if ticks != self.ticks {
                (self.ticks, self.switches) = (ticks, context_switches());
                self.guard = (self.guard - GUARD_DECAY).max(LEAST_GUARD);
                self.alarm.set_at(time + safe)?;
            } else if self.alarm.is_spent() {
                self.alarm.set_at(time + safe)?;
            }
            return self.scale.set_offset(vcpu, value.wrapping_sub(ticks));
        }
    }

    /// After an exit: whether the guest may have seen a tick. If so, it is called out earlier for
    /// a while. A thread that lost its core is past the tick too, but harmlessly: the alarm's signal
    /// was waiting when it came back, so KVM did not enter the guest again.
    pub fn may_have_ticked(&mut self, left_guest_at: Moment) -> bool {
        let late =
            self.scale.scaled(left_guest_at.0) != self.ticks && context_switches() == self.switches;
        if late {
            self.guard = (self.guard * 2).min(MAX_GUARD);
        }
        late
    }
}

/// A reading of the host's TSC.
#[derive(Clone, Copy)]
pub struct Moment(u64);

impl Moment {
    pub fn now() -> Self {
        Self(host_tsc())
    }
}

/// Spins, since the wait is too short to sleep through.
fn wait_until(tsc: u64) {
    while host_tsc() < tsc {
        // Reading the TSC is slow under an emulator or another hypervisor.
        for turn in 0..64 {
            std::hint::black_box(turn);
        }
    }
}

fn context_switches() -> i64 {
    // SAFETY: all zeros is a valid `rusage`, and the call only fills it.
    let usage = unsafe {
        let mut usage: libc::rusage = std::mem::zeroed();
        libc::getrusage(libc::RUSAGE_THREAD, &mut usage);
        usage
    };
    usage.ru_nvcsw + usage.ru_nivcsw
}
