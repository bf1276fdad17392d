//! Links to other replicas, and the frames that come over them.

use std::time::Duration;

use proto::cluster::{MAX_MEMBERS, ReplicaId};
use proto::wire::{Frame, Mirror};
use replication::Message;

use super::Node;
use super::copy::CopyEvent;
use crate::effect::Effect;
use crate::mailbox::Follow;
use crate::notice::{JoinFailure, Notice, PeerError};

/// Room for every member, and for as many again that the record does not name.
pub(super) const MAX_LINKS: usize = 2 * MAX_MEMBERS;

impl Node {
    /// A backup of the run `machine` has dialled. Returns whether its connection becomes a link.
    pub fn accept_resume(&mut self, now: Duration, peer: ReplicaId, machine: u64) -> bool {
        self.now = now;
        let is_welcome = machine == self.config.machine && !self.joins.contains_key(&peer);
        is_welcome && self.links.len() < MAX_LINKS && self.links.insert(peer)
    }

    pub(super) fn dialed(&mut self, peer: ReplicaId, is_up: bool) {
        if !is_up {
            return self.replica.link_lost(self.now, peer);
        }
        self.links.insert(peer);
        self.replica.link_up(self.now, peer);
        self.out.follow(Follow::NewPrimary);
    }

    pub(super) fn heard(&mut self, peer: ReplicaId) {
        if self.links.contains(&peer) {
            self.replica.heard_from(self.now, peer);
        }
    }

    pub(super) fn link_lost(&mut self, peer: ReplicaId, error: String) {
        if self.links.contains(&peer) {
            self.cut(peer, JoinFailure::Reported(error));
        }
    }

    fn cut(&mut self, peer: ReplicaId, why: JoinFailure) {
        if self.joins.contains_key(&peer) && !self.followers.contains(&peer) {
            return self.abandon_join(peer, why);
        }
        self.links.remove(&peer);
        self.out.push(Effect::Cut(peer));
        self.replica.link_lost(self.now, peer);
    }

    pub(super) fn peer_failed(&mut self, peer: ReplicaId, error: PeerError) {
        self.out.notify(Notice::PeerBrokeProtocol(error));
        self.cut(peer, error.into());
    }

    /// The frame may have been read before its link was closed.
    pub(super) fn frame(&mut self, peer: ReplicaId, frame: Frame) {
        let is_linked = self.links.contains(&peer);
        let from_primary = is_linked && self.record().primary.id == peer;
        if from_primary {
            self.heard_at = self.now;
        }
        if is_linked && !matches!(frame, Frame::Protocol(_)) {
            self.replica.heard_from(self.now, peer);
        }
        let outcome = match frame {
            // A primary that this replica has given up on no longer writes to its copy.
            Frame::Mirror(Mirror::Apply { .. }) if !from_primary => Ok(()),
            Frame::Mirror(Mirror::Apply { request, disk, op }) => {
                self.apply_to_mirror(peer, request, disk, op)
            }
            Frame::Mirror(Mirror::Read { request, disk, offset, length }) => {
                if from_primary {
                    self.read_own_copy(peer, request, disk, offset, length);
                }
                Ok(())
            }
            _ if !is_linked => Ok(()),
            Frame::Protocol(message) => self.message(peer, message),
            Frame::Mirror(Mirror::Done(request)) => {
                self.mirror_done(peer, request);
                Ok(())
            }
            Frame::Mirror(Mirror::HasRead { request, hash }) => {
                self.backup_has_read(peer, request, hash);
                Ok(())
            }
            Frame::Mirror(Mirror::Hashes(hashes)) if self.is_copying(peer) => {
                self.copy_advanced(peer, CopyEvent::TheirHashes(hashes));
                Ok(())
            }
            Frame::Mirror(Mirror::Hashes(_)) => Err(PeerError::UnwantedHashes),
            Frame::Damage { damage, seq } if self.config.strategy.repairs() && !from_primary => {
                self.request_repair(peer, damage, seq);
                Ok(())
            }
            // They are for the operator, and no decision rests on them.
            Frame::Troubles(_) => Ok(()),
            Frame::Damage { .. }
            | Frame::Transfer(_)
            | Frame::Link(_)
            | Frame::Mirror(Mirror::Compare { .. } | Mirror::Survey { .. }) => {
                Err(PeerError::WrongRole)
            }
        };
        if let Err(error) = outcome {
            self.peer_failed(peer, error);
        }
    }

    fn message(
        &mut self,
        peer: ReplicaId,
        mut message: Message<proto::wire::SharedEntry>,
    ) -> Result<(), PeerError> {
        if let Message::Entry { payload, .. } = &mut message {
            self.put_back_reads(peer, payload)?;
        }
        if let Message::Entry { seq, payload, .. } = &message
            && self.record().primary.id == peer
            && !self.stands_by()
        {
            self.backlog.received(*seq, payload.weight())?;
        }
        // The protocol gives up on such a peer by itself, and tells it why.
        if let Err(error) = self.replica.handle_message(self.now, peer, message) {
            self.out.notify(Notice::PeerBrokeProtocol(error.into()));
        }
        Ok(())
    }
}
