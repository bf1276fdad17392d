//! What a node tells its operator. The runtime words each one, and publishes it as an event.

use std::time::Duration;

use proto::cluster::Member;
use replication::{AttachError, ProtocolError, Reason};

use crate::effect::Refusal;
use crate::event::Backend;
use crate::runner::GuestFailure;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Notice {
    /// The guest is about to run its first instruction.
    Started,
    Joining {
        copied_bytes: u64,
        total_bytes: u64,
    },
    JoinFailed {
        joiner: Member,
        failure: JoinFailure,
    },
    /// `join` is absent for a backup that came from the previous primary.
    Protected {
        backup: Member,
        backups: usize,
        join: Option<JoinCost>,
    },
    BackupLost {
        backup: Member,
        loss: Loss,
        backups: usize,
    },
    /// Without a loss, no backup has joined yet.
    Unprotected(Option<Loss>),
    PeerBrokeProtocol(PeerError),

    PrimaryLost(Reason),
    FollowingNewPrimary(Member),
    /// This backup leaves, since it could win a takeover and never finish it.
    CannotFence(Member),
    Takeover {
        uncertain: usize,
        reissued: usize,
        took: Duration,
        planned: bool,
        generation: u64,
    },
    SwitchoverFailed(Refusal),

    Diverged {
        what: String,
        epoch: u64,
    },
    /// This primary, or one of its backups, differed from the majority in `what`.
    Outvoted {
        is_primary: bool,
        what: String,
    },
    Repaired {
        cause: String,
        pages: usize,
    },
    FellBack {
        reason: String,
    },
    FallbackEnded,
    Inexact {
        cause: String,
    },

    BackendFailing {
        backend: Backend,
        error: String,
    },
    BackendRecovered(Backend),
    /// The machine is being handed over because of this back end.
    BackendLost {
        backend: Backend,
        error: String,
    },
    /// The guest runs, and the node keeps trying to become the writer of its disks.
    DisksNotLocked(String),

    Rebooted,
    GuestFailed(GuestFailure),
    /// The guest's grace has run out.
    Halting,
    /// The machine should end, and its outputs or disk requests are still held.
    CannotEndYet,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct JoinCost {
    /// How long the guest stood still.
    pub pause: Duration,
    pub took: Duration,
    /// Blocks of mirrored disks that differed and were copied.
    pub mirror_bytes: u64,
}

/// Why a primary gave up on a backup.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, thiserror::Error)]
pub enum Loss {
    #[error("{0}")]
    Protocol(Reason),
    #[error("its copy of a mirrored disk takes no writes; check that disk and its free space")]
    MirrorFailed,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, thiserror::Error)]
pub enum JoinFailure {
    /// The words of the joiner, of its link or of this host's disk.
    #[error("{0}")]
    Reported(String),
    #[error("the joiner is stuck")]
    Stuck,
    #[error("it has another number of mirrored disks")]
    OtherMirrors,
    #[error(transparent)]
    Peer(#[from] PeerError),
    #[error(transparent)]
    Attach(#[from] AttachError),
    #[error(transparent)]
    Lost(#[from] Loss),
}

/// A peer sent what no correct replica sends.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, thiserror::Error)]
pub enum PeerError {
    #[error(transparent)]
    Protocol(#[from] ProtocolError),
    #[error("a message does not fit its sender's role")]
    WrongRole,
    #[error("hashes came out of turn")]
    UnwantedHashes,
    #[error("the primary is over {} MiB of log ahead", .limit >> 20)]
    Backlog { limit: u64 },
    #[error("the primary sends writes without waiting for them")]
    TooManyWrites,
    #[error("the primary sent a write that does not fit a mirrored disk")]
    BadWrite,
    #[error("the primary left out data that this backup has not read")]
    MissingRead,
}
