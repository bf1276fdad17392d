//! Bulk TCP, bulk disk I/O and Redis on a pair, for this program and for another build beside it.

mod disk;
mod tcp;

use std::ffi::OsString;
use std::net::{Ipv4Addr, TcpListener};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::Result;
use proto::settings::Mode;
use serde::Serialize;
use serde_json::json;

use crate::linux::{self, Guest};
use crate::network::START_REDIS;
use crate::redis::{self, Counter};
use crate::rig::{Arrangement, CALM_TIMEOUT, Rig, duration_flag, flag};
use crate::settings::Settings;
use crate::stats::{Estimate, median, spread};
use crate::table::{Table, number, optional, percent};
use crate::{Report, host};

const REPETITIONS: u32 = 3;
const REDIS_CLIENTS: u32 = 50;
const REDIS_RUN_TIME: Duration = Duration::from_millis(500);

pub struct Io {
    pub parts: Vec<IoPart>,
    /// What each transfer moves.
    pub mebibytes: u64,
    /// A tap on which this host is 10.0.2.2/24.
    pub tap: Option<String>,
    /// Another build of the program.
    pub against: Option<PathBuf>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum IoPart {
    Tcp,
    Disk,
    Redis,
}

/// One run of one figure.
struct Sample {
    name: String,
    per_second: f64,
    /// Of all the pair's processes, for each unit moved.
    cpu_seconds: Option<f64>,
}

#[derive(Serialize)]
struct Row {
    figure: String,
    per_second: f64,
    spread: f64,
    cpu_us_per_unit: Option<f64>,
    other_per_second: Option<f64>,
    other_cpu_us_per_unit: Option<f64>,
    /// The median over the repetitions, and its 95% range.
    ratio: Option<f64>,
    ratio_low: Option<f64>,
    ratio_high: Option<f64>,
}

/// A pair, and what has been measured on it.
struct Subject {
    guest: Guest,
    samples: Vec<Sample>,
}

impl Subject {
    fn boot(rig: &Rig, program: Option<&Path>, mut flags: Vec<OsString>) -> Result<Self> {
        flags.push(duration_flag("timeout", CALM_TIMEOUT));
        let pair = Arrangement::pair(rig.conditions.default_epoch, Mode::Lockstep);
        Ok(Self {
            guest: Guest::boot(&rig.with_program(program), pair, &flags)?,
            samples: Vec::new(),
        })
    }

    /// `work` returns how many units it moved.
    fn measure(
        &mut self,
        name: String,
        work: impl FnOnce(&mut Guest) -> Result<f64>,
    ) -> Result<()> {
        let replicas = self.guest.replicas.expect("it is a pair");
        let processes = [self.guest.process.pid(), replicas.primary, replicas.backup];
        let cpu_seconds = || processes.into_iter().map(host::cpu_seconds).sum::<Result<f64>>();
        let (cpu_before, began) = (cpu_seconds()?, Instant::now());
        let units = work(&mut self.guest)?;
        let per_second = units / began.elapsed().as_secs_f64();
        let cpu_seconds = Some((cpu_seconds()? - cpu_before) / units);
        self.samples.push(Sample { name, per_second, cpu_seconds });
        self.guest.process.check_unbroken()
    }

    fn finish(self) -> Result<Vec<Sample>> {
        self.guest.finish().map(|_| self.samples)
    }
}

pub fn run(io: &Io, settings: &Settings) -> Result<Report> {
    let rig = Rig::new(settings, &linux::boot_flags(settings)?, &[Mode::Lockstep], REPETITIONS)?;
    // The builds take turns, so that a host whose speed drifts moves both alike.
    let repetitions = rig.conditions.repetitions as usize;
    let parts: Vec<_> = io.parts.iter().flat_map(|&part| vec![part; repetitions]).collect();
    rig.expect_steps(parts.len() * (1 + usize::from(io.against.is_some())));
    let (mut ours, mut theirs) = (Vec::new(), Vec::new());
    for part in parts {
        ours.extend(rig.step(format!("{part:?}"), || measure(&rig, io, part, None))?);
        if let Some(other) = &io.against {
            let name = format!("{part:?}, with {}", other.display());
            theirs.extend(rig.step(name, || measure(&rig, io, part, Some(other)))?);
        }
    }
    let rows = rows(&ours, &theirs);
    let more = json!({ "mebibytes": io.mebibytes, "against": io.against });
    Report::new(&rig.conditions, &[describe(&rows)], &rows, more)
}

fn measure(rig: &Rig, io: &Io, part: IoPart, program: Option<&Path>) -> Result<Vec<Sample>> {
    match part {
        IoPart::Tcp => {
            let mut samples = tcp::measure(rig, io, program, None)?;
            if let Some(tap) = &io.tap {
                backends::net::turn_offloads_off(tap)?;
                samples.extend(tcp::measure(rig, io, program, Some(tap))?);
            }
            Ok(samples)
        }
        IoPart::Disk => disk::measure(rig, io, program),
        IoPart::Redis => measure_redis(rig, program),
    }
}

fn measure_redis(rig: &Rig, program: Option<&Path>) -> Result<Vec<Sample>> {
    // If another process takes the port first, the machine fails to start.
    let port = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?.local_addr()?.port();
    let mut subject =
        Subject::boot(rig, program, vec![flag("net", format!("user,forward={port}:6379"))])?;
    subject.guest.run(START_REDIS)?;
    let connect = |number| Counter::connect(port, number, CALM_TIMEOUT);
    let mut counters = (0..REDIS_CLIENTS).map(connect).collect::<Result<Vec<_>>>()?;
    redis::throughput(&mut counters, REDIS_RUN_TIME)?;
    for clients in [counters.len(), 1] {
        subject.measure(format!("Redis requests, {clients} at once"), |_| {
            let began = Instant::now();
            let rate = redis::throughput(&mut counters[..clients], REDIS_RUN_TIME)?;
            Ok(rate * began.elapsed().as_secs_f64())
        })?;
    }
    subject.finish()
}

fn rows(ours: &[Sample], theirs: &[Sample]) -> Vec<Row> {
    let row = |figure: String| {
        let values = |samples: &[Sample], of: fn(&Sample) -> Option<f64>| -> Vec<f64> {
            samples.iter().filter(|sample| sample.name == figure).filter_map(of).collect()
        };
        let middle =
            |samples, of| Some(values(samples, of)).filter(|all| !all.is_empty()).map(median);
        let rate = |it: &Sample| Some(it.per_second);
        let cpu = |it: &Sample| Some(it.cpu_seconds? * 1e6);
        let ratio = Estimate::of_ratios(values(ours, rate), values(theirs, rate));
        Row {
            per_second: median(values(ours, rate)),
            spread: spread(values(ours, rate)),
            cpu_us_per_unit: middle(ours, cpu),
            other_per_second: middle(theirs, rate),
            other_cpu_us_per_unit: middle(theirs, cpu),
            ratio: ratio.map(|ratio| ratio.median),
            ratio_low: ratio.and_then(|ratio| ratio.low),
            ratio_high: ratio.and_then(|ratio| ratio.high),
            figure,
        }
    };
    let names = crate::settings::distinct(ours.iter().map(|sample| sample.name.clone()));
    names.into_iter().map(row).collect()
}

fn describe(rows: &[Row]) -> String {
    let heads = [
        "",
        "a second",
        "spread",
        "CPU µs each",
        "other: a second",
        "CPU µs each",
        "ratio",
        "from",
        "to",
    ];
    let columns = if rows.iter().any(|row| row.ratio.is_some()) { heads.len() } else { 4 };
    let mut table = Table::new(1, heads.into_iter().take(columns));
    for row in rows {
        let ours = [
            row.figure.clone(),
            number(row.per_second),
            percent(row.spread),
            optional(row.cpu_us_per_unit, number),
        ];
        let theirs = [
            row.other_per_second,
            row.other_cpu_us_per_unit,
            row.ratio,
            row.ratio_low,
            row.ratio_high,
        ];
        table.row(ours.into_iter().chain(theirs.map(|it| optional(it, number))).take(columns));
    }
    let range = if columns > 4 {
        "\nA ratio is a median, with its 95% range from six repetitions on."
    } else {
        ""
    };
    format!("A pair in lockstep. CPU time is that of all its processes together.{range}\n\n{table}")
}
