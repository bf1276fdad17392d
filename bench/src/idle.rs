//! What an idle pair costs, and whether a guest's sleep lasts as long as it should.

use std::time::Duration;

use anyhow::Result;
use proto::settings::Mode;
use rustix::process::Signal;
use serde::Serialize;
use vmm::EventKind;

use crate::linux::{self, Guest};
use crate::rig::{Arrangement, Rig};
use crate::settings::Settings;
use crate::stats::median;
use crate::table::{Table, number, percent};
use crate::{Report, host};

const REPETITIONS: u32 = 1;
const SLEEP: Duration = Duration::from_secs(5);

#[derive(Serialize)]
struct Row {
    mode: Mode,
    /// Shares of a core.
    primary_cpu: f64,
    backup_cpu: f64,
    supervisor_cpu: f64,
    log_kbit_per_second: f64,
    /// By the host's clock.
    sleep_seconds: f64,
    sleep_across_takeover_seconds: f64,
}

struct Rest {
    seconds: f64,
    /// Of the primary, the backup and `pair` itself.
    cpu: [f64; 3],
    log_bytes: f64,
}

pub fn run(mode: Mode, settings: &Settings) -> Result<Report> {
    let rig = Rig::new(settings, &linux::boot_flags(settings)?, &[mode], REPETITIONS)?;
    rig.expect_steps(1 + 2 * rig.conditions.repetitions as usize);
    let arrangement = Arrangement::pair(rig.conditions.default_epoch, mode);
    let mut guest = rig.step("booting", || Guest::boot(&rig, arrangement, &[]))?;
    // The first use of a program reads it from the disk, which is no part of a sleep.
    guest.run("sleep 1")?;
    let repeat = || 0..rig.conditions.repetitions;
    let rests = repeat().map(|_| rig.step("sleeping", || rest(&mut guest)));
    let rests = rests.collect::<Result<Vec<_>>>()?;
    let broken = repeat().map(|_| rig.step("sleeping through a takeover", || fail(&mut guest)));
    let broken = broken.collect::<Result<Vec<_>>>()?;
    guest.finish()?;

    let rate = |of: fn(&Rest) -> f64| median(rests.iter().map(|rest| of(rest) / rest.seconds));
    let row = Row {
        mode,
        primary_cpu: rate(|rest| rest.cpu[0]),
        backup_cpu: rate(|rest| rest.cpu[1]),
        supervisor_cpu: rate(|rest| rest.cpu[2]),
        log_kbit_per_second: rate(|rest| rest.log_bytes * 8e-3),
        sleep_seconds: median(rests.iter().map(|rest| rest.seconds)),
        sleep_across_takeover_seconds: median(broken),
    };
    Report::new(&rig.conditions, &[describe(&row)], &[row], ())
}

/// Times a sleep in the guest. `meanwhile` runs once it has begun.
fn sleep<T>(guest: &mut Guest, meanwhile: impl FnOnce() -> Result<T>) -> Result<(f64, T)> {
    guest.start(&format!("echo asleep; sleep {}; echo awake", SLEEP.as_secs()))?;
    let began = guest.marker(|text| (text == "asleep").then_some(()))?.0;
    let result = meanwhile()?;
    let ended = guest.marker(|text| (text == "awake").then_some(()))?.0;
    guest.output()?;
    Ok(((ended - began).as_secs_f64(), result))
}

fn rest(guest: &mut Guest) -> Result<Rest> {
    let replicas = guest.replicas.expect("it is a pair");
    let pids = [replicas.primary, replicas.backup, guest.process.pid()];
    let cpu = || pids.iter().map(|&pid| host::cpu_seconds(pid)).collect::<Result<Vec<_>>>();
    let logged = guest.status()?.statistics.log_bytes;
    let (seconds, before) = sleep(guest, cpu)?;
    let after = cpu()?;
    let log_bytes = guest.status()?.statistics.log_bytes.saturating_sub(logged) as f64;
    guest.process.check_unbroken()?;
    Ok(Rest { seconds, cpu: std::array::from_fn(|index| after[index] - before[index]), log_bytes })
}

fn fail(guest: &mut Guest) -> Result<f64> {
    let primary = guest.replicas.expect("it is a pair").primary;
    let (seconds, ()) = sleep(guest, || {
        std::thread::sleep(SLEEP / 2);
        host::signal(primary, Signal::KILL)
    })?;
    guest.process.next_event(|event| matches!(event, EventKind::Takeover { .. }).then_some(()))?;
    guest.await_protection()?;
    Ok(seconds)
}

fn describe(row: &Row) -> String {
    let sleep = format!("`sleep {}`", SLEEP.as_secs());
    let mut table = Table::new(1, ["An idle pair", ""]);
    table.row(["Primary's share of a core".into(), percent(row.primary_cpu)]);
    table.row(["Backup's share of a core".into(), percent(row.backup_cpu)]);
    table.row(["Supervisor's share of a core".into(), percent(row.supervisor_cpu)]);
    table.row(["Link, kbit/s".into(), number(row.log_kbit_per_second)]);
    table.row([format!("{sleep}, s"), format!("{:.3}", row.sleep_seconds)]);
    let across = format!("{:.3}", row.sleep_across_takeover_seconds);
    table.row([format!("{sleep} across kill -9, s"), across]);
    table.to_string()
}
