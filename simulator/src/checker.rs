//! The checker. It knows nothing of the protocol: it sees what leaves the gates, and the disk.

use std::collections::BTreeMap;
use std::ops::AddAssign;

use replication::{ProtocolError, Seq};

use crate::NodeId;
use crate::guest::{Block, Word};

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Violation {
    /// Two primaries each released outputs of their own for the same stretch of the log.
    TwoLive(NodeId, NodeId),
    ReleasedBeforeLive(NodeId),
    /// A word differs from one already printed, or does not follow from it.
    Contradiction {
        offset: usize,
    },
    /// A word was never printed.
    LostOutput {
        offset: usize,
    },
    /// The disk does not hold a write that the guest has told a client about.
    LostWrite {
        version: u64,
    },
    /// A write of this former primary landed after a later one had released outputs.
    Unfenced(NodeId),
    /// A backup differs from its primary, and no fault was injected into it.
    Diverged(NodeId),
    /// One correct replica refused another's message.
    Refused(NodeId, ProtocolError),
    /// The faults stopped, and the machine did not get as far as this.
    NoRecovery(&'static str),
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Checker {
    console: Vec<u64>,
    promised: Block,
    /// For each primary, the entry after which it went live, and the last that it has cleared.
    cleared: BTreeMap<NodeId, (Seq, Seq)>,
    pub violation: Option<Violation>,
}

impl Checker {
    pub fn report(&mut self, violation: Violation) {
        self.violation.get_or_insert(violation);
    }

    pub fn words(&self) -> usize {
        self.console.len()
    }

    /// The last write that a client has been told about.
    pub fn promised(&self) -> Block {
        self.promised
    }

    /// `node`, which went live after entry `live_after`, released an output of entry `seq`.
    pub fn released(&mut self, node: NodeId, live_after: Option<Seq>, seq: Seq) {
        let Some(after) = live_after else {
            return self.report(Violation::ReleasedBeforeLive(node));
        };
        if seq <= after {
            return;
        }
        self.cleared.insert(node, (after, seq));
        let overlaps = |&(&other, &(start, end)): &(&NodeId, &(Seq, Seq))| {
            other != node && start < seq && after < end
        };
        if let Some((&other, _)) = self.cleared.iter().find(overlaps) {
            self.report(Violation::TwoLive(other, node));
        }
    }

    /// A word may be printed again, since its offset lets the reader drop the repeat.
    pub fn printed(&mut self, word: Word, disk: Block) {
        let Word { offset, value, previous, written } = word;
        if offset > self.console.len() {
            self.report(Violation::LostOutput { offset: self.console.len() });
        } else if let Some(&earlier) = self.console.get(offset) {
            if earlier != value {
                self.report(Violation::Contradiction { offset });
            }
        } else if self.console.last().is_some_and(|&last| last != previous) {
            self.report(Violation::Contradiction { offset });
        } else {
            self.console.push(value);
            self.promised = written;
            self.check_disk(disk);
        }
    }

    /// A write of `node` has reached the disk.
    pub fn landed(&mut self, node: NodeId, block: Block) {
        self.check_disk(block);
        let latest = self.cleared.iter().max_by_key(|(_, stretch)| *stretch);
        if latest.is_some_and(|(&primary, _)| primary != node) {
            self.report(Violation::Unfenced(node));
        }
    }

    fn check_disk(&mut self, disk: Block) {
        if disk.version <= self.promised.version && disk != self.promised {
            self.report(Violation::LostWrite { version: self.promised.version });
        }
    }
}

/// How often the interesting things happened, to show that a run of seeds reached them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Tally {
    pub events: u64,
    pub takeovers: u64,
    pub handovers: u64,
    /// Backups that followed a new primary with no state copy.
    pub resumes: u64,
    pub drops: u64,
    pub repairs: u64,
    /// Takeovers by a backup that was waiting for a repair.
    pub forks: u64,
    pub late_writes: u64,
    pub late_swaps: u64,
    /// Runs in which every replica able to go on was made to fail.
    pub machines_lost: u64,
}

impl AddAssign for Tally {
    fn add_assign(&mut self, other: Self) {
        self.events += other.events;
        self.takeovers += other.takeovers;
        self.handovers += other.handovers;
        self.resumes += other.resumes;
        self.drops += other.drops;
        self.repairs += other.repairs;
        self.forks += other.forks;
        self.late_writes += other.late_writes;
        self.late_swaps += other.late_swaps;
        self.machines_lost += other.machines_lost;
    }
}
