//! Performs the disk requests that have been released, on this host and on every mirror.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use proto::cluster::ReplicaId;
use proto::io::{DiskOp, DiskRequest, DiskResult, RequestId};
use proto::wire::{Frame, Mirror};
use replication::Reason;

use super::Node;
use crate::effect::{Effect, Measurement};
use crate::event::{Backend, Ticket};
use crate::mailbox::{Arrival, Lead};
use crate::notice::{Loss, PeerError};
use crate::start::members;

/// Far more than a primary has outstanding.
const MAX_MIRROR_WRITES: usize = 4096;

/// A request whose result the guest has not been given yet.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
struct Pending {
    released_at: Duration,
    disk: u8,
    is_mirrored: bool,
    /// The node made this request itself, to give the disk this size.
    grows_to: Option<u64>,
    /// This host's result, and when it came.
    local: Option<(DiskResult, Duration)>,
    /// The followers whose copy lacks the write, and is not yet recorded as stale.
    mirrors: Vec<ReplicaId>,
    /// The backups that are reading the same from their own copies.
    readers: Vec<ReplicaId>,
}

impl Pending {
    /// Since when this host has had the data, and the guest has waited only for `readers`.
    fn awaits_readers_since(&self) -> Option<Duration> {
        self.local.as_ref().filter(|_| !self.readers.is_empty()).map(|(_, since)| *since)
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(super) struct Disks {
    pending: BTreeMap<RequestId, Pending>,
    /// The followers that are being dropped because their copies take no writes.
    slow: BTreeSet<ReplicaId>,
    /// Why the last follower was lost.
    pub last_loss: Option<Loss>,
    /// On a backup: its primary's writes that this host's copies have not finished.
    pub mirror_writes: usize,
    /// The generation of the record in this host's sidecars, and of the one being written there.
    stamped: u64,
    stamping: Option<u64>,
    stamp_again_at: Duration,
}

impl Node {
    pub(super) fn submit(&mut self, DiskRequest { id, disk, op }: DiskRequest) {
        let is_mirrored = self.config.is_mirrored(disk, &op);
        let mut mirrors = Vec::new();
        if is_mirrored {
            mirrors.clone_from(&self.followers);
            // A joiner gets every write from the start of its copy, and no write waits for it.
            let joiners = self.copying_joiners().map(|joiner| (joiner, None));
            let targets: Vec<_> = mirrors.iter().map(|&to| (to, Some(id))).chain(joiners).collect();
            for (to, request) in targets {
                self.out.send(to, Frame::Mirror(Mirror::Apply { request, disk, op: op.clone() }));
            }
        }
        let grows_to = self.note_growth(disk, &op);
        let (released_at, readers) = (self.now, self.pass_read_on(id, disk, &op));
        let pending =
            Pending { released_at, disk, is_mirrored, grows_to, local: None, mirrors, readers };
        self.disks.pending.insert(id, pending);
        self.out.push(Effect::Disk { ticket: Ticket::Guest(id), disk, op: op.clone() });
        self.copy_to_snapshot(disk, op);
        self.out.push(Effect::Measure(Measurement::DiskRequest));
    }

    pub(super) fn disk_done(&mut self, ticket: Ticket, result: DiskResult) {
        match ticket {
            Ticket::Guest(request) => {
                assert_ne!(result, DiskResult::Uncertain, "a disk refused the machine's request");
                if let Some(pending) = self.disks.pending.get_mut(&request) {
                    pending.local = Some((result, self.now));
                    self.complete_if_done(request);
                }
            }
            Ticket::Mirror { primary, request } => {
                self.disks.mirror_writes -= 1;
                if result == DiskResult::Uncertain {
                    self.peer_failed(primary, PeerError::BadWrite);
                } else if let Some(request) = request {
                    self.out.send(primary, Frame::Mirror(Mirror::Done(request)));
                }
            }
            Ticket::LocalRead { primary, request, length } => {
                self.own_copy_read(primary, request, length, result);
            }
            Ticket::LastFlush => self.flushed(),
        }
    }

    pub(super) fn mirror_done(&mut self, peer: ReplicaId, request: RequestId) {
        if let Some(pending) = self.disks.pending.get_mut(&request) {
            pending.mirrors.retain(|&mirror| mirror != peer);
            self.complete_if_done(request);
        }
    }

    /// Returns whether the guest was still waiting for this backup.
    pub(super) fn reader_done(&mut self, peer: ReplicaId, request: RequestId) -> bool {
        let Some(pending) = self.disks.pending.get_mut(&request) else { return false };
        let was_awaited = pending.readers.contains(&peer);
        pending.readers.retain(|&reader| reader != peer);
        self.complete_if_done(request);
        was_awaited
    }

    /// When the guest stops waiting for a backup to read its own copy.
    pub(super) fn readers_due(&self) -> Option<Duration> {
        let since = self.disks.pending.values().filter_map(Pending::awaits_readers_since).min();
        Some(since? + self.config.limits.reader)
    }

    pub(super) fn pass_slow_readers(&mut self) {
        let is_overdue = |since: Duration| self.now >= since + self.config.limits.reader;
        let mut slow = Vec::new();
        for (&request, pending) in &self.disks.pending {
            if pending.awaits_readers_since().is_some_and(is_overdue) {
                slow.extend(pending.readers.iter().map(|&peer| (peer, request)));
            }
        }
        for (peer, request) in slow {
            self.rest_reader(peer);
            self.reader_done(peer, request);
        }
    }

    /// The arbiter no longer names this peer, so its copies count as stale. Returns why it went.
    pub(super) fn forget_mirror(&mut self, peer: ReplicaId, reason: Reason) -> Loss {
        for request in self.pending_requests() {
            self.mirror_done(peer, request);
        }
        let was_slow = self.disks.slow.remove(&peer) && reason == Reason::LinkLost;
        *self.disks.last_loss.insert(if was_slow {
            Loss::MirrorFailed
        } else {
            Loss::Protocol(reason)
        })
    }

    fn pending_requests(&self) -> Vec<RequestId> {
        self.disks.pending.keys().copied().collect()
    }

    fn complete_if_done(&mut self, request: RequestId) {
        let Some(pending) = self.disks.pending.get(&request) else { return };
        // Without the stamp, nothing but the arbiter would know that this copy is the newer one.
        let is_stamped = !pending.is_mirrored || self.disks.stamped >= self.record().generation;
        if pending.local.is_some()
            && pending.mirrors.is_empty()
            && pending.readers.is_empty()
            && is_stamped
            && !self.is_left_to_successor(pending)
            && let Some(Pending { released_at, disk, grows_to, local: Some((result, _)), .. }) =
                self.disks.pending.remove(&request)
        {
            self.out.lead(match grows_to {
                Some(bytes) => Lead::Resize { disk, bytes },
                None => Lead::Arrival(Arrival::Disk { request, result, at: self.now }),
            });
            self.out.push(Effect::Measure(Measurement::DiskTime(self.now - released_at)));
        }
    }

    /// A switchover does not wait for a mirror to grow: this host's copy may be what has failed, and
    /// a successor finishes the resize. The guest learns nothing, since its log must not grow now.
    fn is_left_to_successor(&self, pending: &Pending) -> bool {
        pending.is_mirrored && pending.grows_to.is_some() && self.lifecycle.is_switching_over()
    }

    pub(super) fn resizes_left_to_successor(&self) -> usize {
        self.disks.pending.values().filter(|pending| self.is_left_to_successor(pending)).count()
    }

    pub(super) fn complete_finished_requests(&mut self) {
        for request in self.pending_requests() {
            self.complete_if_done(request);
        }
    }

    /// A backup's copy may hang or fail while the backup itself is well.
    pub(super) fn drop_slow_mirrors(&mut self) {
        let limits = self.config.limits;
        let is_overdue = |peer: &ReplicaId, since: Duration| {
            let limit =
                if self.joins.contains_key(peer) { limits.joiner_mirror } else { limits.mirror };
            self.now - since > limit.max(self.config.protocol.timeout)
        };
        let mut overdue = BTreeSet::new();
        for Pending { local, mirrors, .. } in self.disks.pending.values() {
            if let Some((_, since)) = local {
                overdue.extend(mirrors.iter().filter(|peer| is_overdue(peer, *since)));
            }
        }
        for peer in overdue {
            // Keep the link open until the arbiter removes this backup. If the link closed now, the
            // backup could take over. Writes keep waiting for its copy until then.
            if self.disks.slow.insert(peer) {
                self.replica.link_lost(self.now, peer);
            }
        }
    }

    /// Whether every backup's copy has taken the writes that wait on this host's copy of `disk`.
    pub(super) fn backups_took_writes(&self, disk: u8) -> bool {
        self.disks
            .pending
            .values()
            .all(|pending| pending.disk != disk || pending.mirrors.is_empty())
    }

    /// Whether requests are outstanding, and all are stuck on this host's failing copies. A
    /// successor can issue those again, since no other replica uses these copies.
    pub(super) fn has_only_stuck_requests(&self) -> bool {
        let is_stuck = |pending: &Pending| {
            self.config.is_mirror(pending.disk)
                && (self.is_failing(Backend::Disk(pending.disk))
                    || self.is_failing(Backend::Sidecars))
        };
        let awaited = || self.disks.pending.values().filter(|p| !self.is_left_to_successor(p));
        self.disks.pending.values().any(is_stuck) && awaited().all(is_stuck)
    }

    /// Whether a request may still reach a disk that the next primary uses.
    pub(super) fn has_shared_request(&self) -> bool {
        self.disks.pending.values().any(|pending| !self.config.is_mirror(pending.disk))
    }

    /// On a backup: does to this host's copy what the primary does to its own.
    pub(super) fn apply_to_mirror(
        &mut self,
        primary: ReplicaId,
        request: Option<RequestId>,
        disk: u8,
        op: DiskOp,
    ) -> Result<(), PeerError> {
        if !self.config.is_mirrored(disk, &op) {
            return Err(PeerError::BadWrite);
        }
        if self.disks.mirror_writes >= MAX_MIRROR_WRITES {
            return Err(PeerError::TooManyWrites);
        }
        self.disks.mirror_writes += 1;
        self.note_growth(disk, &op);
        self.out.push(Effect::Disk { ticket: Ticket::Mirror { primary, request }, disk, op });
        Ok(())
    }

    /// Keeps the sidecars level with the latest record that names this replica.
    pub(super) fn stamp_copies(&mut self) {
        let record = self.replica.record();
        let disks = &mut self.disks;
        if disks.stamped < record.generation
            && disks.stamping.is_none()
            && self.now >= disks.stamp_again_at
            && self.config.mirrors().next().is_some()
            && members(record).any(|member| member.id == self.replica.me().id)
        {
            disks.stamping = Some(record.generation);
            self.out.push(Effect::StampCopies(record.clone()));
        }
    }

    pub(super) fn copies_stamped(&mut self, outcome: Result<(), String>) {
        self.note_health(Backend::Sidecars, outcome.as_ref().err());
        match (self.disks.stamping.take(), outcome) {
            (Some(generation), Ok(())) => self.disks.stamped = generation,
            _ => self.disks.stamp_again_at = self.now + self.config.limits.retry,
        }
        self.complete_finished_requests();
    }
}
