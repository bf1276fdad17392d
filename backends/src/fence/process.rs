//! Finds and kills a process on this host, through a pidfd so that a reused id is never hit.
//!
//! A pidfd becomes readable when the last thread has exited, reaped or not. By then every system
//! call of the process has returned and its files are closed.

use std::os::fd::{AsRawFd, OwnedFd};
use std::{fs, io};

use proto::cluster::ProcessIdentity;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::process::{Pid, PidfdFlags, Signal, pidfd_open, pidfd_send_signal};

use super::Error;
use super::identity::{identity, is_from_earlier_boot, is_local, start_time};

/// Whether the process has exited, or `None` if that cannot be told from here.
pub fn is_gone(process: &ProcessIdentity) -> Option<bool> {
    if is_local(process) {
        find(process).ok().map(|pidfd| pidfd.is_none())
    } else {
        is_from_earlier_boot(process).then_some(true)
    }
}

/// Kills the process and waits until it has exited. One that is stuck in a write to dead storage
/// does not exit, and then this does not return. Cancel-safe.
pub async fn kill_local(process: &ProcessIdentity) -> Result<(), Error> {
    if is_from_earlier_boot(process) {
        return Ok(());
    }
    if !is_local(process) {
        return Err(Error::NotLocal { host: process.host.clone(), pid: process.pid });
    }
    let ours = identity();
    if (process.pid, process.started) == (ours.pid, ours.started) {
        return Err(Error::OwnProcess);
    }
    kill(process).await.map_err(|cause| Error::Kill(process.pid, cause))
}

async fn kill(process: &ProcessIdentity) -> io::Result<()> {
    let Some(pidfd) = find(process)? else { return Ok(()) };
    match pidfd_send_signal(&pidfd, Signal::KILL) {
        Err(Errno::SRCH) => return Ok(()),
        outcome => outcome?,
    }
    crate::sys::register(pidfd)?.readable().await.map(drop)
}

/// `None` if the process has exited.
fn find(process: &ProcessIdentity) -> io::Result<Option<OwnedFd>> {
    let pid = i32::try_from(process.pid).ok().and_then(Pid::from_raw).ok_or(Errno::INVAL)?;
    let pidfd = match pidfd_open(pid, PidfdFlags::empty()) {
        // The last two mean that the id now belongs to a thread of some other process.
        Err(Errno::SRCH | Errno::INVAL | Errno::NOENT) => return Ok(None),
        pidfd => pidfd?,
    };
    let started = pid_in_proc(&pidfd).and_then(|pid| start_time(&pid));
    // Asked last: if it still runs, then the start time was its own.
    if has_exited(&pidfd)? {
        return Ok(None);
    }
    let started = started.ok_or_else(|| io::Error::other("/proc does not show it"))?;
    Ok((started == process.started).then_some(pidfd))
}

/// /proc may have been mounted for another PID namespace than ours.
fn pid_in_proc(pidfd: &OwnedFd) -> Option<String> {
    let info = fs::read_to_string(format!("/proc/self/fdinfo/{}", pidfd.as_raw_fd())).ok()?;
    Some(info.lines().find_map(|line| line.strip_prefix("Pid:"))?.trim().to_owned())
}

fn has_exited(pidfd: &OwnedFd) -> io::Result<bool> {
    let ask = || poll(&mut [PollFd::new(pidfd, PollFlags::IN)], Some(&Timespec::default()));
    Ok(rustix::io::retry_on_intr(ask)? > 0)
}
