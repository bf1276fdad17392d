//! Turns runs into figures: medians, the two ratios, the fitted models and their advice.

use proto::settings::{Mode, Protocol};
use serde::Serialize;

use super::model::{Model, NEGLIGIBLE};
use super::{Runs, Sample, paper};
use crate::program::Kind;
use crate::rig::{Arrangement, Protection};
use crate::settings::{Workload, distinct};
use crate::stats::{Estimate, geometric_mean, maximum, median, spread};

#[derive(Default, Serialize)]
pub struct Findings {
    #[serde(skip)]
    pub rows: Vec<Row>,
    pub baselines: Vec<Baseline>,
    pub over_side_by_side: Vec<Overhead>,
    pub means: Vec<Mean>,
    pub models: Vec<Fit>,
    pub recommendations: Vec<Recommendation>,
}

#[derive(Serialize)]
pub struct Row {
    pub workload: Workload,
    pub protocol: Protocol,
    pub mode: Mode,
    pub epoch: u64,
    /// The time for `rounds` rounds, which is the same number in all rows of a workload.
    pub seconds: f64,
    pub rounds: u64,
    /// Against the same work directly on the host.
    pub np: f64,
    /// Against the same engine unprotected, at its best epoch length.
    pub np_replication: f64,
    pub spread: f64,
    pub np_predicted: Option<f64>,
    pub np_paper: Option<f64>,
    pub log_mbit_per_second: f64,
    pub interrupt_delay_us: Option<f64>,
    pub output_delay_us: Option<f64>,
    pub disk_request_us: Option<f64>,
    pub backup_cpu: f64,
    pub monitor_bytes: u64,
}

/// The geometric means of several Linux programs, in one setting.
#[derive(Serialize)]
pub struct Mean {
    /// `real programs` or `filters`.
    pub of: &'static str,
    pub workloads: Vec<Workload>,
    #[serde(flatten)]
    pub protection: Protection,
    pub epoch: u64,
    pub np: f64,
    pub np_replication: f64,
}

/// A pair's time over that of the two unprotected machines that ran at once in the same repetition.
#[derive(Serialize)]
pub struct Overhead {
    pub workload: Workload,
    #[serde(flatten)]
    pub protection: Protection,
    pub epoch: u64,
    #[serde(flatten)]
    pub ratio: Estimate,
}

/// The two denominators.
#[derive(Serialize)]
pub struct Baseline {
    pub workload: Workload,
    pub rounds: u64,
    pub host_seconds: f64,
    pub host_spread: f64,
    pub unprotected_seconds: f64,
    pub unprotected_spread: f64,
    pub unprotected_epoch: u64,
    /// The slower of two unprotected machines at once, over one alone: the share of
    /// `np_replication` that comes from running both replicas on this host.
    pub side_by_side: Option<f64>,
}

#[derive(Serialize)]
pub struct Fit {
    pub workload: Workload,
    #[serde(flatten)]
    pub protection: Protection,
    #[serde(flatten)]
    pub model: Model,
}

#[derive(Serialize)]
pub struct Recommendation {
    #[serde(flatten)]
    pub protection: Protection,
    pub epoch: u64,
    /// How long such an epoch can keep an interrupt waiting.
    pub epoch_us: Option<f64>,
}

impl Row {
    pub fn protection(&self) -> Protection {
        Protection { protocol: self.protocol, mode: self.mode }
    }
}

impl Findings {
    pub(super) fn new(arrangements: &[Arrangement], all: &[Runs]) -> Self {
        let mut findings = Self::default();
        let series = distinct(arrangements.iter().filter_map(|cell| cell.protection));
        for runs in all {
            let cells = |protection| {
                let cells = arrangements.iter().zip(&runs.machines);
                let cells = cells.filter(move |(cell, _)| cell.protection == protection);
                cells.map(|(cell, samples)| (cell.epoch, samples.as_slice())).collect::<Vec<_>>()
            };
            let baseline = baseline(runs, &cells(None));
            for &protection in &series {
                findings.add_series(
                    &baseline,
                    &runs.side_by_side,
                    protection,
                    &cells(Some(protection)),
                );
            }
            findings.baselines.push(baseline);
        }
        let epochs = arrangements.iter().filter(|cell| cell.protection.is_some());
        let shortest = epochs.map(|cell| cell.epoch).min().unwrap_or_default();
        let advice = series.iter().filter_map(|&one| recommend(&findings.models, one, shortest));
        findings.recommendations = advice.collect();
        findings.add_means("real programs", &[Kind::Application, Kind::Service]);
        findings.add_means("filters", &[Kind::Filter]);
        findings
    }

    /// Each protection and epoch length that has rows.
    pub fn settings(&self) -> Vec<(Protection, u64)> {
        distinct(self.rows.iter().map(|row| (row.protection(), row.epoch)))
    }

    fn add_means(&mut self, of: &'static str, kinds: &[Kind]) {
        for (protection, epoch) in self.settings() {
            let rows = self.rows.iter().filter(|row| {
                matches!(row.workload, Workload::Linux(program) if kinds.contains(&program.kind))
                    && (row.protection(), row.epoch) == (protection, epoch)
            });
            let mean =
                |of: fn(&Row) -> f64| geometric_mean(&rows.clone().map(of).collect::<Vec<_>>());
            let workloads: Vec<_> = rows.clone().map(|row| row.workload).collect();
            if workloads.len() > 1 {
                let (np, np_replication) = (mean(|row| row.np), mean(|row| row.np_replication));
                self.means.push(Mean { of, workloads, protection, epoch, np, np_replication });
            }
        }
    }

    /// For a workload that no model describes: the shortest epoch that is as fast as the best,
    /// give or take the best's own spread. A longer one only delays interrupts.
    pub(super) fn recommend_by_measurement(&mut self) {
        let advise = |protection| {
            let rows = || self.rows.iter().filter(|row| row.protection() == protection);
            let best = rows().min_by(|a, b| a.seconds.total_cmp(&b.seconds))?;
            let good = best.seconds * (1.0 + best.spread.max(NEGLIGIBLE));
            let epoch = rows().filter(|row| row.seconds <= good).map(|row| row.epoch).min()?;
            Some(Recommendation { protection, epoch, epoch_us: None })
        };
        let series = distinct(self.rows.iter().map(Row::protection));
        self.recommendations = series.into_iter().filter_map(advise).collect();
    }

    fn add_series(
        &mut self,
        base: &Baseline,
        side_by_side: &[f64],
        protection: Protection,
        cells: &[(u64, &[Sample])],
    ) {
        let Baseline { workload, rounds, host_seconds, unprotected_seconds, .. } = *base;
        let medians: Vec<_> = cells.iter().map(|(epoch, runs)| (*epoch, medians(runs))).collect();
        let size = rounds as f64;
        let model = Model::fit(&medians, host_seconds / size, unprotected_seconds / size);
        let published = paper::points(workload, protection);
        for ((epoch, sample), (_, samples)) in medians.into_iter().zip(cells) {
            let seconds = sample.seconds * size;
            if let Some(ratio) = Estimate::of_ratios(times(samples), side_by_side.to_vec()) {
                self.over_side_by_side.push(Overhead { workload, protection, epoch, ratio });
            }
            self.rows.push(Row {
                workload,
                protocol: protection.protocol,
                mode: protection.mode,
                epoch,
                seconds,
                rounds,
                np: seconds / host_seconds,
                np_replication: seconds / unprotected_seconds,
                spread: spread(times(samples)),
                np_predicted: model.map(|model| model.np(epoch as f64)),
                np_paper: published.iter().find(|point| point.0 == epoch).map(|point| point.1),
                log_mbit_per_second: sample.log_bytes_per_second * 8e-6,
                interrupt_delay_us: sample.interrupt_delay_us,
                output_delay_us: sample.output_delay_us,
                disk_request_us: sample.disk_request_us,
                backup_cpu: sample.backup_cpu,
                monitor_bytes: sample.monitor_bytes as u64,
            });
        }
        self.models.extend(model.map(|model| Fit { workload, protection, model }));
    }
}

fn times(samples: &[Sample]) -> impl Iterator<Item = f64> {
    samples.iter().map(|sample| sample.seconds)
}

fn baseline(runs: &Runs, unprotected: &[(u64, &[Sample])]) -> Baseline {
    let timed =
        unprotected.iter().map(|&(epoch, samples)| (median(times(samples)), epoch, samples));
    let best = timed.min_by(|a, b| a.0.total_cmp(&b.0));
    let (seconds, unprotected_epoch, samples) = best.expect("a plan has unprotected machines");
    let host = if runs.host.is_empty() { times(samples).collect() } else { runs.host.clone() };
    Baseline {
        workload: runs.workload,
        rounds: runs.rounds,
        host_seconds: median(host.clone()) * runs.rounds as f64,
        host_spread: spread(host),
        unprotected_seconds: seconds * runs.rounds as f64,
        unprotected_spread: spread(times(samples)),
        unprotected_epoch,
        side_by_side: (!runs.side_by_side.is_empty())
            .then(|| median(runs.side_by_side.clone()) / seconds),
    }
}

fn medians(samples: &[Sample]) -> Sample {
    let of = |field: fn(&Sample) -> f64| median(samples.iter().map(field));
    let of_some = |field: fn(&Sample) -> Option<f64>| {
        samples.iter().find_map(field).map(|_| median(samples.iter().filter_map(field)))
    };
    Sample {
        seconds: of(|sample| sample.seconds),
        instructions: of(|sample| sample.instructions),
        disk_requests: of(|sample| sample.disk_requests),
        log_bytes_per_second: of(|sample| sample.log_bytes_per_second),
        backup_cpu: of(|sample| sample.backup_cpu),
        disk_request_us: of_some(|sample| sample.disk_request_us),
        interrupt_delay_us: of_some(|sample| sample.interrupt_delay_us),
        output_delay_us: of_some(|sample| sample.output_delay_us),
        monitor_bytes: of(|sample| sample.monitor_bytes),
    }
}

/// The shortest power of two that suffices for every workload. The models say nothing of epochs
/// below the `shortest` that was measured.
fn recommend(fits: &[Fit], protection: Protection, shortest: u64) -> Option<Recommendation> {
    let models = || fits.iter().filter(|fit| fit.protection == protection).map(|fit| fit.model);
    models().next()?;
    let sufficient = maximum(models().map(|model| model.sufficient_epoch())).ceil() as u64;
    let epoch = sufficient.min(proto::spec::MAX_EPOCH_LENGTH).next_power_of_two().max(shortest);
    let epoch_us = models().filter_map(|model| model.epoch_us(epoch as f64)).reduce(f64::max);
    Some(Recommendation { protection, epoch, epoch_us })
}

#[cfg(test)]
impl Findings {
    /// A round takes 1 µs on the host and 2 µs unprotected, and each boundary adds 4 µs.
    pub fn example() -> Self {
        let alone = |epoch| Arrangement { epoch, protection: None };
        let pair = |epoch| Arrangement::pair(epoch, Mode::Lockstep);
        let runs = |micros: [f64; 3]| {
            let sample =
                |us| Sample { seconds: us / 1e6, instructions: 1024.0, ..Sample::default() };
            micros.map(sample).to_vec()
        };
        let runs = Runs {
            workload: Workload::BUILT_IN[0],
            rounds: 1_000_000,
            host: vec![1e-6, 9e-6, 1e-6],
            machines: [[6.0, 5.4, 6.6], [3.0; 3], [2.5; 3], [2.0; 3]].map(runs).to_vec(),
            side_by_side: vec![2.2e-6],
        };
        Self::new(&[pair(1024), pair(4096), alone(4096), alone(1 << 20)], &[runs])
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn near(actual: f64, expected: f64) -> bool {
        (actual - expected).abs() < 1e-9
    }

    #[test]
    fn the_two_ratios_have_different_denominators() {
        let findings = Findings::example();
        let row = &findings.rows[0];
        assert!(near(row.seconds, 6.0) && near(row.spread, 0.1));
        assert!(near(row.np, 6.0) && near(row.np_replication, 3.0));
        assert!(near(row.np_predicted.unwrap(), 6.0));
        assert_eq!(row.np_paper, Some(11.67));
        assert_eq!(findings.baselines[0].unprotected_epoch, 1 << 20);
        assert!(near(findings.baselines[0].side_by_side.unwrap(), 1.1));
    }

    #[test]
    fn a_measured_recommendation_is_the_shortest_epoch_that_is_as_good_as_the_best() {
        let runs = |seconds| vec![Sample { seconds, ..Sample::default() }];
        let machines = [9.0, 4.05, 4.0, 5.0, 2.0].map(runs).to_vec();
        let (host, side_by_side) = Default::default();
        let runs = Runs { workload: Workload::Own, rounds: 1, host, machines, side_by_side };
        let mut cells = [1, 2, 3, 4, 5].map(|epoch| Arrangement::pair(epoch, Mode::Lockstep));
        cells[4].protection = None;
        let mut findings = Findings::new(&cells, &[runs]);
        findings.recommend_by_measurement();
        assert_eq!((findings.recommendations[0].epoch, findings.rows[2].np), (2, 2.0));
    }

    #[test]
    fn the_recommended_epoch_is_the_first_whose_boundaries_are_negligible() {
        let findings = Findings::example();
        assert!(near(findings.models[0].model.boundary_us, 4.0));
        assert_eq!(findings.recommendations[0].epoch, 128 << 10);
        assert!(near(findings.recommendations[0].epoch_us.unwrap(), 128.0 * 2.0 + 4.0));
    }
}
