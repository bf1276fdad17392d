//! The replica that the record names as primary: it sends the log (P1, P2) and opens the gate.

mod membership;
mod pace;
mod peer;
mod takeover;
mod vote;

use std::time::Duration;

use proto::cluster::{Member, ReplicaId};
use proto::protocol::{Ballot, Message, Reason, ReleaseRule, Seq};

use self::peer::{Peer, PeerProgress};
use crate::action::{Action, Role};
use crate::clock::Watch;
use crate::context::Context;
use crate::error::ProtocolError;
use crate::lag::{Lag, LagTracker};
use crate::standby::Standby;
use crate::tail::Tail;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Phase {
    /// It has won, and the former primaries are not yet fenced.
    Fencing,
    /// The runtime is executing the last of the old log.
    Draining {
        planned: bool,
    },
    Live,
    /// Before a handover, it checks that the arbiter answers: a swap cannot be taken back.
    Probing,
    /// The gate must empty before a handover.
    HandingOver,
    /// The gate must empty before the end.
    Ending,
    /// The backups with this ballot go on. `is_quiet` says that no disk request is in their way.
    Outvoted {
        ballot: Ballot,
        is_quiet: bool,
    },
    /// The last swap has been proposed, and the log is closed.
    Closed {
        handover: bool,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Fence {
    Due(Duration),
    Asked,
    Done,
}

/// The primary that handed over, and the last entry that it appended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct Predecessor {
    id: ReplicaId,
    last: Seq,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Primary<E> {
    phase: Phase,
    fence: Fence,
    peers: Vec<Peer>,
    /// Until the record drops it, which is when it can no longer take the machine back.
    predecessor: Option<Predecessor>,
    lag: LagTracker,
    /// The last entry of the former primaries, who may have released it.
    inherited: Seq,
    /// Kept after a takeover, until every other backup has resumed or failed.
    tail: Option<Tail<E>>,
    /// The watermark after the last release of any output. Backups are told of it at once, since
    /// they would repeat those outputs; the rest can wait for an entry or a heartbeat.
    urgent_released: Seq,
}

impl<E: Clone> Primary<E> {
    /// The first primary of a machine.
    pub fn first<O>(cx: &Context<E, O>) -> Self {
        let mut primary = Self::new(cx, Phase::Live, 0);
        // Any backups in the record followed some other log.
        primary.fail_all(Reason::NewPrimary);
        primary
    }

    fn new<O>(cx: &Context<E, O>, phase: Phase, last: Seq) -> Self {
        let patience = cx.config.resume_timeout();
        let absent =
            |member: &Member| Peer::new(member.clone(), PeerProgress::Absent, cx.now(), patience);
        Self {
            phase,
            fence: if cx.record.unfenced.is_empty() { Fence::Done } else { Fence::Due(cx.now()) },
            peers: cx.record.backups.iter().map(absent).collect(),
            lag: LagTracker::new(last),
            inherited: last,
            predecessor: None,
            tail: None,
            urgent_released: 0,
        }
    }

    pub fn role(&self) -> Role {
        if self.is_taking_over() { Role::TakingOver } else { Role::Primary }
    }

    fn is_taking_over(&self) -> bool {
        matches!(self.phase, Phase::Fencing | Phase::Draining { .. })
    }

    fn is_closed(&self) -> bool {
        matches!(self.phase, Phase::Closed { .. }) || self.is_outvoted()
    }

    fn is_outvoted(&self) -> bool {
        matches!(self.phase, Phase::Outvoted { .. })
    }

    pub fn predecessor(&self) -> Option<ReplicaId> {
        self.predecessor.map(|former| former.id)
    }

    pub fn appended(&self) -> Seq {
        self.lag.last()
    }

    pub fn acknowledged(&self) -> Seq {
        self.least(|peer| peer.received)
    }

    pub fn unacknowledged(&self, now: Duration) -> Option<Lag> {
        (self.phase == Phase::Live && self.fence == Fence::Done)
            .then(|| self.lag.lag(now, self.acknowledged()))
    }

    pub fn ready_backups(&self) -> usize {
        self.peers.iter().filter(|peer| peer.is_ready()).count()
    }

    /// The least `position` among the peers that might take over.
    fn least(&self, position: impl Fn(&Peer) -> Seq) -> Seq {
        let gating = self.peers.iter().filter(|peer| peer.holds_gate());
        gating.map(position).min().unwrap_or(self.appended())
    }

    /// How far one peer may execute: no further than any other, should that one win, could follow.
    /// A lone backup executes whatever it receives.
    fn stable_for(&self, id: ReplicaId) -> Seq {
        self.least(|peer| if peer.member.id == id { self.appended() } else { peer.received })
    }

    fn index_of(&self, id: ReplicaId) -> Option<usize> {
        self.peers.iter().position(|peer| peer.member.id == id && peer.failed.is_none())
    }

    fn fail_all(&mut self, reason: Reason) {
        self.peers.iter_mut().for_each(|peer| peer.fail(reason));
    }

    pub fn append<O>(
        &mut self,
        cx: &mut Context<E, O>,
        payload: E,
        bytes: u64,
        outputs: Vec<O>,
    ) -> Option<Seq> {
        if self.is_taking_over() || self.is_closed() {
            return None;
        }
        let seq = self.lag.append(cx.now(), bytes);
        cx.gate.hold(seq, outputs);
        self.release(cx);
        for index in 0..self.peers.len() {
            if self.peers[index].is_streaming() {
                let id = self.peers[index].member.id;
                let stable = self.stable_for(id);
                let marks = self.peers[index].tell(seq, stable, cx.gate.released());
                cx.send(id, Message::Entry { seq, marks, payload: payload.clone() });
            }
        }
        if let Some(tail) = &mut self.tail {
            tail.push(payload);
        }
        Some(seq)
    }

    /// Section 4.3 of the paper: an output leaves once every backup can stand in for it.
    fn release<O>(&mut self, cx: &mut Context<E, O>) {
        if self.is_taking_over() || self.is_outvoted() || self.fence != Fence::Done {
            return;
        }
        let mut cleared = self.least(|peer| peer.cleared(cx.config.rule));
        if cx.config.rule == ReleaseRule::Majority {
            cleared = cleared.min(self.upheld());
        }
        if let Some(outputs) = cx.gate.open(cleared) {
            self.urgent_released = cx.gate.released();
            cx.emit(Action::Release(outputs));
        }
    }

    /// Sends the watermarks that no entry has carried.
    pub fn flush<O>(&mut self, cx: &mut Context<E, O>) {
        for index in 0..self.peers.len() {
            let (last, stable) = (self.appended(), self.stable_for(self.peers[index].member.id));
            let peer = &mut self.peers[index];
            let has_news = stable > peer.told_stable || self.urgent_released > peer.told_released;
            if has_news && peer.is_streaming() {
                let marks = peer.tell(last, stable, cx.gate.released());
                cx.send(peer.member.id, Message::Marks(marks));
            }
        }
    }

    pub fn heard_from<O>(&mut self, cx: &Context<E, O>, peer: ReplicaId) {
        if let Some(index) = self.index_of(peer) {
            let peer = &mut self.peers[index];
            peer.watch.extend(cx.now(), cx.config.silence(!peer.holds_gate()));
        }
    }

    /// The link stays open until the peer is dropped. A healthy backup then learns why, and one
    /// whose primary cannot reach the arbiter hears silence and takes over.
    pub fn suspect(&mut self, peer: ReplicaId, reason: Reason) {
        if let Some(index) = self.index_of(peer) {
            self.peers[index].fail(reason);
        }
    }

    pub fn handle_message<O>(
        &mut self,
        cx: &mut Context<E, O>,
        from: ReplicaId,
        message: Message<E>,
    ) -> Result<(), ProtocolError> {
        let Some(index) = self.index_of(from) else {
            if matches!(message, Message::Resume { .. }) {
                cx.emit(Action::Close(from));
            }
            return Ok(());
        };
        let sent = self.appended();
        let peer = &mut self.peers[index];
        peer.watch.heard(cx.now(), cx.config.silence(!peer.holds_gate()));
        match (peer.progress, message) {
            (_, Message::Leave { diverged: true }) => peer.fail(Reason::Diverged),
            (_, Message::Leave { diverged: false }) => peer.fail(Reason::Left),
            (PeerProgress::Absent, Message::Resume { stable, .. }) => {
                self.resume(cx, index, stable)?
            }
            (PeerProgress::Absent, _) => return Err(ProtocolError::Unexpected),
            (_, Message::Ack { received, unexecuted }) => {
                peer.acknowledge(cx.now(), sent, received, unexecuted)?;
            }
            (_, Message::Waive { received, unexecuted }) => {
                peer.acknowledge(cx.now(), sent, received, unexecuted)?;
                peer.waived = received;
            }
            (_, Message::Dissent(ballot)) => self.hear_dissent(cx, index, ballot)?,
            (_, Message::Heartbeat { progress }) => peer.watch.progress.set(cx.now(), progress),
            (PeerProgress::Admitted, Message::Ready) => {
                peer.progress = PeerProgress::Ready;
                let backup = peer.member.clone();
                if !self.is_taking_over() {
                    cx.emit(Action::Protected { backup });
                }
            }
            // The successor may hear of the handover from the arbiter first, and speak as a primary.
            _ if self.phase == (Phase::Closed { handover: true }) => {}
            _ => return Err(ProtocolError::Unexpected),
        }
        Ok(())
    }

    pub fn handle_timeout<O>(&mut self, cx: &mut Context<E, O>) {
        let sends_heartbeats = cx.take_heartbeat();
        // The wait for the other backups counts only once this replica has nothing else to wait for.
        let is_busy = self.is_taking_over() && (self.phase == Phase::Fencing || cx.drains > 0);
        if sends_heartbeats {
            self.urgent_released = cx.gate.released();
        }
        for peer in &mut self.peers {
            if peer.is_awaited() && is_busy {
                peer.watch = Watch::new(cx.now(), cx.config.resume_timeout());
            }
            peer.examine(cx.now(), &cx.config);
            let stands_by = self.predecessor.is_some_and(|former| former.id == peer.member.id);
            if sends_heartbeats && (peer.is_streaming() || stands_by) {
                cx.send_heartbeat(peer.member.id);
            }
        }
    }

    pub fn deadline<O>(&self, cx: &Context<E, O>) -> Option<Duration> {
        let healthy = self.peers.iter().filter(|peer| peer.failed.is_none());
        let watch = healthy.map(|peer| peer.watch.deadline.min(cx.next_heartbeat)).min();
        let fence = if let Fence::Due(time) = self.fence { Some(time) } else { None };
        let heartbeat = self.predecessor.map(|_| cx.next_heartbeat);
        [watch, fence, heartbeat, self.end_of_slice(cx)].into_iter().flatten().min()
    }

    /// Does whatever the last call has made possible. After a handover, returns the next state.
    pub fn advance<O>(&mut self, cx: &mut Context<E, O>) -> Option<Standby> {
        if cx.record.ended || cx.record.primary.id != cx.me.id {
            return self.step_down(cx);
        }
        self.advance_takeover(cx);
        self.abandon_slow_joiners(cx);
        self.apply_record(cx);
        self.count_votes(cx);
        self.release(cx);
        self.propose_next_record(cx);

        if !self.is_taking_over() && !self.peers.iter().any(Peer::is_awaited) {
            self.tail = None;
        }
        let executed = self.peers.iter().map(|peer| peer.executed).min();
        self.lag.forget(executed.unwrap_or(self.appended()));
        None
    }
}
