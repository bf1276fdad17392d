//! Runs this same program as a child that reports its events to us and dies with us.

use std::ffi::OsString;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::Stdio;

pub use harness::{Child, Ending, Report};
use rustix::process::{Signal, getppid, set_parent_process_death_signal};
use tokio::io::AsyncReadExt;
use tokio::process::ChildStdout;
use tokio::sync::mpsc;
use vmm::{Error, Event};

use super::log;

/// How many reports may wait for the parent. Beyond that, a child's standard error is not read.
const MAX_WAITING_REPORTS: usize = 1024;

/// Older versions of glibc copy with `REP MOVSB`, which on AMD's Zen 3 is several times slower at the
/// alignments of TLS records. The systemd unit has the same setting.
const TUNABLES: (&str, &str) = ("GLIBC_TUNABLES", "glibc.cpu.x86_rep_movsb_threshold=0x1000000");

/// What children tell their parent, each with its process id.
pub type Reports = mpsc::Sender<(u32, Report)>;
pub type Inbox = mpsc::Receiver<(u32, Report)>;

pub fn channel() -> (Reports, Inbox) {
    mpsc::channel(MAX_WAITING_REPORTS)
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

/// Makes the kernel kill this process when its parent ends.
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

/// `arguments` begin with `run`, `pair`, `primary` or `backup`.
pub fn spawn(arguments: &[OsString], stdout: Stdio, reports: &Reports) -> Result<Child, Error> {
    let mut command = this_program();
    command.args(arguments).args(log::flags()).stdin(Stdio::null()).stdout(stdout);
    // The service manager must hear only from the process that it started.
    command.env_remove("NOTIFY_SOCKET");
    if std::env::var_os(TUNABLES.0).is_none() {
        command.env(TUNABLES.0, TUNABLES.1);
    }
    let reports = reports.clone();
    Child::spawn(
        command,
        move |pid, report| drop(reports.blocking_send((pid, report))),
        log::pass_on,
    )
}

/// The guest's console, from a child whose standard output is piped.
pub fn console(child: &mut Child) -> Result<ChildStdout, Error> {
    ChildStdout::from_std(child.stdout.take().expect("it is piped"))
        .map_err(|error| Error::Failure(format!("cannot read from a process: {error}")))
}

/// Runs a child until it is gone, and returns its guest's console and how it ended.
pub async fn run_to_end(
    arguments: &[OsString],
    mut on_event: impl FnMut(Event),
) -> Result<(String, Ending), Error> {
    let (reports, mut inbox) = channel();
    let mut child = spawn(arguments, Stdio::piped(), &reports)?;
    let (mut stdout, mut text) = (console(&mut child)?, Vec::new());
    let ending = async {
        loop {
            match inbox.recv().await.expect("`reports` is still open") {
                (_, Report::Event(event)) => on_event(event),
                (_, Report::Gone(ending)) => break ending,
            }
        }
    };
    // Output that cannot be read is missing from the console, which the caller judges.
    let (_, ending) = tokio::join!(stdout.read_to_end(&mut text), ending);
    Ok((String::from_utf8_lossy(&text).into(), ending))
}
