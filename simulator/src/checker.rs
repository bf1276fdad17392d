//! The checker. It knows nothing of the protocol: it sees what leaves the gates, and the disks.

use std::collections::BTreeMap;
use std::ops::AddAssign;

use node::PeerError;
use replication::Seq;

use crate::guest::{Blocks, Word};
use crate::{NodeId, SeatId};

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Violation {
    /// Two primaries each released outputs of their own for the same stretch of the log.
    TwoLive(NodeId, NodeId),
    /// This node booted the guest anew, although the machine could have gone on.
    SecondMachine(NodeId),
    ReleasedBeforeLive(NodeId),
    /// A word differs from one already sent, or does not follow from it.
    Contradiction {
        offset: usize,
    },
    /// A word comes from one corrupt replica, although two others were sound.
    CorruptOutput {
        offset: usize,
    },
    /// A word comes from a guest that has read what it did not write.
    WrongRead {
        offset: usize,
    },
    /// A word was never sent.
    LostOutput {
        offset: usize,
    },
    /// The console's output has a gap or differs from an earlier one, or a key was lost or repeated.
    Console {
        offset: usize,
    },
    /// The shared disk, or this seat's current copy, lacks a write that a client has been told of.
    LostWrite(Option<SeatId>),
    /// A current copy is smaller than the guest believes.
    ShortDisk(SeatId),
    /// A write of this former primary landed after a later one had released outputs.
    Unfenced(NodeId),
    /// A snapshot's memory, registers and disk are not from one moment.
    TornSnapshot(NodeId),
    /// A backup differs from its primary, and no fault was injected into it.
    Diverged(NodeId),
    /// This node's guest has registers from one state and memory from another.
    TornState(NodeId),
    /// The guest refused an input, or could not go on.
    GuestFailed(NodeId, String),
    /// One correct replica refused another's message.
    Refused(NodeId, PeerError),
    /// The faults stopped, and the machine did not get as far as this.
    NoRecovery(&'static str),
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Checker {
    /// The latest run of the machine. The outputs of earlier ones are ignored.
    pub run: u64,
    words: Vec<u64>,
    /// What clients have been told of: the writes that completed, and those that were flushed too.
    pub written: Blocks,
    pub flushed: Blocks,
    pub disk_bytes: u64,
    /// For each primary, the entry after which it went live, and the last that it has cleared.
    cleared: BTreeMap<NodeId, (Seq, Seq)>,
    pub violation: Option<Violation>,
}

/// Whether `disk` has each of the `promised` blocks, or a later version.
pub fn holds(disk: &Blocks, promised: &Blocks) -> bool {
    disk.iter()
        .zip(promised)
        .all(|(has, promised)| has == promised || has.version > promised.version)
}

fn raise(known: &mut Blocks, news: &Blocks) {
    for (known, new) in
        known.iter_mut().zip(news).filter(|(known, new)| new.version > known.version)
    {
        *known = *new;
    }
}

impl Checker {
    /// A checker that holds the runs after this one to none of its promises.
    pub fn after_run(run: u64) -> Self {
        Self { run, ..Self::default() }
    }

    pub fn report(&mut self, violation: Violation) {
        self.violation.get_or_insert(violation);
    }

    pub fn words(&self) -> usize {
        self.words.len()
    }

    /// The guest boots anew. Only flushed writes must have outlasted the last run.
    pub fn begin_run(&mut self, run: u64) {
        (self.run, self.written) = (run, self.flushed);
        self.words.clear();
        self.cleared.clear();
    }

    /// `node`, which went live after entry `live_after`, released the outputs up to entry `seq`.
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

    /// A word may be sent again, since its offset lets the reader drop the repeat.
    pub fn sent(&mut self, word: Word) {
        let Word { offset, value, previous, written, flushed, disk_bytes, .. } = word;
        if word.is_corrupt {
            self.report(Violation::CorruptOutput { offset });
        } else if word.has_misread {
            self.report(Violation::WrongRead { offset });
        } else if offset > self.words.len() {
            self.report(Violation::LostOutput { offset: self.words.len() });
        } else if let Some(&earlier) = self.words.get(offset) {
            if earlier != value {
                self.report(Violation::Contradiction { offset });
            }
        } else if self.words.last().is_some_and(|&last| last != previous) {
            self.report(Violation::Contradiction { offset });
        } else {
            self.words.push(value);
            raise(&mut self.written, &written);
            raise(&mut self.flushed, &flushed);
            self.disk_bytes = disk_bytes;
        }
    }

    /// A write of `node` has reached the shared disk.
    pub fn landed(&mut self, node: NodeId) {
        let latest = self.cleared.iter().max_by_key(|(_, stretch)| *stretch);
        if latest.is_some_and(|(&primary, _)| primary != node) {
            self.report(Violation::Unfenced(node));
        }
    }
}

macro_rules! tally {
    ($($(#[$doc:meta])* $name:ident),* $(,)?) => {
        /// How often the interesting things happened, to show that a run of seeds reached them.
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
        pub struct Tally {
            $($(#[$doc])* pub $name: u64,)*
        }

        impl Tally {
            pub fn counts(&self) -> Vec<(&'static str, u64)> {
                vec![$((stringify!($name), self.$name)),*]
            }
        }

        impl AddAssign for Tally {
            fn add_assign(&mut self, other: Self) {
                $(self.$name += other.$name;)*
            }
        }
    };
}

tally! {
    events,
    joins,
    /// Blocks of mirrored disks that a join copied.
    resynced_blocks,
    surveys,
    /// Reads that were submitted while their entry was still on its way to a backup.
    early_reads,
    /// Entries from which a read was left out, since the backup had made it too.
    local_reads,
    refused_joins,
    takeovers,
    handovers,
    /// Handovers whose successor failed, so that the primary took the machine back.
    reclaims,
    /// Handovers and exits because a disk was lost.
    evacuations,
    /// Backups that followed a new primary with no state copy.
    resumes,
    drops,
    /// Backups that were dropped because their copies took no writes.
    mirror_drops,
    repairs,
    outvoted_primaries,
    outvoted_backups,
    fallbacks,
    returns_to_lockstep,
    /// Takeovers by a backup that was waiting for a repair.
    forks,
    snapshots,
    resizes,
    /// Runs of the machine after the first.
    restarts,
    /// Decisions to start with no operator, on the word of other hosts.
    unattended_starts,
    /// Decisions to start by fencing a host that stays away.
    fenced_starts,
    refused_starts,
    lost_records,
    late_writes,
    late_swaps,
    /// Storms in which every replica able to go on was made to fail.
    machines_lost,
}
