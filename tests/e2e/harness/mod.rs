//! Starts real `understudy` processes in a scratch folder, and watches what they do.

mod clients;
mod guests;
mod lan;
mod process;
mod service;

use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::{Command, Output};
use std::time::{Duration, Instant};

pub use self::clients::{Counter, Tool};
pub use self::guests::{BuiltIn, Linux};
pub use self::lan::{GUEST, Host, Lan, Switch};
pub use self::process::Process;
pub use self::service::{Replica, Service};

pub const BINARY: &str = env!("CARGO_BIN_EXE_understudy");
/// Nothing here is a speed test: only a hang takes this long.
const PATIENCE: Duration = Duration::from_secs(180);
/// For tests that are not about silence, so that a busy host does not pass for a dead one.
pub const LONG_TIMEOUT: &str = "--timeout 20s";

/// A test's own folder, in which its processes run.
pub struct Scene(tempfile::TempDir);

impl Scene {
    pub fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    pub fn folder(&self) -> &Path {
        self.0.path()
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder().join(name)
    }

    /// `program` with the words of `line`, in this folder. Single quotes join words.
    pub fn command(&self, program: &str, line: &str) -> Command {
        let mut command = Command::new(program);
        command.args(words(line)).current_dir(self.folder()).env("TMPDIR", self.folder());
        let path = std::env::var("PATH").unwrap_or_default();
        command.env("PATH", format!("{path}:/usr/sbin:/sbin"));
        command
    }

    /// Starts a machine or a replica, with its events in `NAME.jsonl` and its API at `NAME.sock`.
    pub fn start(&self, name: &str, line: &str) -> Process {
        Process::start(self, name, self.command(BINARY, line))
    }

    /// Runs `understudy` to its end.
    pub fn run(&self, line: &str) -> Output {
        self.command(BINARY, line).output().unwrap()
    }

    /// Runs another program, which must succeed, and returns what it printed.
    pub fn tool(&self, program: &str, line: &str) -> String {
        let output = self.command(program, line).output().unwrap();
        let (stdout, stderr) = (text(&output.stdout), text(&output.stderr));
        assert!(output.status.success(), "{program} {line}: {}\n{stdout}{stderr}", output.status);
        stdout
    }

    /// Makes the folder `arbiter`, and returns the flag that names it.
    pub fn arbiter(&self) -> &'static str {
        std::fs::create_dir_all(self.path("arbiter")).unwrap();
        "--arbiter arbiter"
    }

    /// Starts a primary on a free port, and returns it with its address.
    pub fn primary(&self, name: &str, flags: &str) -> (Process, String) {
        let arbiter = self.arbiter();
        let primary = self.start(name, &format!("primary --listen 127.0.0.1:0 {arbiter} {flags}"));
        let address = primary.address();
        (primary, address)
    }

    pub fn backup(&self, name: &str, primary: &str, flags: &str) -> Process {
        self.start(name, &format!("backup --primary {primary} --listen 127.0.0.1:0 {flags}"))
    }
}

fn words(line: &str) -> Vec<&str> {
    let parts = line.split('\'').enumerate();
    parts
        .flat_map(
            |(n, part)| if n % 2 == 1 { vec![part] } else { part.split_whitespace().collect() },
        )
        .collect()
}

pub fn text(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).into()
}

/// Polls until `probe` finds something, or until only a hang can explain the wait.
pub fn poll<T>(mut probe: impl FnMut() -> Option<T>) -> Option<T> {
    let started = Instant::now();
    loop {
        match probe() {
            None if started.elapsed() < PATIENCE => std::thread::sleep(Duration::from_millis(2)),
            found => return found,
        }
    }
}

pub fn signal(pid: u32, signal: rustix::process::Signal) {
    let pid = rustix::process::Pid::from_raw(pid as i32).unwrap();
    rustix::process::kill_process(pid, signal).unwrap();
}

/// Says that the running test cannot run on this host, where the harness does not hide it.
pub fn skip(why: &str) {
    let test = std::thread::current().name().unwrap_or("a test").to_string();
    std::io::stderr().write_all(format!("SKIPPED: {test}: {why}\n").as_bytes()).unwrap();
}

/// Prints a measurement where the harness does not hide it. No test depends on one.
pub fn report(what: &str, mut spans: Vec<Duration>) {
    spans.sort();
    let [least, median, most] = [0, spans.len() / 2, spans.len() - 1].map(|index| spans[index]);
    let spread = format!(" (the median of {}, from {least:.1?} to {most:.1?})", spans.len());
    let spread = if spans.len() > 1 { &spread } else { "" };
    let line = format!("MEASURED: {what}: {median:.1?}{spread}\n");
    std::io::stderr().write_all(line.as_bytes()).unwrap();
}

/// The seeds of a seeded test: `count` of them, or those in `UNDERSTUDY_SEEDS=FIRST..END`.
pub fn seeds(count: u64) -> std::ops::Range<u64> {
    let Ok(range) = std::env::var("UNDERSTUDY_SEEDS") else { return 0..count };
    let (first, end) = range.split_once("..").expect("UNDERSTUDY_SEEDS is FIRST..END");
    first.parse().unwrap()..end.parse().unwrap()
}

pub fn sleep_up_to(random: &mut fastrand::Rng, milliseconds: u64) {
    std::thread::sleep(Duration::from_micros(random.u64(..=milliseconds * 1000)));
}
