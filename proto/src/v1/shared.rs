//! The types that version 1 shares with the newest version, and which of their variants it has.
//!
//! A new variant goes last, so the older ones keep their bytes.

use crate::codec::{NotInV1, Versioned};
use crate::io::{DiskOp, DiskResult, Input};
use crate::log::{Batch, LogOp, Piece, Scope, State};
use crate::protocol::{Reason, ReleaseRule};
use crate::settings::{DiskMode, EngineKind, Mode, Processor, Protocol};
use crate::spec::{DiskBus, Unit};
use crate::wire::{Answer, FromConsole, Hello, Mirror, Port, ToConsole, Transfer, Verdict};

pub(super) trait Shared: Sized {
    /// Fails if the value holds a variant that version 1 lacks.
    fn check(&self) -> Result<(), NotInV1>;

    fn checked(self) -> Result<Self, NotInV1> {
        self.check().map(|()| self)
    }
}

/// For types that are wholly in version 1. A new variant makes the match incomplete, which does
/// not compile: the type then needs a `check` of its own.
macro_rules! unchanged {
    ($($type:ty: $variants:pat,)*) => {$(
        impl Shared for $type {
            fn check(&self) -> Result<(), NotInV1> {
                match self {
                    $variants => Ok(()),
                }
            }
        }
    )*};
}

unchanged! {
    DiskBus: Self::Scsi | Self::Blk,
    DiskMode: Self::Shared | Self::Mirror,
    DiskResult: Self::Done | Self::Data(_) | Self::Uncertain,
    FromConsole: Self::Members(_) | Self::Live | Self::Output { offset: _, bytes: _ }
        | Self::Typed(_) | Self::End | Self::Machine(_),
    Mode: Self::Lockstep | Self::Hybrid | Self::Checkpoint,
    Piece: Self::Pages(_) | Self::State(_),
    Port: Self::Tap(_) | Self::Socket(_),
    Processor: Self {
        engine: EngineKind::Translator | EngineKind::KvmStep | EngineKind::KvmPmu
            | EngineKind::KvmFree,
        unit: Unit::Instructions | Unit::ConditionalBranches | Unit::Uncounted,
        fingerprint: _,
    },
    Protocol: Self::Revised | Self::Original,
    Reason: Self::LinkLost | Self::Silent | Self::Stuck | Self::Diverged | Self::Left
        | Self::BrokeProtocol | Self::TooSlow | Self::Forked | Self::NoAddress | Self::NewPrimary
        | Self::Ended,
    Scope: Self::Checkpoint | Self::Whole | Self::Repair(_),
    State: Self { machine: _, monitor: _, console: _, console_offset: _ },
    ToConsole: Self::Shown(_) | Self::Keys { offset: _, bytes: _ },
    Verdict: Self::Accept { copies: _ } | Self::Decline(_),
}

/// For whole messages that have one layout in every version.
macro_rules! same_layout {
    ($($type:ty),*) => {$(
        impl Versioned for $type {
            type V1 = Self;

            fn to_v1(&self) -> Result<Self, NotInV1> {
                self.clone().checked()
            }

            fn from_v1(old: Self) -> Result<Self, NotInV1> {
                old.checked()
            }
        }
    )*};
}

same_layout!(Answer, FromConsole, Hello, State, ToConsole, Verdict);

impl Shared for Hello {
    fn check(&self) -> Result<(), NotInV1> {
        match self {
            Self::Join { member: _, machine_model: _ }
            | Self::Resume { id: _, machine: _ }
            | Self::Console { session: _, from: _, lasting: _ } => Ok(()),
            Self::Order(_) => Err(NotInV1("an order")),
            Self::Path { .. } | Self::Pulse { .. } => Err(NotInV1("a second connection")),
        }
    }
}

impl Shared for Answer {
    fn check(&self) -> Result<(), NotInV1> {
        Err(NotInV1("an answer to an order"))
    }
}

impl Shared for ReleaseRule {
    fn check(&self) -> Result<(), NotInV1> {
        match self {
            Self::Received | Self::Reproduced => Ok(()),
            Self::Majority => Err(NotInV1("voting")),
        }
    }
}

impl Shared for Batch {
    fn check(&self) -> Result<(), NotInV1> {
        let Self { records, digest: _ } = self;
        records.iter().try_for_each(Shared::check)
    }
}

impl Shared for LogOp {
    fn check(&self) -> Result<(), NotInV1> {
        match self {
            Self::Input(input) => input.check(),
            Self::Run { epochs: _ }
            | Self::Typed(_)
            | Self::Shown(_)
            | Self::Check { first_page: _, pages: _, memory: _, state: _ }
            | Self::Inexact { cause: _ }
            | Self::Suspect { cause: _ }
            | Self::Takeover => Ok(()),
            Self::Adopt { result: _ } => Err(NotInV1("voting")),
        }
    }
}

impl Shared for Input {
    fn check(&self) -> Result<(), NotInV1> {
        match self {
            Self::Disk { request: _, result } => result.check(),
            Self::Clock { nanos: _ }
            | Self::Console { offset: _, bytes: _ }
            | Self::Packet { nic: _, frame: _ }
            | Self::Entropy { bytes: _ }
            | Self::PowerButton => Ok(()),
            Self::DiskResized { disk: _, bytes: _ } => Err(NotInV1("resizing a disk")),
            Self::Restored { unix_nanos: _, generation_id: _ } => {
                Err(NotInV1("telling the guest of a restore"))
            }
        }
    }
}

impl Shared for DiskOp {
    fn check(&self) -> Result<(), NotInV1> {
        match self {
            Self::Read { offset: _, length: _ }
            | Self::Write { offset: _, data: _ }
            | Self::Flush => Ok(()),
            Self::Discard { offset: _, length: _ } => Err(NotInV1("discarding disk blocks")),
            Self::WriteZeroes { offset: _, length: _, unmap: _ } => {
                Err(NotInV1("zeroing disk blocks"))
            }
            Self::Grow { bytes: _ } => Err(NotInV1("resizing a disk")),
        }
    }
}

impl Shared for Mirror {
    fn check(&self) -> Result<(), NotInV1> {
        match self {
            Self::Apply { request: _, disk: _, op } => op.check(),
            Self::Done(_) | Self::Compare { disk: _, first_block: _, blocks: _ } => Ok(()),
            Self::Hashes(_) => Ok(()),
            Self::Survey { disk: _, first_block: _ } => Err(NotInV1("surveying a mirror")),
            Self::Read { .. } | Self::HasRead { .. } => Err(NotInV1("reading a backup's copy")),
        }
    }
}

impl Shared for Transfer {
    fn check(&self) -> Result<(), NotInV1> {
        match self {
            Self::Piece(piece) => piece.check(),
            Self::Kernel(_)
            | Self::Initramfs(_)
            | Self::Cmdline(_)
            | Self::Progress { copied_bytes: _, total_bytes: _ }
            | Self::Commit => Ok(()),
            Self::Firmware(_) | Self::FirmwareVariables(_) => Err(NotInV1("--firmware")),
        }
    }
}
