//! What a node knows of its machine and its host, and its time limits.

use std::time::Duration;

use proto::io::DiskOp;

use crate::strategy::Strategy;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct NodeConfig {
    /// The id of this run of the machine.
    pub machine: u64,
    pub strategy: Strategy,
    pub memory_bytes: u64,
    pub disks: Vec<DiskConfig>,
    /// The unit in which mirrors are compared.
    pub block_bytes: u64,
    /// A read of a mirror this long is also made on each backup's copy, and stays off the link.
    pub min_local_read: u32,
    /// Whether the machine is of model 2 or later. Its backups then answer `Mirror::Survey` and
    /// `Mirror::Read`, and its snapshots may hold outstanding disk requests.
    pub is_past_v1: bool,
    /// Whether backups may join. A machine that runs alone has no arbiter.
    pub has_arbiter: bool,
    pub has_fence_command: bool,
    /// Whether the guest shuts down when its power button is pressed.
    pub has_power_button: bool,
    /// The session number of this process's own console, if it has one.
    pub local_console: Option<u64>,
    pub protocol: replication::Config,
    pub limits: Limits,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct DiskConfig {
    pub bytes: u64,
    pub kind: DiskKind,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum DiskKind {
    /// Every host reaches the same storage, and the guest may write to it.
    Shared,
    /// Every host has the same contents, and nobody changes them.
    ReadOnly,
    /// Each host has its own copy.
    Mirror,
}

impl NodeConfig {
    pub(crate) fn is_mirror(&self, disk: u8) -> bool {
        self.disks.get(usize::from(disk)).is_some_and(|disk| disk.kind == DiskKind::Mirror)
    }

    /// The indexes of the mirrored disks.
    pub(crate) fn mirrors(&self) -> impl Iterator<Item = u8> {
        (0..self.disks.len() as u8).filter(|&disk| self.is_mirror(disk))
    }

    /// Whether every copy of `disk` must perform `op`.
    pub(crate) fn is_mirrored(&self, disk: u8, op: &DiskOp) -> bool {
        self.is_mirror(disk) && !matches!(op, DiskOp::Read { .. })
    }

    /// Whether a former primary could still damage a disk, unless it is fenced.
    pub(crate) fn needs_fence(&self) -> bool {
        self.disks.iter().any(|disk| disk.kind == DiskKind::Shared)
    }

    /// The most log that one replica holds for another: room for a joiner's lag, beside a whole
    /// checkpoint and a repair behind it.
    pub fn max_backlog_bytes(&self) -> u64 {
        2 * self.memory_bytes + (1 << 30)
    }
}

/// How long a node waits for things. Safety depends on none of these.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Limits {
    /// Between rounds of routine work, give or take a fifth.
    pub tick: Duration,
    /// For a backup's copy to take a write that this host has finished, and for a joiner's copy.
    /// The protocol's timeout applies instead if it is longer.
    pub mirror: Duration,
    pub joiner_mirror: Duration,
    /// For a backup to read from its copy what this host has read already. It is then sent the data.
    pub reader: Duration,
    /// Before a backup that took longer is asked to read again. It doubles while that goes on.
    pub reader_rest: Duration,
    /// A disk that completes no request for this long counts as failing.
    pub hung: Duration,
    /// A back end that has failed for this long is taken to be lost for good.
    pub lost: Duration,
    /// For each step of a state copy.
    pub copy: Duration,
    /// For the disk requests and outputs of a paused guest.
    pub drain: Duration,
    /// For consoles at a handover. They can fetch the rest from the next primary.
    pub handover_console: Duration,
    /// For consoles when the machine was told to stop, beyond the guest's own grace.
    pub stop_console: Duration,
    /// For an orderly end, beyond the guest's grace. The replica then ends as if it had failed.
    pub stop: Duration,
    /// The same after a second signal.
    pub hurried_stop: Duration,
    /// Between presses of the power button, which a guest may ignore while it is busy.
    pub power_button: Duration,
    /// Before a failed fence, lock, stamp or handover is tried again.
    pub retry: Duration,
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            tick: Duration::from_millis(100),
            mirror: Duration::from_secs(10),
            joiner_mirror: Duration::from_secs(2),
            reader: Duration::from_millis(5),
            reader_rest: Duration::from_millis(50),
            hung: Duration::from_secs(30),
            lost: Duration::from_secs(15),
            copy: Duration::from_secs(30),
            drain: Duration::from_secs(30),
            handover_console: Duration::from_millis(100),
            stop_console: Duration::from_secs(5),
            stop: Duration::from_secs(60),
            hurried_stop: Duration::from_secs(10),
            power_button: Duration::from_secs(5),
            retry: Duration::from_secs(1),
        }
    }
}
