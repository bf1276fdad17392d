//! Runs the operator's fence command.

use std::process::Stdio;
use std::time::Duration;

use proto::cluster::Member;
use rustix::process::{Pid, Signal, kill_process_group};
use tokio::io::AsyncReadExt;
use tokio::process::{Child, ChildStderr, Command};

use super::Error;

/// How much of the end of the command's standard error is kept for the message.
const KEPT_BYTES: usize = 512;
/// How long a failed command's last words are waited for. Its children may hold the pipe open.
const LAST_WORDS: Duration = Duration::from_millis(100);

/// Runs `sh -c command`, which must exit with 0 once `victim` can no longer write.
///
/// The victim is described by `UNDERSTUDY_FENCE_HOST` (its host's name), `_ADDRESS` (where it
/// listened, or empty), `_PID`, `_STARTED`, `_BOOT` and `_REPLICA`. These come from the arbiter's
/// record and are never put into the command's text.
pub async fn run_command(command: &str, victim: &Member, timeout: Duration) -> Result<(), Error> {
    let child = Command::new("sh")
        .args(["-c", command])
        .env("UNDERSTUDY_FENCE_HOST", &victim.process.host)
        .env("UNDERSTUDY_FENCE_ADDRESS", victim.address.as_deref().unwrap_or_default())
        .env("UNDERSTUDY_FENCE_PID", victim.process.pid.to_string())
        .env("UNDERSTUDY_FENCE_STARTED", victim.process.started.to_string())
        .env("UNDERSTUDY_FENCE_BOOT", &victim.process.boot)
        .env("UNDERSTUDY_FENCE_REPLICA", format!("{:016x}", victim.id.0))
        // Our standard input and output are the guest's console.
        .stdin(Stdio::null())
        .stdout(Stdio::null())
        .stderr(Stdio::piped())
        .process_group(0)
        .spawn();
    let mut group = Group(child.map_err(Error::Spawn)?);
    let complaint = tokio::spawn(last_line(group.0.stderr.take().expect("it was piped")));

    let waited = tokio::time::timeout(timeout, group.0.wait()).await;
    let status = waited.map_err(|_| Error::TimedOut(timeout))?.map_err(Error::Spawn)?;
    if status.success() {
        return Ok(());
    }
    Err(Error::Failed(match tokio::time::timeout(LAST_WORDS, complaint).await {
        Ok(Ok(line)) if !line.is_empty() => format!("{status}: {line}"),
        _ => status.to_string(),
    }))
}

/// A fence that fired after we had given up on it could hit a host that is back in service, so a
/// command that is abandoned is killed with its children.
struct Group(Child);

impl Drop for Group {
    fn drop(&mut self) {
        // A child has an id only until it is reaped, so the group's id cannot have been reused.
        if let Some(leader) = self.0.id().and_then(|id| Pid::from_raw(id as i32)) {
            let _ = kill_process_group(leader, Signal::KILL);
        }
    }
}

async fn last_line(mut stderr: ChildStderr) -> String {
    let (mut kept, mut chunk) = (Vec::new(), [0; 4096]);
    while let Ok(count @ 1..) = stderr.read(&mut chunk).await {
        kept.extend_from_slice(&chunk[..count]);
        kept.drain(..kept.len().saturating_sub(KEPT_BYTES));
    }
    let text = String::from_utf8_lossy(&kept);
    text.trim().lines().last().unwrap_or_default().replace(char::is_control, " ")
}
