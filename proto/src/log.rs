//! What a primary streams to its backups: batches of the epoch log, and copies of its state.

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use crate::bounded::at_most;
use crate::cluster::ReplicaId;
use crate::io::Input;

/// The most pages in one [`Pages`].
pub const MAX_PAGES_A_PIECE: usize = 256;
/// The most bytes in one part of a kernel image or of a saved state.
pub const MAX_PART_BYTES: usize = 1 << 20;
/// The largest [`State`], encoded.
pub const MAX_STATE_BYTES: usize = 64 << 20;
/// The most pages that one [`LogOp::Check`] covers.
pub const MAX_CHECKED_PAGES: u32 = 2048;
/// The most epochs in one [`Batch`].
pub const MAX_BATCH_EPOCHS: u64 = 1 << 20;
/// The most records in one [`Batch`]. A primary ships a batch at half of this.
pub const MAX_BATCH_RECORDS: usize = 1 << 16;
/// The most parts of the state that one [`LogOp::Check`] names.
pub const MAX_CHECKED_PARTS: usize = 256;
/// The most packets that one [`Entry::Commit`] carries.
pub const MAX_HELD_PACKETS: usize = 2048;
/// The most bytes in those packets together, since a commit must fit one message.
pub const MAX_HELD_BYTES: usize = 3 << 20;
/// How many console clients' input positions are remembered.
pub const MAX_INPUT_CURSORS: usize = 16;

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Entry {
    Batch(Batch),
    /// Opens a state copy. Its pieces take effect together at the commit, or not at all.
    Begin(Scope),
    Piece(Piece),
    /// `held` are the packets that had not left the gate when the state was taken.
    Commit {
        #[serde(deserialize_with = "at_most::<MAX_HELD_PACKETS, _, _>")]
        held: Vec<HeldPacket>,
    },
}

/// Which pages a state copy holds, and so who may apply it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Scope {
    /// Those changed since the last checkpoint.
    Checkpoint,
    /// All that were ever written; the others are zero.
    Whole,
    /// Those in which this backup may differ. Other backups pass it by.
    Repair(ReplicaId),
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Batch {
    #[serde(deserialize_with = "at_most::<MAX_BATCH_RECORDS, _, _>")]
    pub records: Vec<LogOp>,
    /// The machine's chained digest after the last record.
    pub digest: u64,
}

/// One thing that the primary did. A backup does the same things in the same order.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum LogOp {
    /// This many epochs ended, with no input between them (the paper's end marks).
    Run {
        epochs: u64,
    },
    Input(Input),
    /// The guest has been given a console client's input up to this offset.
    Typed(InputCursor),
    Shown(OutputCursor),
    /// One step of the rolling comparison: a hash of some pages, and one of each part of the state.
    Check {
        first_page: u32,
        pages: u32,
        memory: u64,
        #[serde(deserialize_with = "at_most::<MAX_CHECKED_PARTS, _, _>")]
        state: Vec<u16>,
    },
    /// The primary ran an epoch that no backup can reproduce.
    Inexact {
        cause: String,
    },
    /// If the digests differ soon, this is the likely cause.
    Suspect {
        cause: String,
    },
    Takeover,
    /// The primary before this one was outvoted. The log goes on from the state of the backups whose
    /// ballot had this result. Since version 2.
    Adopt {
        result: u64,
    },
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Piece {
    Pages(Pages),
    /// The next part of an encoded [`State`].
    State(Bytes),
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Pages {
    #[serde(deserialize_with = "at_most::<MAX_PAGES_A_PIECE, _, _>")]
    pub zero: Vec<u32>,
    #[serde(deserialize_with = "at_most::<MAX_PAGES_A_PIECE, _, _>")]
    pub numbers: Vec<u32>,
    /// The contents of `numbers`, in order: one LZ4 block if `compressed`.
    pub data: Bytes,
    pub compressed: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Packet {
    pub nic: u8,
    pub frame: Bytes,
}

/// A packet that waits at the gate.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct HeldPacket {
    /// How many entries before the commit the packet was sent. Always 0 in version 1.
    pub age: u64,
    pub packet: Packet,
}

/// All of a replica's state but its memory.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct State {
    /// The processor and the devices, in the format of the machine model.
    pub machine: Bytes,
    pub monitor: MonitorState,
    /// The console's latest output, which starts at `console_offset`.
    pub console: Bytes,
    pub console_offset: u64,
}

/// What the monitor replicates for itself. The guest sees none of it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct MonitorState {
    /// The latest to type comes last.
    #[serde(deserialize_with = "at_most::<MAX_INPUT_CURSORS, _, _>")]
    pub input_cursors: Vec<InputCursor>,
    pub shown: OutputCursor,
    pub takeovers: u64,
    /// Lockstep was given up for checkpoints.
    pub fell_back: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct InputCursor {
    pub session: u64,
    pub through: u64,
}

/// How far the console's readers have come.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct OutputCursor {
    /// Every reader has every byte before this.
    pub offset: u64,
    /// One of them is on the network, and will look for the next primary.
    pub followed: bool,
}

impl Entry {
    /// Roughly the bytes that it takes, in memory and on the wire.
    pub fn weight(&self) -> usize {
        const OVERHEAD: usize = 32;
        OVERHEAD
            + match self {
                Self::Batch(batch) => batch.records.iter().map(LogOp::weight).sum(),
                Self::Begin(_) => 0,
                Self::Piece(piece) => piece.weight(),
                Self::Commit { held } => {
                    held.iter().map(|held| size_of::<HeldPacket>() + held.packet.frame.len()).sum()
                }
            }
    }
}

impl LogOp {
    pub fn weight(&self) -> usize {
        size_of::<Self>()
            + match self {
                Self::Input(input) => input.bytes(),
                Self::Check { state, .. } => size_of_val(state.as_slice()),
                Self::Inexact { cause } | Self::Suspect { cause } => cause.len(),
                _ => 0,
            }
    }
}

impl Piece {
    pub fn weight(&self) -> usize {
        match self {
            Self::Pages(pages) => pages.data.len() + 4 * (pages.zero.len() + pages.numbers.len()),
            Self::State(part) => part.len(),
        }
    }
}

impl MonitorState {
    /// How much of a console client's input the guest has been given, if that client is known.
    pub fn typed(&self, session: u64) -> Option<u64> {
        self.input_cursors
            .iter()
            .find(|cursor| cursor.session == session)
            .map(|cursor| cursor.through)
    }

    pub fn note_typed(&mut self, cursor: InputCursor) {
        self.input_cursors.retain(|other| other.session != cursor.session);
        let excess = (self.input_cursors.len() + 1).saturating_sub(MAX_INPUT_CURSORS);
        self.input_cursors.drain(..excess);
        self.input_cursors.push(cursor);
    }
}
