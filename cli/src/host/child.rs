//! Runs this same program as a child that reports its events to us and dies with us.

use std::ffi::OsString;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::PathBuf;
use std::process::{ExitStatus, Stdio};
use std::time::Duration;

use rustix::process::{Signal, getppid, set_parent_process_death_signal};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, BufReader};
use tokio::process::{ChildStderr, ChildStdout};
use tokio::sync::{mpsc, oneshot};
use vmm::{Error, Event};

use super::PREFIX;
use crate::EXIT_BAD_INPUT;
use crate::args::flags::flag;

const MAX_LINE_BYTES: u64 = 1 << 20;
const MAX_LAST_WORDS_BYTES: usize = 1024;
/// A grandchild, such as a fence command, can hold a dead child's pipe open.
const LAST_WORDS_PATIENCE: Duration = Duration::from_secs(1);

/// What a child tells its parent, with its process id.
pub type Reports = mpsc::UnboundedSender<(u32, Report)>;

pub enum Report {
    Event(Event),
    /// The last report: the process is gone, and has been waited for.
    Gone(Ending),
}

pub struct Ending {
    /// The error that the child itself would have exited with.
    pub result: Result<(), Error>,
    /// The signal that ended it.
    pub signal: Option<i32>,
}

/// Kills the process when dropped.
pub struct Child {
    pub pid: u32,
    pub stdout: Option<ChildStdout>,
    alive: Option<oneshot::Sender<()>>,
}

/// In a process group of its own, so that the terminal's signals reach only us.
pub fn this_program() -> std::process::Command {
    // The path gives the child its name in `ps`. Once an upgrade has replaced that file, only
    // /proc still leads to this build.
    let path = std::env::current_exe().ok().filter(|path| path.exists());
    let mut command = std::process::Command::new(path.unwrap_or(PathBuf::from("/proc/self/exe")));
    command.arg0("understudy").process_group(0);
    command
}

/// The child's half of dying with its parent.
pub fn die_with(parent: u32) -> Result<(), Error> {
    set_parent_process_death_signal(Some(Signal::KILL)).map_err(|error| {
        Error::Failure(format!("cannot tie this process to its parent: {error}"))
    })?;
    // The parent may have died before the call above.
    if getppid().map(|pid| pid.as_raw_pid().unsigned_abs()) != Some(parent) {
        return Err(Error::Failure(format!("the supervisor, process {parent}, is gone")));
    }
    Ok(())
}

impl Child {
    /// `arguments` begin with `run`, `pair`, `primary` or `backup`.
    pub fn spawn(arguments: &[OsString], stdout: Stdio, reports: &Reports) -> Result<Self, Error> {
        let mut command = tokio::process::Command::from(this_program());
        command.args(arguments).arg(flag("supervisor", std::process::id().to_string()));
        command.stdin(Stdio::null()).stdout(stdout).stderr(Stdio::piped()).kill_on_drop(true);
        let mut process = command
            .spawn()
            .map_err(|error| Error::Failure(format!("cannot start a process: {error}")))?;
        let pid = process.id().expect("nobody has waited for it");
        let stdout = process.stdout.take();
        let (alive, dropped) = oneshot::channel();
        tokio::task::spawn_local(watch(pid, process, dropped, reports.clone()));
        Ok(Self { pid, stdout, alive: Some(alive) })
    }

    /// `Gone` follows.
    pub fn kill(&mut self) {
        self.alive = None;
    }
}

async fn watch(
    pid: u32,
    mut process: tokio::process::Child,
    dropped: oneshot::Receiver<()>,
    reports: Reports,
) {
    let stderr = process.stderr.take().expect("it is piped");
    let mut reader = tokio::task::spawn_local(relay(pid, stderr, reports.clone()));
    let status = tokio::select! {
        status = process.wait() => status,
        _ = dropped => {
            // It fails only for a process that has ended already.
            let _ = process.start_kill();
            process.wait().await
        }
    };
    let last_words = tokio::time::timeout(LAST_WORDS_PATIENCE, &mut reader).await;
    reader.abort();
    let ending = match status {
        Ok(status) => ending(status, last_words.ok().and_then(Result::ok).unwrap_or_default()),
        Err(error) => Ending { result: Err(Error::Failure(error.to_string())), signal: None },
    };
    let _ = reports.send((pid, Report::Gone(ending)));
}

/// Passes events on, and returns what else the child wrote: its error, or its panic.
async fn relay(pid: u32, stderr: ChildStderr, reports: Reports) -> String {
    let mut stderr = BufReader::new(stderr);
    let (mut line, mut last_words) = (Vec::new(), String::new());
    while let Ok(1..) = (&mut stderr).take(MAX_LINE_BYTES).read_until(b'\n', &mut line).await {
        let text = String::from_utf8_lossy(&line);
        if let Ok(event) = serde_json::from_str(&text) {
            let _ = reports.send((pid, Report::Event(event)));
        } else if let Some(error) = text.strip_prefix(PREFIX) {
            last_words = error.into();
        } else if !text.starts_with('{') && last_words.len() < MAX_LAST_WORDS_BYTES {
            last_words += &text;
        }
        line.clear();
    }
    last_words.trim().replace('\n', " ")
}

fn ending(status: ExitStatus, last_words: String) -> Ending {
    let how = status.to_string().replace("signal:", "killed by signal");
    let result = match (status.code(), last_words.is_empty()) {
        (Some(0), _) => Ok(()),
        (Some(code), false) if code == i32::from(EXIT_BAD_INPUT) => Err(Error::Input(last_words)),
        (Some(_), false) => Err(Error::Failure(last_words)),
        (None, false) => Err(Error::Failure(format!("{how}, after: {last_words}"))),
        (_, true) => Err(Error::Failure(how)),
    };
    Ending { result, signal: status.signal() }
}
