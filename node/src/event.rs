//! What a node is told. Text in an event is only ever passed on to people.

use std::time::Duration;

use proto::cluster::{CopyId, Membership, ReplicaId};
use proto::io::{DiskResult, RequestId};
use proto::wire::{Frame, ToConsole};

use crate::console::ClientId;
use crate::mailbox::Report;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum NodeEvent {
    /// [`Node::deadline`](crate::Node::deadline) has come. `progress` advances while the runner is
    /// healthy, even when idle.
    Timeout {
        progress: u64,
    },
    Command(Command),
    Report(Report),
    /// The runner has stopped with an error.
    RunnerFailed(String),

    Frame {
        peer: ReplicaId,
        frame: Frame,
    },
    /// Part of a frame has come from this peer, or a heartbeat that travels beside its link.
    Heard(ReplicaId),
    /// The link broke, after all that it delivered.
    LinkLost {
        peer: ReplicaId,
        error: String,
    },
    /// Answers `Effect::Dial`.
    Dialed {
        peer: ReplicaId,
        is_up: bool,
    },
    /// A joiner's answer to its offer: its copies of the mirrored disks, or why it stays away. Once
    /// it has accepted, its connection is a link.
    Verdict {
        joiner: ReplicaId,
        outcome: Result<Vec<CopyId>, String>,
    },
    /// Answers `Effect::Copy`.
    Copy {
        joiner: ReplicaId,
        outcome: CopyOutcome,
    },
    /// Without a message, the connection has ended.
    Console {
        client: ClientId,
        message: Option<ToConsole>,
    },

    /// Answers `Effect::Disk`.
    Disk {
        ticket: Ticket,
        result: DiskResult,
    },
    /// Answers `Effect::Arbiter` with the record now stored.
    Arbiter(Result<Membership, String>),
    /// Answers `Effect::Fence`.
    Fenced {
        victim: ReplicaId,
        outcome: Result<(), String>,
    },
    /// Answers `Effect::LockDisks`.
    DisksLocked(Result<(), String>),
    /// Answers `Effect::StampCopies`.
    CopiesStamped(Result<(), String>),
    /// Answers `Effect::Probe`, for every disk and network port.
    Probed(Vec<Probe>),
    /// Answers `Effect::Snapshot`. A failure may come at any time, and the runtime tells its cause.
    Snapshot {
        command: CommandId,
        is_ok: bool,
    },
}

/// Names a command to whoever waits for its answer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct CommandId(pub u64);

/// `Effect::Refuse` answers a command that fails. `Effect::Finish` answers a switchover or a stop
/// that does not, the last `Effect::Snapshot` a snapshot, and `Effect::Done` the rest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Command {
    Switchover(CommandId),
    /// End the machine. The guest has `grace` to power off.
    Stop {
        id: CommandId,
        grace: Duration,
    },
    /// End this replica: a protected primary hands over, a backup leaves, and a lone primary stops
    /// the machine.
    Terminate {
        grace: Duration,
    },
    Snapshot {
        id: CommandId,
        then_stop: bool,
    },
    CancelSnapshot,
    /// Grow a writable disk. The caller has checked that this host's storage can.
    Resize {
        id: CommandId,
        disk: u8,
        bytes: u64,
    },
}

/// Says on whose behalf a disk operation runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Ticket {
    Guest(RequestId),
    /// A backup's copy does what this primary's did. With a `request`, the primary waits for it.
    Mirror {
        primary: ReplicaId,
        request: Option<RequestId>,
    },
    /// A backup reads from its copy what this primary reads from its own. It is tried once, and
    /// is `Uncertain` if that fails.
    LocalRead {
        primary: ReplicaId,
        request: RequestId,
        length: u32,
    },
    /// The flush before the machine ends.
    LastFlush,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum CopyOutcome {
    /// This host's hashes of the blocks.
    Hashed(Vec<u128>),
    /// Part of the task has left. It held this many bytes of the guest's memory.
    Progress(u64),
    /// All of the task has left this process.
    Sent,
    Failed(String),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Backend {
    Disk(u8),
    Port(u8),
    Arbiter,
    Fence,
    /// The files beside the copies of mirrored disks.
    Sidecars,
}

/// The state of a disk or a network port.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Probe {
    pub backend: Backend,
    pub failure: Option<Failure>,
    /// How long a disk has been working without completing any request.
    pub stalled: Duration,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Failure {
    pub error: String,
    /// The storage has no space left.
    pub is_full: bool,
    pub lasted: Duration,
}
