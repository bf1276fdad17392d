//! Runs the binary in a folder of its own, and watches what it does.

use std::fs::{self, File};
use std::path::PathBuf;
use std::process::{Child, Command, ExitStatus, Output, Stdio};
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;
use tempfile::TempDir;

/// A guest that does not end by itself, and is nearly always asleep.
pub const ENDLESS: &str = "--workload read --rounds 1G --disk-delay 20ms";
/// A busy test host must not be taken for a dead one.
pub const PATIENT: &str = "--timeout 30s";
/// Only a hang takes this long.
const DEADLINE: Duration = Duration::from_secs(120);

pub struct Place(TempDir);

/// Killed when dropped.
pub struct Machine<'a> {
    pub process: Child,
    place: &'a Place,
}

pub fn eventually<T>(what: &str, mut attempt: impl FnMut() -> Option<T>) -> T {
    let start = Instant::now();
    loop {
        if let Some(value) = attempt() {
            return value;
        }
        assert!(start.elapsed() < DEADLINE, "waited in vain for {what}");
        std::thread::sleep(Duration::from_millis(10));
    }
}

pub fn text(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).into_owned()
}

pub fn pid(value: &Value) -> u32 {
    value.as_u64().unwrap_or_else(|| panic!("{value} is no process id")) as u32
}

pub fn send(pid: u32, signal: Signal) {
    kill_process(Pid::from_raw(pid as i32).unwrap(), signal).unwrap();
}

/// An orphan may stay a zombie where process 1 reaps nothing.
pub fn is_gone(pid: u32) -> bool {
    fs::read_to_string(format!("/proc/{pid}/status")).map_or(true, |s| s.contains("State:\tZ"))
}

impl Place {
    pub fn new() -> Self {
        let place = Self(tempfile::tempdir().unwrap());
        fs::create_dir(place.path("tmp")).unwrap();
        place
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn read(&self, name: &str) -> String {
        text(&fs::read(self.path(name)).unwrap_or_default())
    }

    pub fn write(&self, name: &str, contents: impl AsRef<[u8]>) {
        fs::write(self.path(name), contents).unwrap();
    }

    pub fn list(&self, folder: &str) -> Vec<String> {
        let entries = fs::read_dir(self.path(folder)).unwrap();
        let mut names: Vec<_> =
            entries.map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect();
        names.sort();
        names
    }

    pub fn command(&self, line: &str) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_understudy"));
        command.args(line.split_whitespace()).current_dir(self.path(""));
        command.env("TMPDIR", self.path("tmp")).stdin(Stdio::null());
        command
    }

    pub fn succeed(&self, line: &str) -> Output {
        let output = self.command(line).output().unwrap();
        assert!(output.status.success(), "{line}: {}", text(&output.stderr));
        output
    }

    /// Asserts the exit status, and that the only output is one line which contains `cause`.
    pub fn refuse(&self, line: &str, code: i32, cause: &str) {
        let output = self.command(line).output().unwrap();
        let error = text(&output.stderr);
        assert_eq!(output.status.code(), Some(code), "{line}: {error}");
        assert!(error.contains(cause) && error.lines().count() == 1, "{line}: {error}");
        assert_eq!(text(&output.stdout), "", "{line}");
    }

    /// A machine with the files `console`, `messages` and `events`, and the socket `api`.
    pub fn machine(&self, line: &str) -> Command {
        let mut command = self.command(&format!("{line} --events events --api-socket api"));
        command.stdout(File::create(self.path("console")).unwrap());
        command.stderr(File::create(self.path("messages")).unwrap());
        command
    }

    pub fn spawn(&self, mut command: Command) -> Machine<'_> {
        let _ = fs::remove_file(self.path("events"));
        Machine { process: command.spawn().unwrap(), place: self }
    }

    /// Returns once the guest runs.
    pub fn launch(&self, command: Command) -> Machine<'_> {
        let mut machine = self.spawn(command);
        machine.event("started", 1);
        machine
    }

    pub fn start(&self, line: &str) -> Machine<'_> {
        self.launch(self.machine(line))
    }

    pub fn events(&self, name: &str) -> Vec<Value> {
        self.all_events().into_iter().filter(|event| event["event"] == name).collect()
    }

    pub fn all_events(&self) -> Vec<Value> {
        let file = self.read("events");
        let whole_lines = file.split_inclusive('\n').filter(|line| line.ends_with('\n'));
        whole_lines.map(|line| serde_json::from_str(line).unwrap()).collect()
    }

    pub fn status(&self) -> Value {
        serde_json::from_slice(&self.succeed("status --json --api-socket api").stdout).unwrap()
    }
}

impl Machine<'_> {
    /// Waits for the `nth` event of this name, counting from 1.
    pub fn event(&mut self, name: &str, nth: usize) -> Value {
        eventually(name, || {
            let ended = self.process.try_wait().unwrap();
            let event = self.place.events(name).into_iter().nth(nth - 1);
            assert!(
                event.is_some() || ended.is_none(),
                "no {name}: {}",
                self.place.read("messages")
            );
            event
        })
    }

    pub fn signal(&self, signal: Signal) {
        send(self.process.id(), signal);
    }

    pub fn wait(&mut self) -> ExitStatus {
        eventually("the end of the process", || self.process.try_wait().unwrap())
    }

    /// Asserts status 0, one `exit` event at the very end, and that nothing is left behind.
    pub fn ends_well(&mut self) -> Value {
        assert_eq!(self.wait().code(), Some(0), "{}", self.place.read("messages"));
        let exit = self.place.all_events().pop().unwrap();
        assert_eq!(self.place.events("exit"), std::slice::from_ref(&exit));
        assert_eq!(self.place.list("tmp"), [""; 0]);
        assert!(!self.place.path("api").exists());
        exit
    }
}

impl Drop for Machine<'_> {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}
