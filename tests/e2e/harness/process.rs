//! One running `understudy`, with its console, its messages, its events and its API.

use std::cell::{Cell, RefCell};
use std::fs::File;
use std::io::Write;
use std::path::PathBuf;
use std::process::{Child, Command, ExitStatus, Stdio};

use rustix::process::Signal;
use serde_json::Value;

use super::{BINARY, Scene, poll, signal, text};

/// It is killed when dropped, and says what it saw if the test is failing.
pub struct Process {
    child: RefCell<Child>,
    /// Its files are this path with an extension each.
    stem: PathBuf,
    /// How many `protected` events belong to primaries that `kill_primary` has killed.
    spent: Cell<usize>,
}

impl Process {
    /// Adds `--events` and `--api-socket` to a command that takes them.
    pub fn start(scene: &Scene, name: &str, mut command: Command) -> Self {
        let stem = scene.path(name);
        if !command.get_args().any(|word| word == "console") {
            command.arg("--events").arg(stem.with_extension("jsonl"));
            command.arg("--api-socket").arg(stem.with_extension("sock"));
        }
        let file = |extension| File::create(stem.with_extension(extension)).unwrap();
        let child = command.stdin(Stdio::piped()).stdout(file("out")).stderr(file("err")).spawn();
        Self { child: RefCell::new(child.unwrap()), stem, spent: Cell::new(0) }
    }

    fn read(&self, extension: &str) -> String {
        text(&std::fs::read(self.stem.with_extension(extension)).unwrap_or_default())
    }

    pub fn pid(&self) -> u32 {
        self.child.borrow().id()
    }

    /// The console so far, without carriage returns.
    pub fn console(&self) -> String {
        self.read("out").replace('\r', "")
    }

    pub fn messages(&self) -> String {
        self.read("err")
    }

    pub fn events(&self, name: &str) -> Vec<Value> {
        let all = self.read("jsonl");
        let lines = all.split_inclusive('\n').filter(|line| line.ends_with('\n'));
        let events = lines.map(|line| serde_json::from_str::<Value>(line).unwrap());
        events.filter(|event| event["event"] == name).collect()
    }

    pub fn has_ended(&self) -> bool {
        self.child.borrow_mut().try_wait().unwrap().is_some()
    }

    /// Fails as soon as the process has ended without `probe` finding anything.
    #[track_caller]
    pub fn wait_for<T>(&self, what: &str, mut probe: impl FnMut() -> Option<T>) -> T {
        let found = poll(|| {
            let has_ended = self.has_ended();
            probe().map(Some).or(has_ended.then_some(None))
        });
        match found.flatten() {
            Some(found) => found,
            None => panic!("{} never showed {what}", self.stem.display()),
        }
    }

    #[track_caller]
    pub fn wait_console(&self, wanted: &str) {
        self.wait_for(wanted, || self.console().contains(wanted).then_some(()));
    }

    #[track_caller]
    pub fn wait_message(&self, wanted: &str) {
        self.wait_for(wanted, || self.messages().contains(wanted).then_some(()));
    }

    /// The `count`th event of this name, counting from 1.
    #[track_caller]
    pub fn wait_event(&self, name: &str, count: usize) -> Value {
        self.wait_for(&format!("{name} #{count}"), || self.events(name).into_iter().nth(count - 1))
    }

    #[track_caller]
    pub fn address(&self) -> String {
        self.wait_event("listening", 1)["address"].as_str().unwrap().into()
    }

    pub fn type_keys(&self, keys: &str) {
        self.child.borrow_mut().stdin.as_mut().unwrap().write_all(keys.as_bytes()).unwrap();
    }

    /// Runs a command such as `switchover` on this process's API: its output, or its error.
    pub fn try_ask(&self, line: &str) -> Result<String, String> {
        let mut command = Command::new(BINARY);
        command.args(super::words(line)).arg("--api-socket").arg(self.stem.with_extension("sock"));
        let output = command.current_dir(self.stem.parent().unwrap()).output().unwrap();
        if output.status.success() { Ok(text(&output.stdout)) } else { Err(text(&output.stderr)) }
    }

    #[track_caller]
    pub fn ask(&self, line: &str) -> String {
        self.try_ask(line).unwrap()
    }

    #[track_caller]
    pub fn status(&self) -> Value {
        serde_json::from_str(&self.ask("status --json")).unwrap()
    }

    pub fn signal(&self, which: Signal) {
        signal(self.pid(), which);
    }

    /// For a `pair`: waits until its present primary is protected, and returns that event.
    #[track_caller]
    pub fn wait_protected(&self) -> Value {
        self.wait_event("protected", self.spent.get() + 1)
    }

    /// For a `pair`: kills its protected primary with SIGKILL, and returns the takeover.
    #[track_caller]
    pub fn kill_primary(&self) -> Value {
        let pid = self.wait_protected()["primary_pid"].as_u64().unwrap();
        let takeovers = self.events("takeover").len();
        self.spent.set(self.events("protected").len());
        signal(pid as u32, Signal::KILL);
        self.wait_event("takeover", takeovers + 1)
    }

    #[track_caller]
    pub fn wait(&self) -> ExitStatus {
        self.wait_for("its end", || self.child.borrow_mut().try_wait().unwrap())
    }

    /// Waits for a good end of a replica whose machine goes on.
    #[track_caller]
    pub fn leave(&self) {
        assert_eq!(self.wait().code(), Some(0));
        assert_eq!((self.events("replica_exit").len(), self.events("exit").len()), (1, 0));
    }

    /// Waits for a good end of the machine, and returns the `exit` event.
    #[track_caller]
    pub fn finish(&self) -> Value {
        assert_eq!(self.wait().code(), Some(0));
        self.wait_event("exit", 1)
    }

    /// As `finish`, for a `pair` whose replicas never differed and end with one digest.
    #[track_caller]
    pub fn finish_in_agreement(&self) -> Value {
        let exit = self.finish();
        assert_eq!(self.events("diverged"), [] as [Value; 0]);
        for backup in exit["backup_statistics"].as_array().unwrap() {
            assert_eq!(backup["digest"], exit["statistics"]["digest"]);
        }
        exit
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let child = self.child.get_mut();
        drop((child.kill(), child.wait()));
        if std::thread::panicking() {
            let console = self.console();
            let lines: Vec<_> = console.lines().collect();
            let tail = lines[lines.len().saturating_sub(25)..].join("\n");
            eprintln!(
                "---- {}\n{tail}\n---- its messages\n{}",
                self.stem.display(),
                self.messages()
            );
        }
    }
}
