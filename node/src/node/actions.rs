//! Turns what the protocol asks for into effects.

use proto::cluster::Member;
use proto::wire::{Frame, SharedEntry};
use replication::{Action, Message, Outcome, Reason};

use super::lifecycle::Lifecycle;
use super::{Held, Node, Takeover};
use crate::effect::{Departure, Effect, Measurement};
use crate::mailbox::{Follow, Gated, Lead};
use crate::notice::{Loss, Notice};

impl Node {
    pub(super) fn perform(&mut self, action: Action<SharedEntry, Held>) {
        match action {
            Action::Send { to, mut message } => {
                if let Message::Entry { payload, .. } = &mut message {
                    self.leave_out_reads(to, payload);
                }
                self.out.send(to, Frame::Protocol(message));
            }
            Action::Close(peer) => {
                self.links.remove(&peer);
                self.out.push(Effect::Close(peer));
            }
            Action::Dial(primary) => {
                if !self.stands_by() {
                    self.takeover = None;
                    self.out.notify(Notice::FollowingNewPrimary(primary.clone()));
                }
                self.out.push(Effect::Dial(primary));
            }
            Action::Release(outputs) => {
                self.held_outputs = self.held_outputs.saturating_sub(outputs.len());
                outputs.into_iter().for_each(|held| self.release(held));
            }
            Action::Execute(seq, entry) => {
                self.note_entry(seq, &entry);
                self.out.follow(Follow::Execute { seq, entry, received: self.heard_at });
            }
            Action::Retire(outputs) => {
                for packet in outputs.iter().filter_map(|held| held.output.to_repeat()) {
                    self.out.push(Effect::PacketLeft(packet.clone()));
                }
            }
            Action::Drain => self.out.follow(Follow::Drain),
            // A machine that runs alone has no rival for its record.
            Action::Arbiter(request) if !self.config.has_arbiter => {
                let stored = match request {
                    replication::ArbiterRequest::Read => self.record().clone(),
                    replication::ArbiterRequest::Swap { record, .. } => record,
                };
                self.replica.arbiter_answered(self.now, Some(stored));
            }
            Action::Arbiter(request) => self.out.push(Effect::Arbiter(request)),
            Action::Fence(victims) => self.fence(victims),
            Action::GoLive { planned } => self.go_live(planned),
            Action::PrimaryLost(reason) => {
                self.out.notify(Notice::PrimaryLost(reason));
                self.takeover =
                    Some(Takeover { since: self.now, planned: false, deferred: vec![] });
            }
            Action::Protected { backup } => self.protected(backup),
            Action::Gone { member, reason } => self.gone(member, reason),
            Action::Unprotected { reason } => {
                let loss = self.disks.last_loss.take().unwrap_or(Loss::Protocol(reason));
                self.notify_after_takeover(Notice::Unprotected(Some(loss)));
            }
            Action::HandoverFailed(error) => self.handover_failed(error),
            Action::Outvoted { by } => self.outvoted(&by),
            Action::Finish(outcome) => self.finish(self.departure(outcome)),
        }
    }

    pub(super) fn release(&mut self, Held { since, output }: Held) {
        match output {
            Gated::Console { offset, bytes } => self.console.release(&mut self.out, offset, &bytes),
            Gated::Typed(cursor) => self.console.typed(&mut self.out, cursor),
            Gated::Disk(request) => self.submit(request),
            Gated::Packet(packet) => self.out.push(Effect::Packet(packet)),
            Gated::Resized => self.resized(),
        }
        self.out.push(Effect::Measure(Measurement::OutputDelay(self.now.saturating_sub(since))));
    }

    fn go_live(&mut self, planned: bool) {
        let since = self.takeover.take().map_or(self.now, |takeover| takeover.since);
        self.takeover = Some(Takeover { since, planned, deferred: Vec::new() });
        let predecessor = self.replica.predecessor();
        let backups = self.record().backups.iter().map(|backup| backup.id);
        self.followers = backups.filter(|&id| Some(id) != predecessor).collect();
        self.out.follow(Follow::Promote { planned, followers: self.followers.clone() });
        self.out.push(Effect::ClaimNetwork { heard: self.heard_at });
        self.want_disk_locks();
    }

    fn gone(&mut self, member: Member, reason: Reason) {
        self.followers.retain(|&follower| follower != member.id);
        self.repairs.forget(member.id);
        self.outvoted_once.remove(&member.id);
        self.out.lead(Lead::Gone(member.id));
        let loss = self.forget_mirror(member.id, reason);
        if self.joins.remove(&member.id).is_some() {
            self.out.notify(Notice::JoinFailed { joiner: member, failure: loss.into() });
        } else if reason != Reason::NewPrimary {
            let backups = self.replica.ready_backups();
            self.out.notify(Notice::BackupLost { backup: member, loss, backups });
        }
    }

    fn departure(&self, outcome: Outcome) -> Departure {
        // A successor may have run the machine on and ended it, while this replica stood still.
        let is_last_primary = self.record().primary.id == self.replica.me().id;
        match (outcome, &self.lifecycle) {
            (Outcome::Ended, Lifecycle::Ended(ending)) if is_last_primary => {
                Departure::Ended(Some(*ending))
            }
            (Outcome::Ended, _) => Departure::Ended(None),
            (Outcome::HandedOver, _) => Departure::HandedOver,
            (Outcome::Left, _) => Departure::Left,
            _ if outcome.may_rejoin() => Departure::Rejoin(outcome),
            // The protocol has no word for a failed copy. The dismissal came over the link, so that
            // link was not lost.
            (Outcome::Dropped(Reason::LinkLost), _) if self.disks.mirror_writes > 0 => {
                Departure::MirrorFailed
            }
            _ => Departure::Excluded(outcome),
        }
    }
}
