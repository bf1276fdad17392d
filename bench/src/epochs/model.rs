//! The paper's two models of normalized performance, fitted to our runs. For one round of work:
//!
//! - CPU: NP = 1 + (n_sim·h_sim + (VI/EL)·h_epoch + C_other) / RT
//! - I/O: NP = n·(cpu(EL) + xfer + delay(EL)) / RT, with cpu(EL) = c + (VI/EL)·h_epoch / n

use serde::Serialize;

use super::Sample;
use crate::stats::{Line, Point, median};

/// An epoch is long enough once boundaries take no more of the time than this.
pub const NEGLIGIBLE: f64 = 0.02;
const MIN_EPOCHS: usize = 2;
const MICROSECONDS: f64 = 1e6;

/// Times are in microseconds.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct Model {
    /// RT: a round on the host.
    pub host_us: f64,
    /// VI: the instructions in a round.
    pub instructions: f64,
    /// h_epoch: the cost of a boundary.
    pub boundary_us: f64,
    #[serde(flatten)]
    pub terms: Terms,
}

#[derive(Clone, Copy, Debug, Serialize)]
#[serde(tag = "model", rename_all = "snake_case")]
pub enum Terms {
    Cpu {
        /// n_sim·h_sim: what the engine adds to a round with no protection.
        engine_us: f64,
        /// C_other.
        other_us: f64,
    },
    /// The times are for one request.
    Io {
        /// n.
        requests: f64,
        /// c.
        cpu_us: f64,
        /// xfer: the disk's own time.
        transfer_us: f64,
        /// delay(EL), at the gate and until a boundary: `delay_us + delay_slope_us·EL`.
        delay_us: f64,
        delay_slope_us: f64,
    },
}

impl Model {
    /// `cells` are epoch lengths with their medians; the other two are seconds a round.
    pub(super) fn fit(cells: &[(u64, Sample)], host: f64, unprotected: f64) -> Option<Self> {
        let typical = |of: fn(&Sample) -> f64| median(cells.iter().map(|(_, sample)| of(sample)));
        let instructions = typical(|sample| sample.instructions);
        // An engine that counts nothing has no epoch length.
        if cells.len() < MIN_EPOCHS || instructions == 0.0 {
            return None;
        }
        let host_us = host * MICROSECONDS;
        // The time that `known` leaves unexplained, against the number of boundaries.
        let fit_rest = |known: &dyn Fn(f64) -> f64| {
            let point = |(epoch, sample): &(u64, Sample)| {
                let (epoch, time) = (*epoch as f64, sample.seconds * MICROSECONDS);
                Point { x: instructions / epoch, y: time - known(epoch), scale: time }
            };
            Line::fit(&cells.iter().map(point).collect::<Vec<_>>())
        };
        let requests = typical(|sample| sample.disk_requests);
        if requests == 0.0 {
            let engine_us = unprotected * MICROSECONDS - host_us;
            let rest = fit_rest(&|_| host_us + engine_us);
            let terms = Terms::Cpu { engine_us, other_us: rest.intercept };
            return Some(Self { host_us, instructions, boundary_us: rest.slope, terms });
        }
        let transfer_us = typical(|sample| sample.disk_request_us.unwrap_or_default());
        let delay = |(epoch, sample): &(u64, Sample)| {
            let y = sample.interrupt_delay_us.into_iter().chain(sample.output_delay_us).sum();
            Point { x: *epoch as f64, y, scale: sample.seconds }
        };
        let delay = Line::fit(&cells.iter().map(delay).collect::<Vec<_>>());
        let rest = fit_rest(&|epoch| requests * (transfer_us + delay.at(epoch)));
        let terms = Terms::Io {
            requests,
            cpu_us: rest.intercept / requests,
            transfer_us,
            delay_us: delay.intercept,
            delay_slope_us: delay.slope,
        };
        Some(Self { host_us, instructions, boundary_us: rest.slope, terms })
    }

    /// A round's time, without its boundaries.
    fn work_us(&self, epoch: f64) -> f64 {
        match self.terms {
            Terms::Cpu { engine_us, other_us } => self.host_us + engine_us + other_us,
            Terms::Io { requests, cpu_us, transfer_us, delay_us, delay_slope_us } => {
                requests * (cpu_us + transfer_us + delay_us + delay_slope_us * epoch)
            }
        }
    }

    pub fn np(&self, epoch: f64) -> f64 {
        (self.work_us(epoch) + self.instructions / epoch * self.boundary_us) / self.host_us
    }

    /// The shortest epoch whose boundaries are negligible. A longer one only delays interrupts.
    pub fn sufficient_epoch(&self) -> f64 {
        self.instructions * self.boundary_us / (NEGLIGIBLE * self.work_us(0.0))
    }

    /// How long an epoch lasts while the guest computes.
    pub fn epoch_us(&self, epoch: f64) -> Option<f64> {
        let computes = matches!(self.terms, Terms::Cpu { .. });
        computes.then(|| self.np(epoch) * self.host_us * epoch / self.instructions)
    }
}

#[cfg(test)]
mod tests {
    use guests::Workload::Cpu;
    use proto::settings::{Mode, Protocol};

    use super::*;
    use crate::epochs::paper;
    use crate::rig::Protection;
    use crate::settings::Workload;

    fn assert_near(actual: f64, expected: f64, tolerance: f64) {
        assert!((actual / expected - 1.0).abs() <= tolerance, "{actual} is not {expected}");
    }

    /// Section 4.1: 4.2e8 instructions took 8.8 s on bare hardware, and simulation added 0.18.
    #[test]
    fn the_papers_own_points_give_its_boundary_cost_and_its_prediction() {
        let protection = Protection { protocol: Protocol::Original, mode: Mode::Lockstep };
        let cell = |(epoch, np): (u64, f64)| {
            (epoch, Sample { seconds: np * 8.8, instructions: 4.2e8, ..Sample::default() })
        };
        let points = paper::points(Workload::BuiltIn(Cpu), protection);
        let model = Model::fit(&points.into_iter().map(cell).collect::<Vec<_>>(), 8.8, 8.8 * 1.18);
        let model = model.unwrap();
        assert_near(model.boundary_us, 443.59, 0.03);
        assert_near(model.np(32.0 * 1024.0), 1.84, 0.03);
        assert_near(model.np(385_000.0), 1.24, 0.03);
        assert_near(model.np(model.sufficient_epoch()), model.np(1e18) * (1.0 + NEGLIGIBLE), 1e-6);
    }

    #[test]
    fn the_terms_of_a_disk_workload_are_recovered() {
        let cell = |epoch: u64| {
            let wait = 5.0 + epoch as f64 * 1e-4;
            let round_us = 2.0 * (30.0 + 1000.0 + 20.0 + wait) + 4000.0 / epoch as f64 * 50.0;
            let sample = Sample {
                seconds: round_us / MICROSECONDS,
                instructions: 4000.0,
                disk_requests: 2.0,
                disk_request_us: Some(1000.0),
                interrupt_delay_us: Some(wait),
                output_delay_us: Some(20.0),
                ..Sample::default()
            };
            (epoch, sample)
        };
        let cells = [1000, 8000, 1_000_000].map(cell);
        let model = Model::fit(&cells, 2e-3, 2.05e-3).unwrap();
        let Terms::Io { cpu_us, delay_us, delay_slope_us, .. } = model.terms else { panic!() };
        assert_near(model.boundary_us, 50.0, 1e-6);
        assert_near(cpu_us, 30.0, 1e-6);
        assert_near(delay_us, 25.0, 1e-6);
        assert_near(delay_slope_us, 1e-4, 1e-6);
        assert_near(model.np(8000.0), cells[1].1.seconds / 2e-3, 1e-6);
    }

    #[test]
    fn one_epoch_length_fits_nothing() {
        let sample = Sample { seconds: 1.0, instructions: 1.0, ..Sample::default() };
        assert!(Model::fit(&[(1024, sample)], 1.0, 1.0).is_none());
    }
}
