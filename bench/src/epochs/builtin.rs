//! Times the built-in guest's workloads, on machines and directly on the host, and checks them.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use guests::{Job, Report};
use proto::settings::Mode;
use vmm::EventKind;

use super::{LONG_EPOCH, Plan, Runs, Sample};
use crate::cores::CoreSwap;
use crate::process::Process;
use crate::rig::{Arrangement, CALM_TIMEOUT, Rig, disk_flag, duration_flag, flag};
use crate::settings::Workload;

const SEED: u64 = 1;
/// Few enough for a guest that runs by single steps.
const FIRST_ROUNDS: u64 = 4;
/// A very short run is mostly start-up, and says little about a long one.
const MAX_GROWTH: f64 = 200.0;
/// A run counts if the workload itself filled this much of the time that was asked for.
const ENOUGH: f64 = 0.4;

/// A run, with its length as a whole and without start-up and catching up.
struct Run {
    sample: Sample,
    seconds: f64,
    working_seconds: f64,
}

pub(super) fn measure(rig: &Rig, plan: &Plan, workloads: &[guests::Workload]) -> Result<Vec<Runs>> {
    let repetitions = rig.conditions.repetitions as usize;
    let computing = workloads.iter().filter(|workload| !workload.uses_disk()).count();
    rig.expect_steps(repetitions * (workloads.len() * (plan.arrangements.len() + 1) + computing));
    workloads.iter().map(|&workload| measure_one(rig, plan, workload)).collect()
}

fn measure_one(rig: &Rig, plan: &Plan, workload: guests::Workload) -> Result<Runs> {
    let (cells, target) = (&plan.arrangements, plan.run_time.as_secs_f64());
    let job = |rounds| Job { workload, rounds, seed: SEED };
    let (mut host, mut machines) = (Vec::new(), vec![Vec::new(); cells.len()]);
    let (mut host_rounds, mut sizes) = (FIRST_ROUNDS, Vec::new());
    let (mut side_by_side, mut rounds_of_two) = (Vec::new(), FIRST_ROUNDS);
    let last_pair = cells.iter().rposition(|cell| cell.protection.is_some());
    for _ in 0..rig.conditions.repetitions {
        let run = || sized(&mut host_rounds, target, |rounds| on_host(rig, job(rounds)));
        host.push(rig.step(format!("{workload}, on the host"), run)?.seconds);
        for (index, &cell) in cells.iter().enumerate() {
            if index == sizes.len() {
                let slower = cells[..index].iter().rposition(|other| other.epoch <= cell.epoch);
                sizes.push(slower.map_or(FIRST_ROUNDS, |other| sizes[other]));
            }
            // A lone machine would only lose time, in waking an idle core at each turn.
            let swap = || cell.protection.map_or(Ok(None), |_| core_swap(rig));
            let once = |rounds| on_machine(rig, cell, job(rounds), swap()?.as_ref());
            let run = || sized(&mut sizes[index], target, once);
            machines[index].push(rig.step(format!("{workload}, {cell}"), run)?);
            // Straight after the pairs that it is compared with, since the host's speed drifts.
            if Some(index) == last_pair && !workload.uses_disk() {
                let run = || sized(&mut rounds_of_two, target, |n| two_at_once(rig, job(n)));
                side_by_side.push(rig.step(format!("{workload}, two at once"), run)?.seconds);
            }
        }
    }
    let rounds = sizes.into_iter().fold(host_rounds, u64::min);
    Ok(Runs { workload: Workload::BuiltIn(workload), rounds, host, machines, side_by_side })
}

/// Repeats a run with more rounds until it is long enough to count. It leaves in `rounds` the
/// number that should last `target` seconds.
fn sized(rounds: &mut u64, target: f64, mut run: impl FnMut(u64) -> Result<Run>) -> Result<Sample> {
    loop {
        let Run { sample, seconds, working_seconds } = run(*rounds)?;
        let enough = working_seconds >= target * ENOUGH;
        let growth = (target / seconds).clamp(if enough { 0.0 } else { 2.0 }, MAX_GROWTH);
        *rounds = (*rounds as f64 * growth).ceil() as u64;
        if enough {
            return Ok(sample);
        }
    }
}

fn on_host(rig: &Rig, job: Job) -> Result<Run> {
    let folder = rig.folder()?;
    let disk = folder.path().join("disk");
    prepare(job, &disk)?;
    let report = job.run_on_host(Some(&disk), rig.settings.disk_delay)?;
    check(job, report, &disk)?;
    let seconds = report.nanos as f64 / 1e9;
    let sample = Sample { seconds: seconds / job.rounds as f64, ..Sample::default() };
    Ok(Run { sample, seconds, working_seconds: seconds })
}

fn core_swap(rig: &Rig) -> Result<Option<CoreSwap>> {
    rig.settings.swap_cores.then(CoreSwap::start).transpose()
}

fn replica_pids(process: &mut Process, arrangement: Arrangement) -> Result<Vec<u32>> {
    let own = process.pid();
    process.next_event(|event| match event {
        EventKind::Protected { primary_pid, backup_pid, .. } => Some(vec![primary_pid, backup_pid]),
        EventKind::Started { .. } if arrangement.protection.is_none() => Some(vec![own]),
        _ => None,
    })
}

fn on_machine(
    rig: &Rig,
    arrangement: Arrangement,
    job: Job,
    swap: Option<&CoreSwap>,
) -> Result<Run> {
    let folder = rig.folder()?;
    let disk = folder.path().join("disk");
    prepare(job, &disk)?;
    let mut command = rig.machine(arrangement, folder.path());
    command.args([flag("cmdline", job.cmdline()), duration_flag("timeout", CALM_TIMEOUT)]);
    command.args(job.workload.uses_disk().then(|| disk_flag(&disk)));
    let mut process = Process::spawn(command)?;
    if let Some(swap) = swap {
        replica_pids(&mut process, arrangement)?.into_iter().for_each(|pid| swap.add(pid));
    }
    let ending = process.finish()?;
    if let Some(protection) = arrangement.protection {
        process.check_unbroken()?;
        if protection.mode == Mode::Lockstep {
            ending.check_replicas_agree()?;
        }
    }
    let report = Report::parse(&(ending.console.join("\n") + "\n"));
    let report = report.context("the guest printed no report")?;
    check(job, report, &disk)?;

    let (primary, rounds) = (&ending.primary, job.rounds as f64);
    let backup_seconds = ending.backups.first().map_or(0.0, |backup| backup.cpu_seconds);
    let sample = Sample {
        seconds: primary.run_seconds / rounds,
        instructions: primary.instructions as f64 / rounds,
        disk_requests: primary.disk_requests as f64 / rounds,
        log_bytes_per_second: primary.log_bytes as f64 / primary.run_seconds,
        backup_cpu: backup_seconds / primary.run_seconds,
        ..Sample::of_life(&ending)
    };
    Ok(Run { sample, seconds: primary.run_seconds, working_seconds: report.nanos as f64 / 1e9 })
}

/// The slower of two machines: what a pair loses to sharing one host, with no replication at all.
fn two_at_once(rig: &Rig, job: Job) -> Result<Run> {
    let arrangement = Arrangement { epoch: LONG_EPOCH, protection: None };
    let swap = core_swap(rig)?;
    let run = || on_machine(rig, arrangement, job, swap.as_ref());
    let (one, other) = std::thread::scope(|scope| {
        let other = scope.spawn(run);
        (run(), other.join().expect("a panic ends the process"))
    });
    Ok(std::cmp::max_by(one?, other?, |one, other| one.seconds.total_cmp(&other.seconds)))
}

fn prepare(job: Job, disk: &Path) -> Result<()> {
    let prepared = if job.workload.uses_disk() { job.prepare_disk(disk) } else { Ok(()) };
    prepared.with_context(|| format!("cannot write {}; set TMPDIR", disk.display()))
}

fn check(job: Job, report: Report, disk: &Path) -> Result<()> {
    let (actual, expected) = (report.checksum, job.expected().checksum);
    ensure!(report.ok, "the workload failed its own checks");
    ensure!(actual == expected, "the checksum is {actual:016x}, not {expected:016x}");
    let intact = !job.workload.uses_disk() || job.check_disk(disk)?;
    ensure!(intact, "the disk does not hold what the workload wrote");
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The sizes that are tried for a target of one second, and the one that is left.
    fn sizes(start_up: f64, round: f64) -> (Vec<u64>, u64) {
        let (mut tried, mut rounds) = (Vec::new(), FIRST_ROUNDS);
        let run = |rounds| {
            tried.push(rounds);
            let working_seconds = rounds as f64 * round;
            Ok(Run {
                sample: Sample::default(),
                seconds: start_up + working_seconds,
                working_seconds,
            })
        };
        sized(&mut rounds, 1.0, run).unwrap();
        (tried, rounds)
    }

    #[test]
    fn a_job_grows_until_it_fills_its_time_and_a_slow_one_shrinks() {
        assert_eq!(sizes(0.0, 1.0 / 4096.0), (vec![4, 800, 4096], 4096));
        assert_eq!(sizes(0.0, 2.0), (vec![4], 1));
    }

    #[test]
    fn a_slow_start_does_not_pass_for_work() {
        assert_eq!(sizes(5.0, 0.02).0, [4, 8, 16, 32]);
    }

    #[test]
    fn a_wrong_result_is_refused() {
        let folder = tempfile::tempdir().unwrap();
        let disk = folder.path().join("disk");
        let job = Job { workload: guests::Workload::Write, rounds: 3, seed: SEED };
        prepare(job, &disk).unwrap();
        let good = job.run_on_host(Some(&disk), Default::default()).unwrap();
        assert!(check(job, good, &disk).is_ok());
        assert!(check(job, Report { ok: false, ..good }, &disk).is_err());
        assert!(check(job, Report { checksum: !good.checksum, ..good }, &disk).is_err());
        prepare(job, &disk).unwrap();
        assert!(check(job, good, &disk).is_err());
    }
}
