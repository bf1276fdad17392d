//! Makes two replicas change cores in turns, so that both get the same processor on average.
//!
//! A cloud host's cores change speed separately, as its other tenants come and go. A pair then
//! follows whichever is slower at the moment, and that loss would be charged to replication.

use std::fs;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::time::Duration;

use anyhow::{Context, Result, bail};
use rustix::process::Pid;
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};
use vmm::Error;

/// Within the lag that a backup is allowed, so that a slow turn does not hold up its primary.
const TURN: Duration = Duration::from_millis(20);

/// Takes up to two replicas. It lets go of them when dropped.
pub struct CoreSwap(Sender<Pid>);

impl CoreSwap {
    /// Uses the first two cores that this process may, and two threads of one core only if it must.
    pub fn start() -> Result<Self> {
        let allowed = sched_getaffinity(None).context("cannot list this host's cores")?;
        let cores: Vec<_> = (0..CpuSet::MAX_CPU).filter(|&core| allowed.is_set(core)).collect();
        let &[first, next, ..] = &cores[..] else {
            bail!(Error::Input("--swap-cores needs two cores".into()));
        };
        let second =
            cores.into_iter().find(|&core| siblings(core) != siblings(first)).unwrap_or(next);
        let (sender, receiver) = mpsc::channel();
        std::thread::Builder::new().spawn(move || swap([first, second], &receiver))?;
        Ok(Self(sender))
    }

    /// Moves the replica's vCPU thread from now on. One that has ended already is passed over.
    pub fn add(&self, replica: u32) {
        let tasks = fs::read_dir(format!("/proc/{replica}/task")).into_iter().flatten().flatten();
        for task in tasks {
            if fs::read(task.path().join("comm")).is_ok_and(|name| name == b"vcpu\n")
                && let Some(id) = task.file_name().to_str().and_then(|id| id.parse().ok())
                && let Some(thread) = Pid::from_raw(id)
            {
                self.0.send(thread).expect("the thread lasts as long as this does");
            }
        }
    }
}

fn siblings(core: usize) -> Option<Vec<u8>> {
    fs::read(format!("/sys/devices/system/cpu/cpu{core}/topology/thread_siblings_list")).ok()
}

fn swap(mut cores: [usize; 2], arrivals: &Receiver<Pid>) {
    let mut threads = Vec::new();
    loop {
        match arrivals.recv_timeout(TURN) {
            Ok(thread) => threads.push(Some(thread)),
            Err(RecvTimeoutError::Timeout) => cores.reverse(),
            Err(RecvTimeoutError::Disconnected) => return,
        }
        for (thread, core) in threads.iter_mut().zip(cores) {
            let mut only = CpuSet::new();
            only.set(core);
            // The id of a thread that has ended may come to name another.
            thread.take_if(|thread| sched_setaffinity(Some(*thread), &only).is_err());
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;
    use std::time::Instant;

    use super::*;

    #[test]
    fn a_vcpu_thread_is_held_to_each_core_in_turn() {
        let Ok(swap) = CoreSwap::start() else {
            return harness::testing::skip("it needs two cores");
        };
        let vcpu = move || {
            swap.add(std::process::id());
            let (started, mut seen) = (Instant::now(), BTreeSet::new());
            while seen.len() < 2 && started.elapsed() < Duration::from_secs(60) {
                let cores = sched_getaffinity(None).unwrap();
                let first = (0..CpuSet::MAX_CPU).find(|&core| cores.is_set(core));
                seen.extend(first.filter(|_| cores.count() == 1));
                std::thread::sleep(TURN / 4);
            }
            seen.len()
        };
        let thread = std::thread::Builder::new().name("vcpu".into()).spawn(vcpu).unwrap();
        assert_eq!(thread.join().unwrap(), 2);
    }
}
