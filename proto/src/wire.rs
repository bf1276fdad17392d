//! What travels on a connection to a replica. The transport's preamble carries its version.

use std::ops::Deref;
use std::sync::Arc;

use bytes::Bytes;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::bounded::{at_most, maybe_at_most};
use crate::cluster::{CopyId, MAX_MEMBERS, MAX_UNFENCED, Member, MirrorId, ReplicaId};
use crate::codec::Version;
use crate::io::{DiskOp, RequestId};
use crate::log::{Entry, Piece};
use crate::protocol::{Message, Seq};
use crate::settings::{DiskFormat, DiskMode, Mode, Processor, Protocol};
use crate::spec::{DiskSpec, MAX_DISKS, MAX_NICS, MachineSpec, Model};

/// The most page hashes in one [`Damage`], which must fit a frame.
pub const MAX_DAMAGE_HASHES: usize = 1 << 18;
/// How many blocks one [`Mirror::Hashes`] covers.
pub const HASHED_BLOCKS_A_FRAME: u64 = 64;
/// How many blocks one [`Mirror::Survey`] covers.
pub const SURVEYED_BLOCKS_A_FRAME: u64 = HASHED_BLOCKS_A_FRAME * HASHED_BLOCKS_A_FRAME;
/// Stands for contents that nobody has hashed, and equals nothing.
pub const UNKNOWN_HASH: u128 = 0;
/// The most console bytes that either side sends beyond those acknowledged.
pub const CONSOLE_WINDOW: u64 = 64 << 10;
/// The most lines in one [`Frame::Troubles`].
pub const MAX_TROUBLES: usize = 16;

/// The first frame from whoever dialled.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Hello {
    /// Answered by a [`Welcome`].
    Join { member: Member, machine_model: u32 },
    /// A backup follows its machine to a new primary. [`Frame`]s follow.
    Resume { id: ReplicaId, machine: u64 },
    /// [`ToConsole`] and [`FromConsole`] follow. `from` is the first byte that the client lacks.
    /// A `lasting` client lives as long as the replica does, so its silence is only a pause.
    Console { session: u64, from: u64, lasting: bool },
    /// Answered by an [`Answer`]. Since version 2.
    Order(Order),
    /// A backup adds a path to its link. [`Frame`]s follow. Since version 2.
    Path { id: ReplicaId, machine: u64 },
    /// A backup opens a connection for heartbeats alone. Since version 2.
    Pulse { id: ReplicaId, machine: u64 },
}

/// An operator's command, from another host than the primary's.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Order {
    Switchover,
    /// `disk` counts from 0.
    Resize {
        disk: u8,
        bytes: u64,
    },
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Answer {
    Done,
    Failed(String),
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Welcome {
    /// Answered by a [`Verdict`].
    Offer(Box<Offer>),
    /// This replica is not the primary now. These are the members that it knows of.
    Elsewhere(#[serde(deserialize_with = "at_most::<MAX_MEMBERS, _, _>")] Vec<String>),
    Refused(String),
    /// The machine speaks this older version of the protocol: dial again with it.
    Redial(u32),
    /// This process runs no machine, and is looking for a primary too. It lists the replicas in its
    /// machine's record that it knows to be gone from its own host.
    Idle(
        #[serde(deserialize_with = "at_most::<{ MAX_MEMBERS + MAX_UNFENCED }, _, _>")]
        Vec<ReplicaId>,
    ),
}

impl Welcome {
    /// The answer to a joiner that dialled with `version` and makes the model `offered`, unless
    /// both are those of a machine of `model`.
    pub fn for_other_model(model: Model, version: Version, offered: u32) -> Option<Self> {
        let number = model.number();
        if version > model.version() {
            Some(Self::Redial(model.version().number()))
        } else if version < model.version() {
            Some(Self::Refused(format!(
                "its machine has model {number}, and this build makes model {offered}; upgrade \
                 the backup's build, or start the machine with --machine-model {offered}"
            )))
        } else if offered != number {
            Some(Self::Refused(format!(
                "its machine has model {number}, and this build makes model {offered}; run builds \
                 with the same model"
            )))
        } else {
            None
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Verdict {
    /// [`Frame`]s follow.
    Accept {
        #[serde(deserialize_with = "at_most::<MAX_DISKS, _, _>")]
        copies: Vec<CopyId>,
    },
    Decline(String),
}

/// All about a machine that does not depend on its host.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Description {
    /// Random, and the same on all replicas of one run of the machine.
    pub id: u64,
    pub spec: MachineSpec,
    pub processor: Processor,
    pub mode: Mode,
    pub protocol: Protocol,
    /// Outputs wait until the backups have reproduced them.
    pub verified: bool,
    /// The guest is the built-in one.
    pub built_in: bool,
    /// One for each of the spec's disks.
    #[serde(deserialize_with = "at_most::<MAX_DISKS, _, _>")]
    pub disk_modes: Vec<DiskMode>,
    /// The contents of the spec's last disk, if that is a cloud-init seed. No host has it in a file.
    pub seed: Option<Bytes>,
}

impl Description {
    /// The disks that each host opens from its own files.
    pub fn file_disks(&self) -> &[DiskSpec] {
        let disks = &self.spec.disks;
        &disks[..disks.len().saturating_sub(self.seed.is_some().into())]
    }
}

/// One of the primary's disk files.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct DiskFile {
    /// As bytes, since a path need not be text.
    pub path: Vec<u8>,
    pub format: DiskFormat,
    /// The operator lets the image name other files.
    pub backing: bool,
}

/// A machine, and the primary's own settings, which a joiner may take as its defaults.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Offer {
    pub description: Description,
    pub primary: ReplicaId,
    pub name: String,
    pub arbiter: String,
    pub timeout_micros: u64,
    #[serde(deserialize_with = "at_most::<MAX_DISKS, _, _>")]
    pub disk_files: Vec<DiskFile>,
    /// One for each mirrored disk.
    #[serde(deserialize_with = "at_most::<MAX_DISKS, _, _>")]
    pub mirrors: Vec<MirrorId>,
    #[serde(deserialize_with = "at_most::<MAX_NICS, _, _>")]
    pub ports: Vec<Port>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Port {
    Tap(String),
    Socket(Vec<u8>),
}

/// Between two replicas.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Frame {
    Protocol(Message<SharedEntry>),
    Transfer(Transfer),
    Mirror(Mirror),
    Damage {
        damage: Damage,
        /// The entry that the backup could not reproduce. Version 1 does not say.
        seq: Option<Seq>,
    },
    /// To the primary: all that now fails on this backup's host, in words. Since version 2.
    Troubles(#[serde(deserialize_with = "at_most::<MAX_TROUBLES, _, _>")] Vec<String>),
    /// Since version 2.
    Link(LinkControl),
}

/// What the two ends of a link say about the link itself.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum LinkControl {
    /// To a backup: where this link was dialled, and the primary's address on another network.
    Routes { in_use: String, other: Option<String> },
    /// The number of the next frame on this path. Every path of a link carries every later frame.
    Numbered(u64),
    /// From a joiner: the most bytes a second that it wants.
    Bandwidth(u64),
}

/// A whole machine, piece by piece: to a joiner, or in a file.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Transfer {
    /// The next part of the boot image's kernel.
    Kernel(Bytes),
    Initramfs(Bytes),
    Cmdline(String),
    /// A page may come again; the last copy counts.
    Piece(Piece),
    Progress {
        copied_bytes: u64,
        total_bytes: u64,
    },
    Commit,
    /// The next part of the firmware's code. Since model 2.
    Firmware(Bytes),
    /// The next part of the firmware's first variable store. Since model 2.
    FirmwareVariables(Bytes),
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Mirror {
    /// To a backup: do this to your copy. With a `request`, answer `Done`.
    Apply {
        request: Option<RequestId>,
        disk: u8,
        op: DiskOp,
    },
    Done(RequestId),
    /// To a joiner: finish all that came before, and answer `Hashes` for these blocks.
    Compare {
        disk: u8,
        first_block: u64,
        blocks: u64,
    },
    Hashes(
        #[serde(deserialize_with = "at_most::<{ HASHED_BLOCKS_A_FRAME as usize }, _, _>")]
        Vec<u128>,
    ),
    /// To a joiner: as `Compare`, with one hash for each of the next runs of
    /// [`HASHED_BLOCKS_A_FRAME`] blocks. Nothing is read: a run whose hash is not known has
    /// [`UNKNOWN_HASH`]. Since version 2.
    Survey {
        disk: u8,
        first_block: u64,
    },
    /// To a backup: read this from your copy too, and keep it for the entry that completes the
    /// request. Since version 2.
    Read {
        request: RequestId,
        disk: u8,
        offset: u64,
        length: u32,
    },
    /// The answer to `Read`: the data's XXH3-128. If the primary has read the same, that entry has
    /// empty data in its place.
    HasRead {
        request: RequestId,
        hash: u128,
    },
}

/// A backup asks for a repair.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Damage {
    pub cause: String,
    /// Each page that it has changed, with its hash; `None` if they are too many.
    #[serde(deserialize_with = "maybe_at_most::<MAX_DAMAGE_HASHES, _, _>")]
    pub hashes: Option<Vec<(u32, u64)>>,
}

/// From a console client. It sends one at least every second.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum ToConsole {
    /// The client has every byte before this offset.
    Shown(u64),
    Keys {
        offset: u64,
        bytes: Bytes,
    },
}

/// To a console client.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum FromConsole {
    /// The members' addresses. Sent when they change, and as a heartbeat.
    Members(#[serde(deserialize_with = "at_most::<MAX_MEMBERS, _, _>")] Vec<String>),
    /// This replica takes keys from now on.
    Live,
    Output {
        offset: u64,
        bytes: Bytes,
    },
    /// The client's keys before this offset have reached the guest on every replica.
    Typed(u64),
    /// The machine has ended, and all of its output has been sent.
    End,
    /// The id of this run of the machine, to which offsets belong. Sent first.
    Machine(u64),
}

/// An entry that goes to several backups without being copied.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct SharedEntry(Arc<Entry>);

impl From<Entry> for SharedEntry {
    fn from(entry: Entry) -> Self {
        Self(Arc::new(entry))
    }
}

impl Deref for SharedEntry {
    type Target = Entry;

    fn deref(&self) -> &Entry {
        &self.0
    }
}

impl Serialize for SharedEntry {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.0.serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for SharedEntry {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Entry::deserialize(deserializer).map(Self::from)
    }
}
