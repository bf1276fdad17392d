//! Starts the machines of one benchmark, all on the same engine, and shows its progress.

use std::ffi::{OsStr, OsString};
use std::fmt;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use proto::settings::{Mode, Protocol};
use serde::Serialize;
use tempfile::TempDir;
use vmm::EventKind;

use crate::process::Process;
use crate::settings::{Settings, word};
use crate::{host, table};

/// For runs in which nothing is meant to fail: a busy host must not pass for a dead one.
pub const CALM_TIMEOUT: Duration = Duration::from_secs(5);
const BAR: &str = "understudy: [{bar:30}] {pos}/{len} {elapsed} {wide_msg}";

/// What every figure of a report depends on.
#[derive(Clone, Debug, Serialize)]
pub struct Conditions {
    pub processor: String,
    pub cores: usize,
    /// The processor or its KVM is software, so times say nothing about hardware.
    pub emulated: bool,
    pub engine: String,
    /// What an epoch counts.
    pub unit: String,
    pub default_epoch: u64,
    pub repetitions: u32,
    pub link_delay_us: f64,
    pub disk_delay_us: f64,
    pub swap_cores: bool,
}

/// How a machine is run.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Arrangement {
    pub epoch: u64,
    pub protection: Option<Protection>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub struct Protection {
    pub protocol: Protocol,
    pub mode: Mode,
}

pub struct Rig<'a> {
    pub settings: &'a Settings,
    pub conditions: Conditions,
    /// Another build, which runs the machines in place of this one.
    other: Option<&'a Path>,
    bar: ProgressBar,
}

pub fn flag(name: &str, value: impl AsRef<OsStr>) -> OsString {
    let mut flag = OsString::from(format!("--{name}="));
    flag.push(value);
    flag
}

pub fn duration_flag(name: &str, span: Duration) -> OsString {
    flag(name, format!("{}ns", span.as_nanos()))
}

/// `--disk`, which would take a single comma for the end of the name.
pub fn disk_flag(path: &Path) -> OsString {
    flag("disk", format!("path={}", path.display().to_string().replace(',', ",,")))
}

fn program(other: Option<&Path>, settings: &Settings) -> Command {
    other.map_or_else(settings.program, |path| {
        let mut command = Command::new(path);
        // Like this build's machines, it must not get the terminal's signals.
        command.process_group(0);
        command
    })
}

impl<'a> Rig<'a> {
    /// Starts the guest that `guest` describes once, to learn which engine runs it in all `modes`.
    pub fn new(
        settings: &'a Settings,
        guest: &[OsString],
        modes: &[Mode],
        default_repetitions: u32,
    ) -> Result<Self> {
        Self::of_program(None, settings, guest, modes, default_repetitions)
    }

    /// The same for the build at `other`, if that is given.
    pub fn of_program(
        other: Option<&'a Path>,
        settings: &'a Settings,
        guest: &[OsString],
        modes: &[Mode],
        default_repetitions: u32,
    ) -> Result<Self> {
        let by_demands = [Mode::Hybrid, Mode::Lockstep, Mode::Checkpoint];
        let mode = by_demands.into_iter().find(|mode| modes.contains(mode)).unwrap_or_default();
        let mut command = program(other, settings);
        command.arg("run").args(guest).arg(flag("mode", word(mode)));
        command.args([flag("engine", settings.engine), flag("counter", settings.counter)]);
        let (engine, default_epoch, unit) = Process::spawn(command)?.next_event(|e| match e {
            EventKind::Started { engine, epoch_length, unit } => Some((engine, epoch_length, unit)),
            _ => None,
        })?;
        let conditions = Conditions {
            processor: host::processor(),
            cores: std::thread::available_parallelism().map_or(1, usize::from),
            emulated: host::is_emulated() || engine.starts_with("kvm") && !kvm::is_hardware(),
            engine,
            unit,
            default_epoch,
            repetitions: settings.repetitions.unwrap_or(default_repetitions),
            link_delay_us: settings.link_delay.as_secs_f64() * 1e6,
            disk_delay_us: settings.disk_delay.as_secs_f64() * 1e6,
            swap_cores: settings.swap_cores,
        };
        let style = ProgressStyle::with_template(BAR)?.progress_chars("=> ");
        let bar = ProgressBar::no_length().with_style(style).with_finish(ProgressFinish::AndClear);
        Ok(Self { settings, conditions, other, bar })
    }

    /// The same rig, with its conditions, for the build at `other` if that is given.
    pub fn with_program(&self, other: Option<&'a Path>) -> Self {
        Self { other, conditions: self.conditions.clone(), bar: self.bar.clone(), ..*self }
    }

    pub fn expect_steps(&self, steps: usize) {
        self.bar.set_length(steps as u64);
    }

    /// Does one of those steps, and names it in the bar and in its error.
    pub fn step<T>(&self, name: impl fmt::Display, work: impl FnOnce() -> Result<T>) -> Result<T> {
        self.bar.set_message(name.to_string());
        let result = work().with_context(|| name.to_string());
        self.bar.inc(1);
        result
    }

    /// A folder for one machine's disk, arbiter and socket.
    pub fn folder(&self) -> Result<TempDir> {
        tempfile::tempdir_in(&self.settings.folder).context("cannot make a folder; set TMPDIR")
    }

    /// A command that lacks only its guest. An unprotected machine is a `primary` with no backup:
    /// `run` would cache disk writes, which a pair must not.
    pub fn machine(&self, arrangement: Arrangement, folder: &Path) -> Command {
        let Arrangement { epoch, protection } = arrangement;
        let mut command = self.replica(if protection.is_some() { "pair" } else { "primary" });
        let label = &self.conditions.engine;
        if let Some(Protection { protocol, mode }) = protection {
            command.args([flag("protocol", word(protocol)), flag("mode", word(mode))]);
        } else {
            command.args([flag("backups", "0"), flag("listen", "127.0.0.1:0")]);
            // Only this mode runs KVM with no counter.
            command.args((label == "kvm").then(|| flag("mode", word(Mode::Checkpoint))));
        }
        let (engine, counter) = label.split_once('-').unwrap_or((label, "auto"));
        command.args([flag("engine", engine), flag("counter", counter)]);
        command.args([flag("epoch", epoch.to_string()), flag("arbiter", folder)]);
        command
    }

    /// `pair`, `primary` or `backup`, with the delays that the user asked for.
    pub fn replica(&self, name: &str) -> Command {
        let mut command = program(self.other, self.settings);
        command.arg(name).arg(duration_flag("link-delay", self.settings.link_delay));
        command.arg(duration_flag("disk-delay", self.settings.disk_delay));
        command
    }
}

impl Arrangement {
    /// With the default protocol.
    pub fn pair(epoch: u64, mode: Mode) -> Self {
        Self { epoch, protection: Some(Protection { protocol: Protocol::default(), mode }) }
    }
}

impl fmt::Display for Protection {
    /// Names the mode only if it is not the paper's.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.mode {
            Mode::Lockstep => f.write_str(&word(self.protocol)),
            mode => write!(f, "{} {}", word(self.protocol), word(mode)),
        }
    }
}

impl fmt::Display for Arrangement {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let protection = self.protection.map_or("unprotected".into(), |p| p.to_string());
        write!(f, "{protection} at {}", table::count(self.epoch))
    }
}

impl fmt::Display for Conditions {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { processor, cores, engine, unit, repetitions, .. } = self;
        let epoch = table::count(self.default_epoch);
        writeln!(f, "Host: {processor}. Cores: {cores}. Repetitions: {repetitions}.")?;
        write!(f, "Engine: {engine}. Epochs count {unit}, {epoch} by default.")?;
        for (name, delay) in [("link", self.link_delay_us), ("disk", self.disk_delay_us)] {
            if delay > 0.0 {
                write!(f, " Added {name} delay: {} µs.", table::number(delay))?;
            }
        }
        if self.swap_cores {
            write!(f, " Guests that run together change cores in turns.")?;
        }
        if self.emulated {
            write!(f, "\nAll times are emulated: they say nothing about real hardware.")?;
        }
        Ok(())
    }
}

#[cfg(test)]
impl Conditions {
    pub fn example() -> Self {
        Self {
            processor: "HP 9000/720".into(),
            cores: 1,
            emulated: false,
            engine: "translator".into(),
            unit: "instructions".into(),
            default_epoch: 4096,
            repetitions: 3,
            link_delay_us: 0.0,
            disk_delay_us: 0.0,
            swap_cores: false,
        }
    }
}
