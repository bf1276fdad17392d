//! Collects delays, in bounded memory.

use std::time::Duration;

use hdrhistogram::Histogram;

use crate::Delays;

const MAX_NANOS: u64 = 3_600_000_000_000;

pub(crate) struct Meter(Histogram<u64>);

impl Default for Meter {
    fn default() -> Self {
        Self(Histogram::new_with_max(MAX_NANOS, 2).expect("the bounds are valid"))
    }
}

impl Meter {
    pub(crate) fn record(&mut self, delay: Duration) {
        self.0.saturating_record(delay.as_nanos() as u64);
    }

    pub(crate) fn summary(&self) -> Delays {
        let micros = |quantile| self.0.value_at_quantile(quantile) as f64 / 1000.0;
        Delays {
            count: self.0.len(),
            median_us: micros(0.5),
            p99_us: micros(0.99),
            max_us: micros(1.0),
        }
    }
}
