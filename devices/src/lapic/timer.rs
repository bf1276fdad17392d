//! The local APIC's timer, kept as the guest time at which it expires.

use std::num::NonZeroU32;

use serde::{Deserialize, Serialize};

const NANOS_PER_SECOND: u128 = 1_000_000_000;
const NANOS_PER_MILLISECOND: u128 = 1_000_000;
pub(super) const DIVIDE_WRITABLE: u32 = 0b1011;

/// How fast the timer's two sources tick.
#[derive(Clone, Copy, Debug)]
pub struct Rates {
    pub crystal_hz: NonZeroU32,
    pub tsc_khz: NonZeroU32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Mode {
    OneShot,
    Periodic,
    Deadline,
}

impl Mode {
    pub(super) fn of(lvt_entry: u32) -> Self {
        match lvt_entry >> 17 & 0b11 {
            1 => Self::Periodic,
            2 => Self::Deadline,
            _ => Self::OneShot,
        }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Timer {
    pub(super) divide: u32,
    pub(super) initial_count: u32,
    pub(super) tsc_deadline: u64,
    pub(super) expiry: Option<u64>,
}

impl Timer {
    pub(super) fn start(&mut self, count: u32, rates: Rates, now: u64) {
        self.initial_count = count;
        self.expiry = (count != 0).then(|| now.saturating_add(self.nanos(count, rates)));
    }

    pub(super) fn set_deadline(&mut self, tsc: u64, rates: Rates) {
        // Rounded up, so that the guest never reads an earlier TSC in its handler.
        let nanos = (u128::from(tsc) * NANOS_PER_MILLISECOND).div_ceil(rates.tsc_khz.get().into());
        self.tsc_deadline = tsc;
        self.expiry = u64::try_from(nanos).ok().filter(|_| tsc != 0);
    }

    /// A count in progress goes on at the new rate.
    pub(super) fn set_divide(&mut self, value: u32, rates: Rates, now: u64) {
        let left = self.count(rates, now);
        self.divide = value & DIVIDE_WRITABLE;
        if left != 0 {
            self.expiry = Some(now.saturating_add(self.nanos(left, rates)));
        }
    }

    pub(super) fn count(&self, rates: Rates, now: u64) -> u32 {
        let nanos = self.expiry.map_or(0, |expiry| expiry.saturating_sub(now));
        let ticks = (u128::from(nanos) * u128::from(rates.crystal_hz.get()))
            .div_ceil(NANOS_PER_SECOND * self.divisor());
        ticks.min(self.initial_count.into()) as u32
    }

    /// Periods that were missed merge into one interrupt, and the next keeps the old phase.
    pub(super) fn expire(&mut self, mode: Mode, rates: Rates, now: u64) {
        let period = self.nanos(self.initial_count, rates);
        self.tsc_deadline = 0;
        self.expiry = self
            .expiry
            .filter(|_| mode == Mode::Periodic && period != 0)
            .and_then(|expiry| now.checked_add(period - (now - expiry) % period));
    }

    fn divisor(&self) -> u128 {
        let code = self.divide & 0b11 | self.divide >> 1 & 0b100;
        1 << ((code + 1) % 8)
    }

    fn nanos(&self, count: u32, rates: Rates) -> u64 {
        let nanos = (u128::from(count) * self.divisor() * NANOS_PER_SECOND)
            .div_ceil(rates.crystal_hz.get().into());
        nanos.try_into().unwrap_or(u64::MAX)
    }
}
