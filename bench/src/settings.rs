//! What to measure, and how.

use std::ffi::OsString;
use std::fmt;
use std::path::PathBuf;
use std::process::Command;
use std::str::FromStr;
use std::time::Duration;

use proto::settings::{Mode, Protocol};
use serde::{Serialize, Serializer};
use vmm::config::DiskConfig;

use crate::Program;

/// What every suite needs.
pub struct Settings {
    /// Makes a command that runs the `understudy` program.
    pub program: fn() -> Command,
    /// A private folder for disks and sockets.
    pub folder: PathBuf,
    /// The words for `--engine` and `--counter`.
    pub engine: &'static str,
    pub counter: &'static str,
    /// A folder that `guests/build-linux` has written.
    pub linux: Option<PathBuf>,
    /// By default, what suits the suite.
    pub repetitions: Option<u32>,
    pub link_delay: Duration,
    pub disk_delay: Duration,
    /// Whether the built-in guest's replicas change cores in turns.
    pub swap_cores: bool,
}

pub enum Suite {
    Epochs(Sweep),
    Own(OwnGuest, Sweep),
    Compare(Compare),
    Network(Network),
    Io(crate::Io),
    Join(Join),
    Idle { mode: Mode },
}

/// Normalized performance for every combination of these. An empty list asks for the default.
pub struct Sweep {
    pub workloads: Vec<Workload>,
    pub epochs: Vec<Epoch>,
    pub protocols: Vec<Protocol>,
    pub modes: Vec<Mode>,
    /// How long each run should last.
    pub run_time: Option<Duration>,
}

/// The user's own guest, and what to time in it.
pub struct OwnGuest {
    /// The flags of `run` that describe it, without its disks.
    pub flags: Vec<OsString>,
    pub disks: Vec<DiskConfig>,
    /// Spells `--disk` for a copy.
    pub disk_flag: fn(&DiskConfig) -> OsString,
    pub span: Span,
    /// The longest that one run may take.
    pub patience: Duration,
}

pub enum Span {
    /// From one text on the console, or else from the machine's start, to another.
    Console { from: Option<String>, until: String },
    /// A shell command on the host, which starts when the console shows `ready`.
    Client { ready: String, command: String },
}

impl Span {
    /// What the console must show, in order.
    pub(crate) fn texts(&self) -> Vec<String> {
        match self {
            Self::Console { from, until } => from.iter().chain([until]).cloned().collect(),
            Self::Client { ready, .. } => vec![ready.clone()],
        }
    }
}

/// This build against another, which has one processor. An empty list asks for every program.
pub struct Compare {
    /// `None` for this build.
    pub against: Option<PathBuf>,
    /// The processors of this build's guest.
    pub cpus: u8,
    pub programs: Vec<Program>,
    pub run_time: Option<Duration>,
}

/// Redis, with and without protection, and through failures.
pub struct Network {
    pub modes: Vec<Mode>,
    /// A program to time in each mode as well.
    pub program: Option<Program>,
    pub epoch: Option<u64>,
    pub connections: u32,
    /// Of each kind.
    pub failures: u32,
    pub timeout: Duration,
    pub run_time: Duration,
}

/// Backups that join a busy guest.
pub struct Join {
    pub memory_sizes: Vec<u64>,
    pub mode: Mode,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Epoch {
    /// Whatever the engine chooses.
    Default,
    Length(u64),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Workload {
    BuiltIn(guests::Workload),
    Linux(Program),
    /// What is timed in the user's own guest.
    Own,
}

impl Workload {
    /// The landing workload is left out, because it cannot be timed on the host.
    pub(crate) const BUILT_IN: [Self; 3] = [
        Self::BuiltIn(guests::Workload::Cpu),
        Self::BuiltIn(guests::Workload::Read),
        Self::BuiltIn(guests::Workload::Write),
    ];

    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::BuiltIn(workload) => workload.name(),
            Self::Linux(program) => program.name(),
            Self::Own => "guest",
        }
    }
}

impl FromStr for Workload {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        let all = || Self::BUILT_IN.into_iter().chain(Program::ALL.map(Self::Linux));
        all().find(|workload| workload.name().eq_ignore_ascii_case(name.trim())).ok_or_else(|| {
            format!("use one of {}", all().map(Self::name).collect::<Vec<_>>().join(", "))
        })
    }
}

impl FromStr for Program {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        match name.parse() {
            Ok(Workload::Linux(program)) => Ok(program),
            _ => Err(format!("use one of {}", Self::ALL.map(Self::name).join(", "))),
        }
    }
}

impl fmt::Display for Program {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name)
    }
}

impl fmt::Display for Workload {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl Serialize for Workload {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(self.name())
    }
}

/// How a protocol or a mode is spelled, alike in flags and in JSON.
pub(crate) fn word(setting: impl Serialize) -> String {
    let value = serde_json::to_value(setting).unwrap_or_default();
    value.as_str().expect("a setting is a word").into()
}

/// The list without repeats, in its own order.
pub(crate) fn distinct<T: PartialEq>(items: impl IntoIterator<Item = T>) -> Vec<T> {
    let mut kept = Vec::new();
    for item in items {
        if !kept.contains(&item) {
            kept.push(item);
        }
    }
    kept
}
