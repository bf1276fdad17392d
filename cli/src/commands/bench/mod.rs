//! `bench`: its flags, and where its report goes. The measuring is in the `bench` crate.

mod guest;

use std::fs;
use std::path::PathBuf;
use std::time::Duration;

use bench::{Compare, Epoch, Io, IoPart, Join, Network, Program, Settings, Suite, Sweep, Workload};
use clap::{Args, Subcommand, ValueHint};
use proto::settings::{Mode, Protocol};
use proto::spec::MAX_CPUS;
use vmm::Error;
use vmm::config::{CounterChoice, DEFAULT_TIMEOUT, EngineChoice};

use crate::args::flags::Word;
use crate::args::units;
use crate::host::child::this_program;
use crate::host::scratch::Scratch;
use crate::host::{check_writable, print, unwritable};

const MAX_REPETITIONS: u32 = 1000;
const MAX_CONNECTIONS: u32 = 200;
const MAX_MEBIBYTES: u64 = 1 << 16;

impl Word for IoPart {
    const WORDS: &[(&str, Self)] =
        &[("tcp", Self::Tcp), ("disk", Self::Disk), ("redis", Self::Redis)];
}

#[derive(Args)]
pub struct Flags {
    #[command(subcommand)]
    other: Option<Other>,
    /// Any of cpu, read and write; with --linux, of python, sqlite, gcc, zstd, perl, jq, pipe,
    /// redis, postgres, gzip, xz, sort, hash, fork, files and threads [default: all that are installed]
    #[arg(long, visible_alias = "workloads", value_name = "LIST", value_delimiter = ',')]
    workload: Vec<Workload>,
    /// Epoch lengths, or `default` for the engine's [default: 1K to 10M; with --linux, default]
    #[arg(long, visible_alias = "epoch", value_name = "LIST", value_delimiter = ',')]
    #[arg(value_parser = epoch)]
    epochs: Vec<Epoch>,
    /// [default: both; with --linux, revised]
    #[arg(long, visible_alias = "protocols", value_name = "LIST", value_delimiter = ',')]
    #[arg(value_parser = Protocol::parser(), ignore_case = true)]
    protocol: Vec<Protocol>,
    /// [default: lockstep]
    #[arg(long, visible_alias = "modes", value_name = "LIST", value_delimiter = ',')]
    #[arg(value_parser = Mode::parser(), ignore_case = true)]
    mode: Vec<Mode>,
    /// How long each run should last; for a Linux program, on the host [default: 200ms; with
    /// --linux, 500ms]
    #[arg(long, value_name = "DURATION", value_parser = units::positive_duration)]
    run_time: Option<Duration>,
    /// Make the built-in guest's replicas change cores every 20 ms, for a host whose cores differ
    /// in speed
    #[arg(long, conflicts_with_all = ["linux", "until", "client"])]
    swap_cores: bool,
    /// Draw normalized performance against epoch length
    #[arg(long, value_name = "FILE")]
    svg: Option<PathBuf>,
    #[command(flatten)]
    common: Common,
    #[command(flatten)]
    guest: guest::Flags,
}

#[derive(Subcommand)]
enum Other {
    /// How much faster this build runs Linux programs than another, and its boot and memory
    Compare {
        /// The other `understudy` program [default: with --cpus, this one]
        #[arg(long, value_name = "FILE", value_hint = ValueHint::ExecutablePath)]
        #[arg(required_unless_present = "cpus")]
        against: Option<PathBuf>,
        /// Processors for this build's guest. The other's has one
        #[arg(long, value_name = "N", value_parser = units::within(1, MAX_CPUS, "processors"))]
        cpus: Option<u8>,
        /// Linux programs, as for `bench --linux` [default: all that are installed]
        #[arg(long, visible_alias = "workloads", value_name = "LIST", value_delimiter = ',')]
        workload: Vec<Program>,
        /// How long each program should run on the host [default: 500ms]
        #[arg(long, value_name = "DURATION", value_parser = units::positive_duration)]
        run_time: Option<Duration>,
        #[command(flatten)]
        common: Common,
    },
    /// What a Redis client sees: added latency, throughput, and its pause at a takeover
    Network {
        #[command(flatten)]
        mode: OneMode,
        #[command(flatten)]
        redis: Redis,
        #[command(flatten)]
        common: Common,
    },
    /// The same for all three modes, side by side, and what each costs a CPU-bound program
    Modes {
        #[command(flatten)]
        redis: Redis,
        #[command(flatten)]
        common: Common,
    },
    /// Bulk TCP, bulk disk I/O and Redis on a pair, and the same for another build
    Io {
        /// Any of tcp, disk and redis
        #[arg(long, value_name = "LIST", value_delimiter = ',', default_value = "tcp,disk,redis")]
        #[arg(value_parser = IoPart::parser(), ignore_case = true)]
        workload: Vec<IoPart>,
        /// MiB in each transfer
        #[arg(long, value_name = "N", default_value_t = 128, value_parser = units::within(1, MAX_MEBIBYTES, "MiB"))]
        mebibytes: u64,
        /// Also measure TCP through this tap, on which the host must be 10.0.2.2/24
        #[arg(long, value_name = "NAME")]
        tap: Option<String>,
        /// Another build of this program, to measure in the same run
        #[arg(long, value_name = "FILE")]
        against: Option<PathBuf>,
        #[command(flatten)]
        common: Common,
    },
    /// The pause and the length of a join, for a full guest that dirties 100 MiB a second
    Join {
        /// Sizes of the guest. The host needs twice the largest
        #[arg(long, short, value_name = "LIST", value_delimiter = ',', default_value = "1G")]
        #[arg(value_parser = units::memory)]
        memory: Vec<u64>,
        #[command(flatten)]
        mode: OneMode,
        #[command(flatten)]
        common: Common,
    },
    /// An idle pair's processor time, and the length of a sleep, also across a takeover
    Idle {
        #[command(flatten)]
        mode: OneMode,
        #[command(flatten)]
        common: Common,
    },
}

#[derive(Args)]
struct OneMode {
    /// How the machine is protected
    #[arg(long, default_value = "lockstep", value_parser = Mode::parser(), ignore_case = true)]
    mode: Mode,
}

#[derive(Args)]
struct Redis {
    /// Instructions in an epoch [default: what suits the engine]
    #[arg(long, value_name = "N", value_parser = units::epoch_length)]
    epoch: Option<u64>,
    /// How many clients measure throughput
    #[arg(long, value_name = "N", default_value_t = 50)]
    #[arg(value_parser = units::within(1, MAX_CONNECTIONS, "connections"))]
    connections: u32,
    /// How often the primary is killed, and how often it goes silent
    #[arg(long, value_name = "N", default_value_t = 5)]
    #[arg(value_parser = units::within(0, MAX_REPETITIONS, "failures"))]
    failures: u32,
    /// Silence after which the primary is suspected [default: 500ms]
    #[arg(long, value_name = "DURATION", value_parser = units::positive_duration)]
    timeout: Option<Duration>,
    /// How long each run should last
    #[arg(long, value_name = "DURATION", default_value = "500ms")]
    #[arg(value_parser = units::positive_duration)]
    run_time: Duration,
}

#[derive(Args)]
struct Common {
    /// A Linux guest, as guests/build-linux writes it. Its files are not changed
    #[arg(long, value_name = "DIR", value_hint = ValueHint::DirPath)]
    linux: Option<PathBuf>,
    /// What runs the guest
    #[arg(long, default_value = "auto", value_parser = EngineChoice::parser(), ignore_case = true)]
    engine: EngineChoice,
    /// How KVM counts instructions
    #[arg(long, default_value = "auto", value_parser = CounterChoice::parser(), ignore_case = true)]
    counter: CounterChoice,
    /// How many runs each median is of [default: 5; with a guest, 3; for idle, 1]
    #[arg(long, value_name = "N", value_parser = units::within(1, MAX_REPETITIONS, "repetitions"))]
    repetitions: Option<u32>,
    /// Add this to every message between replicas
    #[arg(long, value_name = "DURATION", value_parser = units::duration)]
    link_delay: Option<Duration>,
    /// Add this to every disk request
    #[arg(long, value_name = "DURATION", value_parser = units::duration)]
    disk_delay: Option<Duration>,
    /// Print JSON in place of tables
    #[arg(long, conflicts_with = "csv")]
    json: bool,
    /// Print CSV in place of tables
    #[arg(long)]
    csv: bool,
}

fn epoch(text: &str) -> Result<Epoch, String> {
    if text.trim().eq_ignore_ascii_case("default") {
        return Ok(Epoch::Default);
    }
    units::epoch_length(text).map(Epoch::Length)
}

fn other_build(against: Option<PathBuf>) -> Result<Option<PathBuf>, Error> {
    let Some(path) = against else { return Ok(None) };
    path.canonicalize().map(Some).map_err(|error| {
        Error::Input(format!("cannot find {}: {error}; check --against", path.display()))
    })
}

impl Redis {
    fn suite(self, modes: Vec<Mode>, program: Option<Program>) -> Suite {
        let Self { epoch, connections, failures, timeout, run_time } = self;
        let timeout = timeout.unwrap_or(DEFAULT_TIMEOUT);
        Suite::Network(Network { modes, program, epoch, connections, failures, timeout, run_time })
    }
}

pub fn run(flags: Flags) -> Result<(), Error> {
    let Flags { other, workload, epochs, protocol, mode, run_time, swap_cores, svg, common, guest } =
        flags;
    let sweep = Sweep { workloads: workload, epochs, protocols: protocol, modes: mode, run_time };
    let (suite, common) = match other {
        None => match guest.guest()? {
            Some(guest) => (Suite::Own(guest, sweep), common),
            None => (Suite::Epochs(sweep), common),
        },
        Some(Other::Compare { against, cpus, workload: programs, run_time, common }) => {
            let (against, cpus) = (other_build(against)?, cpus.unwrap_or(1));
            (Suite::Compare(Compare { against, cpus, programs, run_time }), common)
        }
        Some(Other::Network { mode, redis, common }) => {
            (redis.suite(vec![mode.mode], None), common)
        }
        Some(Other::Modes { redis, common }) => {
            let modes = Mode::WORDS.iter().map(|(_, mode)| *mode).collect();
            (redis.suite(modes, Some(Program::XZ)), common)
        }
        Some(Other::Io { workload, mebibytes, tap, against, common }) => (
            Suite::Io(Io { parts: workload, mebibytes, tap, against: other_build(against)? }),
            common,
        ),
        Some(Other::Join { memory, mode, common }) => {
            (Suite::Join(Join { memory_sizes: memory, mode: mode.mode }), common)
        }
        Some(Other::Idle { mode, common }) => (Suite::Idle { mode: mode.mode }, common),
    };
    svg.as_deref().map(|path| check_writable(path, "svg")).transpose()?;
    let scratch = Scratch::default();
    let settings = Settings {
        program: this_program,
        folder: scratch.path("")?,
        engine: common.engine.word(),
        counter: common.counter.word(),
        linux: common.linux,
        repetitions: common.repetitions,
        link_delay: common.link_delay.unwrap_or_default(),
        disk_delay: common.disk_delay.unwrap_or_default(),
        swap_cores,
    };
    let report = bench::run(&suite, &settings)?;
    let output = match (common.json, common.csv) {
        (true, _) => &report.json,
        (_, true) => &report.csv,
        _ => &report.text,
    };
    print(output.trim_end())?;
    let Some((path, picture)) = svg.zip(report.svg) else { return Ok(()) };
    fs::write(&path, picture).map_err(|error| Error::Failure(unwritable(&path, "svg", &error)))
}
