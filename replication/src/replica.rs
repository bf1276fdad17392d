//! The public face of the protocol: one replica, through all of its roles.

use std::time::Duration;

use proto::cluster::{Member, Membership, ProcessIdentity, ReplicaId};
use proto::protocol::{Ballot, Message, Reason, ReleaseRule, Seq};

use crate::action::{Action, Outcome, Role, Ruling};
use crate::backup::Backup;
use crate::config::Config;
use crate::context::Context;
use crate::error::{AttachError, HandoverError, ProtocolError};
use crate::lag::Lag;
use crate::primary::Primary;
use crate::standby::Standby;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
enum State<E> {
    Primary(Primary<E>),
    Backup(Backup<E>),
    Standby(Standby),
    Finished(Outcome),
}

/// One replica of a machine. `E` is the payload of an entry, and `O` an output.
///
/// `now` is any monotonic time, from any origin. After every call that takes it, poll the actions
/// and read [`next_timeout`](Self::next_timeout) again. A call that does not fit the present role
/// does nothing, so the runtime's threads may race with a change of role.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Replica<E, O> {
    cx: Context<E, O>,
    state: State<E>,
}

/// Starting, and what every role does.
impl<E: Clone, O> Replica<E, O> {
    /// The first primary of a machine. The runtime has already swapped `record` in.
    ///
    /// If the record names anyone as unfenced, the first action is `Fence`, and outputs wait for it.
    pub fn primary(config: Config, me: Member, record: Membership) -> Self {
        assert_eq!(record.primary.id, me.id, "the record names another primary");
        let cx = Context::new(config, me, record);
        let mut replica = Self { state: State::Primary(Primary::first(&cx)), cx };
        replica.advance();
        replica
    }

    /// A joiner whose link to `primary` is up.
    ///
    /// It may be made before or after the state has been copied. Until the primary attaches it,
    /// it sends nothing, and gives up after `config.stuck` without [`heard_from`](Self::heard_from).
    pub fn joiner(config: Config, me: Member, primary: ReplicaId) -> Self {
        let state = State::Backup(Backup::joiner(&config, primary));
        let process = ProcessIdentity::default();
        let primary = Member { id: primary, address: None, process, copies: Vec::new() };
        let (backups, unfenced) = (Vec::new(), Vec::new());
        let record = Membership { generation: 0, primary, backups, unfenced, ended: false };
        Self { cx: Context::new(config, me, record), state }
    }

    /// The next effect. Acknowledgements and watermarks come last, one for all calls so far.
    pub fn poll_action(&mut self) -> Option<Action<E, O>> {
        if self.cx.actions.is_empty() {
            match &mut self.state {
                State::Primary(primary) => primary.flush(&mut self.cx),
                State::Backup(backup) => backup.flush(&mut self.cx),
                State::Standby(_) | State::Finished(_) => {}
            }
        }
        self.poll_queued_action()
    }

    /// As `poll_action`, but leaves acknowledgements and watermarks for later calls to share.
    pub fn poll_queued_action(&mut self) -> Option<Action<E, O>> {
        self.cx.actions.pop_front()
    }

    /// A message arrived. After an error the peer counts as failed; the caller need only log it.
    ///
    /// Accept a resuming backup's link in any role, and pass its messages on: its first one may
    /// be what makes this replica ask the arbiter whether it is the primary.
    pub fn handle_message(
        &mut self,
        now: Duration,
        from: ReplicaId,
        message: Message<E>,
    ) -> Result<(), ProtocolError> {
        self.step(now, |state, cx| {
            let result = match state {
                State::Primary(primary) => primary.handle_message(cx, from, message),
                State::Backup(backup) => backup.handle_message(cx, from, message),
                State::Standby(standby) => {
                    standby.handle_message(cx, from, &message);
                    Ok(())
                }
                State::Finished(_) => Ok(()),
            };
            if result.is_err() {
                state.suspect(cx, from, Reason::BrokeProtocol);
            }
            result
        })
    }

    /// Other traffic from `peer`, or part of a long message, shows that it is there.
    pub fn heard_from(&mut self, now: Duration, peer: ReplicaId) {
        self.step(now, |state, cx| match state {
            State::Primary(primary) => primary.heard_from(cx, peer),
            State::Backup(backup) => backup.heard_from(cx, peer),
            State::Standby(_) | State::Finished(_) => {}
        });
    }

    /// The link to `peer` broke, or could not be made. Pass on all that it delivered first.
    pub fn link_lost(&mut self, now: Duration, peer: ReplicaId) {
        self.step(now, |state, cx| state.suspect(cx, peer, Reason::LinkLost));
    }

    /// The runtime's counter, which advances while its vCPU thread is healthy, even when idle.
    pub fn set_progress(&mut self, counter: u64) {
        self.cx.progress.set(self.cx.now(), counter);
    }

    /// When to call [`handle_timeout`](Self::handle_timeout). It may lie in the past.
    pub fn next_timeout(&self) -> Option<Duration> {
        let role = match &self.state {
            State::Primary(primary) => primary.deadline(&self.cx),
            State::Backup(backup) => backup.deadline(&self.cx),
            State::Standby(standby) => standby.deadline(&self.cx),
            State::Finished(_) => return None,
        };
        let deadline = role.into_iter().chain(self.cx.arbiter.deadline()).min()?;
        Some(self.cx.clock.to_host(deadline))
    }

    /// Sends heartbeats, repeats requests and suspects peers. Calling it early does no harm.
    pub fn handle_timeout(&mut self, now: Duration) {
        self.step(now, |state, cx| match state {
            State::Primary(primary) => primary.handle_timeout(cx),
            State::Backup(backup) => backup.handle_timeout(cx),
            State::Standby(standby) => standby.handle_timeout(cx),
            State::Finished(_) => {}
        });
    }

    /// Answers `Action::Arbiter` with the record now stored, whether or not a swap succeeded.
    /// `None` means unknown, as after a timeout: the swap may have landed, or may land later.
    pub fn arbiter_answered(&mut self, now: Duration, stored: Option<Membership>) {
        let stored = stored.filter(Membership::is_well_formed);
        self.step(now, |state, cx| {
            cx.arbiter.answered(cx.now().saturating_add(cx.config.retry));
            let is_known = stored.is_some();
            if let Some(record) = stored {
                cx.learn(record);
            }
            match state {
                State::Primary(primary) => primary.arbiter_answered(cx, is_known),
                State::Backup(backup) => backup.arbiter_answered(cx, is_known),
                State::Standby(_) | State::Finished(_) => {}
            }
        });
    }

    /// Answers `Action::Fence`. A fence that failed is asked for again after `config.retry`.
    pub fn fenced(&mut self, now: Duration, ok: bool) {
        self.step(now, |state, cx| {
            if let State::Primary(primary) = state {
                primary.fenced(cx, ok);
            }
        });
    }

    fn step<T>(
        &mut self,
        now: Duration,
        call: impl FnOnce(&mut State<E>, &mut Context<E, O>) -> T,
    ) -> T {
        self.cx.clock.advance(now);
        let result = call(&mut self.state, &mut self.cx);
        self.advance();
        result
    }

    fn advance(&mut self) {
        let Self { cx, state } = self;
        if let (State::Backup(backup), None) = (&mut *state, cx.outcome)
            && let Some(promotion) = backup.advance(cx)
        {
            *state = State::Primary(Primary::promoted(cx, promotion));
        }
        if let (State::Primary(primary), None) = (&mut *state, cx.outcome)
            && let Some(standby) = primary.advance(cx)
        {
            *state = State::Standby(standby);
        }
        if let (State::Standby(standby), None) = (&mut *state, cx.outcome)
            && standby.advance(cx)
        {
            *state = State::Primary(Primary::reclaimed(cx, standby));
        }
        if let Some(outcome) = cx.outcome.take() {
            *state = State::Finished(outcome);
            cx.emit(Action::Finish(outcome));
        }
        if !matches!(state, State::Finished(_))
            && let Some(request) = cx.arbiter.poll(cx.now())
        {
            cx.emit(Action::Arbiter(request));
        }
    }
}

/// What a primary does.
impl<E: Clone, O> Replica<E, O> {
    /// Appends an entry of `bytes` bytes, with the outputs that must wait for it.
    ///
    /// Returns its number, or `None` if this replica is not, or no longer, a running primary; the
    /// outputs then never leave. It never refuses for lag: see `should_throttle`.
    pub fn append(
        &mut self,
        now: Duration,
        payload: E,
        bytes: usize,
        outputs: Vec<O>,
    ) -> Option<Seq> {
        self.step(now, |state, cx| match state {
            State::Primary(primary) => primary.append(cx, payload, bytes as u64, outputs),
            _ => None,
        })
    }

    /// Whether [`attach`](Self::attach) would succeed now.
    pub fn can_attach(&self, id: ReplicaId) -> Result<(), AttachError> {
        match &self.state {
            State::Primary(primary) => primary.can_attach(&self.cx, id),
            _ => Err(AttachError::NotPrimary),
        }
    }

    /// Takes on a joiner, on whose link the runtime has queued the state after the last entry.
    ///
    /// It ends in `Protected` or `Gone`. The joiner is admitted only after the outputs now
    /// [held](Self::held_outputs) have left, so it need not be able to repeat them.
    pub fn attach(&mut self, now: Duration, member: Member) -> Result<(), AttachError> {
        self.step(now, |state, cx| match state {
            State::Primary(primary) => primary.attach(cx, member),
            _ => Err(AttachError::NotPrimary),
        })
    }

    /// Hands the machine to a backup. The guest is paused, its I/O is complete, and the entry that
    /// says so has been appended. Ends in `Finish` once the backup is live, or in `HandoverFailed`.
    pub fn hand_over(&mut self, now: Duration) {
        self.step(now, |state, cx| {
            let result = match state {
                State::Primary(primary) => primary.hand_over(cx),
                State::Backup(_) | State::Standby(_) => Err(HandoverError::NotPrimary),
                State::Finished(_) => Ok(()),
            };
            if let Err(error) = result {
                cx.emit(Action::HandoverFailed(error));
            }
        });
    }

    /// Ends the machine once the gate is empty; `Finish` follows. Returns false, and does nothing,
    /// unless this is a running primary.
    pub fn end(&mut self, now: Duration) -> bool {
        self.step(now, |state, _| match state {
            State::Primary(primary) => primary.end(),
            _ => false,
        })
    }

    /// Whether the guest should wait. It can change with any message and at any timeout.
    ///
    /// Ask only between whole units: a backup cannot execute half a checkpoint or repair.
    pub fn should_throttle(&self, now: Duration) -> bool {
        matches!(&self.state, State::Primary(primary)
            if primary.should_throttle(self.cx.clock.at(now), &self.cx.config))
    }
}

/// What a backup does.
impl<E: Clone, O> Replica<E, O> {
    /// A joiner has applied the state that it was sent. It acknowledges nothing before this.
    pub fn restored(&mut self, now: Duration) {
        self.step(now, |state, _| {
            if let State::Backup(backup) = state {
                backup.restored();
            }
        });
    }

    /// The runtime has executed every entry up to `seq`, which produced these suppressed outputs.
    ///
    /// Numbers may be skipped. They may also be repeated: a backup that only stores entries reports
    /// each with no outputs when it stores it, and again with its outputs when it replays it.
    /// Under `Reproduced`, report an entry only if its result was the primary's.
    ///
    /// A repair or checkpoint that lets a backup skip entries must carry their
    /// [held outputs](Self::held_entries). Report those under their own entries' numbers: every
    /// replica must mean the same outputs by the same watermark.
    pub fn executed(&mut self, now: Duration, seq: Seq, outputs: Vec<O>) {
        assert!(seq <= self.cx.dispatched, "entry {seq} was executed before it was handed out");
        if matches!(self.role(), Role::Primary | Role::Finished(_)) {
            return;
        }
        self.step(now, |state, cx| {
            cx.executed = cx.executed.max(seq);
            cx.dissent.take_if(|ballot| ballot.seq <= seq);
            cx.gate.hold(seq, outputs);
            cx.retire(cx.gate.released());
            if let State::Backup(backup) = state {
                backup.executed(cx);
            }
        });
    }

    /// Answers `Action::Drain`.
    pub fn drained(&mut self, now: Duration) {
        self.step(now, |_, cx| cx.drains = cx.drains.saturating_sub(1));
    }

    /// The runtime's state differs from the primary's, for good. `Finish` follows.
    pub fn diverged(&mut self, now: Duration) {
        let is_taking_over = self.role() == Role::TakingOver;
        self.step(now, |state, cx| match state {
            State::Backup(backup) => backup.leave(cx, true),
            State::Primary(_) if is_taking_over => cx.finish(Outcome::Diverged),
            _ => {}
        });
    }

    /// Stops being a backup; `Finish` follows. Returns false, and does nothing, if this replica is
    /// not one, which includes having just won a takeover.
    pub fn leave(&mut self, now: Duration) -> bool {
        self.step(now, |state, cx| {
            let State::Backup(backup) = state else { return false };
            backup.leave(cx, false);
            true
        })
    }

    /// Answers `Action::Dial`: the link to `peer` is up.
    pub fn link_up(&mut self, now: Duration, peer: ReplicaId) {
        self.step(now, |state, cx| match state {
            State::Backup(backup) => backup.link_up(cx, peer),
            State::Standby(standby) => standby.link_up(cx, peer),
            State::Primary(_) => cx.emit(Action::Close(peer)),
            State::Finished(_) => {}
        });
    }
}

/// Voting, under `ReleaseRule::Majority`.
impl<E: Clone, O> Replica<E, O> {
    pub fn votes(&self) -> bool {
        self.cx.config.rule == ReleaseRule::Majority
    }

    /// The runtime has stopped at an entry that it could not reproduce.
    pub fn dissent(&mut self, now: Duration, ballot: Ballot) {
        if self.votes() && self.cx.dissent.is_none() {
            self.step(now, |state, cx| {
                cx.dissent = Some(ballot);
                if let State::Backup(backup) = state {
                    backup.dissent();
                }
            });
        }
    }

    /// Says, once for each dissent, that `backup` may be given this primary's state.
    pub fn rule_on(&mut self, backup: ReplicaId) -> Option<Ruling> {
        let State::Primary(primary) = &mut self.state else { return None };
        primary.rule_on(backup)
    }

    /// Drops a backup that differs, so that it joins again.
    pub fn expel(&mut self, now: Duration, backup: ReplicaId) {
        self.step(now, |state, cx| state.suspect(cx, backup, Reason::Diverged));
    }

    /// Answers `Action::Outvoted`; `Finish` follows.
    pub fn give_way(&mut self, now: Duration) {
        self.step(now, |state, _| {
            if let State::Primary(primary) = state {
                primary.give_way();
            }
        });
    }
}

/// Where things stand.
impl<E: Clone, O> Replica<E, O> {
    pub fn role(&self) -> Role {
        match &self.state {
            State::Primary(primary) => primary.role(),
            State::Backup(backup) => backup.role(),
            State::Standby(_) => Role::Primary,
            State::Finished(outcome) => Role::Finished(*outcome),
        }
    }

    pub fn me(&self) -> &Member {
        &self.cx.me
    }

    /// The latest record that this replica knows of. Until a joiner is attached, that is one of
    /// generation 0 with only the primary's id.
    pub fn record(&self) -> &Membership {
        &self.cx.record
    }

    /// The last entry appended, or on a backup received.
    pub fn appended(&self) -> Seq {
        match &self.state {
            State::Primary(primary) => primary.appended(),
            State::Backup(backup) => backup.received(),
            State::Standby(standby) => standby.last,
            State::Finished(_) => self.released(),
        }
    }

    /// The last entry that every backup has received; with no backup, the last appended.
    pub fn acknowledged(&self) -> Seq {
        match &self.state {
            State::Primary(primary) => primary.acknowledged(),
            _ => self.appended(),
        }
    }

    /// The entries that some backup has yet to receive. `None` unless this is a live
    /// primary, whose predecessors are fenced and which is not about to hand over or end.
    pub fn unacknowledged(&self, now: Duration) -> Option<Lag> {
        let State::Primary(primary) = &self.state else { return None };
        primary.unacknowledged(self.cx.clock.at(now))
    }

    /// The last entry whose outputs are known to have left.
    pub fn released(&self) -> Seq {
        self.cx.gate.released()
    }

    /// The outputs at the gate, or on a backup those kept, oldest first.
    pub fn held_outputs(&self) -> impl Iterator<Item = &O> {
        self.held_entries().flat_map(|(_, outputs)| outputs)
    }

    /// The same outputs, with the numbers of the entries that they wait for.
    pub fn held_entries(&self) -> impl Iterator<Item = (Seq, &[O])> {
        self.cx.gate.entries()
    }

    /// How many of a primary's backups are healthy and able to take over.
    pub fn ready_backups(&self) -> usize {
        if let State::Primary(primary) = &self.state { primary.ready_backups() } else { 0 }
    }

    /// The primary that handed the machine to this one, while it can still take it back.
    pub fn predecessor(&self) -> Option<ReplicaId> {
        if let State::Primary(primary) = &self.state { primary.predecessor() } else { None }
    }

    /// Whether this replica has handed over, and can still take the machine back.
    pub fn stands_by(&self) -> bool {
        matches!(self.state, State::Standby(_))
    }

    /// What the slowest backup has left to execute. A backup knows only its own `entries`.
    pub fn lag(&self, now: Duration) -> Lag {
        match &self.state {
            State::Primary(primary) => primary.lag(self.cx.clock.at(now)),
            State::Backup(backup) => {
                Lag { entries: backup.received() - self.cx.executed, ..Lag::default() }
            }
            State::Standby(_) | State::Finished(_) => Lag::default(),
        }
    }
}

impl<E: Clone> State<E> {
    fn suspect<O>(&mut self, cx: &mut Context<E, O>, peer: ReplicaId, reason: Reason) {
        match self {
            Self::Primary(primary) => primary.suspect(peer, reason),
            Self::Backup(backup) => backup.suspect(cx, peer, reason),
            Self::Standby(standby) => standby.link_lost(cx, peer),
            Self::Finished(_) => {}
        }
    }
}
