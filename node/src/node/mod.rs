//! The logic of the I/O thread: connects the protocol to the runner, the peers and the back ends.

mod actions;
mod backlog;
mod copy;
mod disks;
mod fence;
mod health;
mod joins;
mod lifecycle;
mod local_reads;
mod peers;
mod repairs;
mod reports;
mod resize;
mod rounds;
mod snapshot;
mod stop;
mod votes;

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use bytes::Bytes;
use proto::cluster::{Member, Membership, ReplicaId};
use proto::log::{MAX_HELD_PACKETS, OutputCursor};
use proto::wire::SharedEntry;
use replication::{Replica, Role, Seq};

use self::backlog::Backlog;
use self::disks::Disks;
use self::fence::Fencing;
use self::health::Health;
use self::joins::Join;
pub use self::joins::{Admission, printable};
use self::lifecycle::Lifecycle;
use self::local_reads::LocalReads;
use self::repairs::Repairs;
use self::resize::Growth;
use self::snapshot::Snapshot;
use self::stop::Stopping;
use crate::config::NodeConfig;
use crate::console::{ClientId, Hub, Reach};
use crate::effect::{Departure, Effect, Effects};
use crate::event::{Backend, NodeEvent};
use crate::mailbox::{Gated, Lead};
use crate::notice::Notice;
use crate::start::members;
use crate::strategy::Strategy;

/// How a machine's first primary begins.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct FirstRun {
    /// The record that the arbiter now holds.
    pub record: Membership,
    /// How many backups should protect the first instruction, and how long to wait for them.
    pub backups: usize,
    pub patience: Duration,
    /// A console will connect, and no byte may be lost before it does.
    pub expect_console: bool,
    /// The offset of the guest's next byte of console output.
    pub console_offset: u64,
}

/// An output at the gate.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
struct Held {
    since: Duration,
    output: Gated,
}

/// A takeover, from the loss of the primary until the guest runs.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
struct Takeover {
    since: Duration,
    planned: bool,
    /// These belong after the notice of the takeover.
    deferred: Vec<Notice>,
}

/// Every decision of one replica but its runner's.
///
/// `now` is a monotonic time from the origin that the runner also uses. After one event or a burst
/// of them, carry out every effect that [`poll_effect`](Self::poll_effect) returns, and then read
/// [`holds_guest`](Self::holds_guest) and [`deadline`](Self::deadline) again.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Node {
    config: NodeConfig,
    now: Duration,
    next_tick: Duration,
    out: Effects,
    is_finished: bool,

    replica: Replica<SharedEntry, Held>,
    /// The generation of the last record that the console and the disks were told of.
    generation: u64,
    links: BTreeSet<ReplicaId>,
    console: Hub,
    disks: Disks,
    local_reads: LocalReads,
    growth: Growth,
    fencing: Fencing,
    health: Health,
    lifecycle: Lifecycle,
    snapshot: Option<Snapshot>,
    stopping: Stopping,
    has_begun: bool,
    /// Numbers the requests to pause, so that a late answer to an earlier one is not believed.
    pauses: u64,

    /// As a backup: when its primary last spoke.
    heard_at: Duration,
    backlog: Backlog,
    takeover: Option<Takeover>,
    repairs: Repairs,

    /// As a primary: the backups and joiners that read the log, and whose copies take every write.
    followers: Vec<ReplicaId>,
    joins: BTreeMap<ReplicaId, Join>,
    outvoted_once: BTreeSet<ReplicaId>,
    held_outputs: usize,
    /// The entry of whose acknowledgement the runner wants to be told.
    awaited: Option<Seq>,
}

impl Node {
    pub fn primary(now: Duration, config: NodeConfig, first: FirstRun) -> Self {
        let FirstRun { record, backups, patience, expect_console, console_offset } = first;
        let replica = Replica::primary(config.protocol, record.primary.clone(), record);
        let mut node = Self::new(now, config, replica);
        node.lifecycle = Lifecycle::Waiting { backups, until: now.saturating_add(patience) };
        node.out.push(Effect::ClaimNetwork { heard: now });
        node.console.release(&mut node.out, console_offset, &Bytes::new());
        node.open_local_console(console_offset);
        let shown = OutputCursor { offset: console_offset, followed: expect_console };
        node.console.begin(&mut node.out, shown);
        node.want_disk_locks();
        node.settle();
        node
    }

    /// A joiner that has received the machine's state, on a link to `primary` that stays up.
    pub fn joiner(now: Duration, config: NodeConfig, me: Member, primary: ReplicaId) -> Self {
        let replica = Replica::joiner(config.protocol, me, primary);
        let mut node = Self::new(now, config, replica);
        node.has_begun = true;
        node.links.insert(primary);
        node.replica.restored(now);
        node
    }

    fn new(now: Duration, config: NodeConfig, replica: Replica<SharedEntry, Held>) -> Self {
        Self {
            now,
            next_tick: now,
            out: Effects::default(),
            is_finished: false,
            replica,
            generation: 0,
            links: BTreeSet::new(),
            console: Hub::new(config.machine),
            disks: Disks::default(),
            local_reads: LocalReads::default(),
            growth: Growth::default(),
            fencing: Fencing::default(),
            health: Health::default(),
            lifecycle: Lifecycle::Running,
            snapshot: None,
            stopping: Stopping::default(),
            has_begun: false,
            pauses: 0,
            heard_at: now,
            backlog: Backlog::new(config.max_backlog_bytes()),
            takeover: None,
            repairs: Repairs::default(),
            followers: Vec::new(),
            joins: BTreeMap::new(),
            outvoted_once: BTreeSet::new(),
            held_outputs: 0,
            awaited: None,
            config,
        }
    }

    pub fn handle(&mut self, now: Duration, event: NodeEvent) {
        if self.is_finished {
            return;
        }
        self.now = now;
        match event {
            NodeEvent::Timeout { progress } => self.timeout(progress),
            NodeEvent::Command(command) => self.command(command),
            NodeEvent::Report(report) => self.report(report),
            NodeEvent::RunnerFailed(error) => self.finish(Departure::RunnerFailed(error)),
            NodeEvent::Frame { peer, frame } => self.frame(peer, frame),
            NodeEvent::Heard(peer) => self.heard(peer),
            NodeEvent::LinkLost { peer, error } => self.link_lost(peer, error),
            NodeEvent::Dialed { peer, is_up } => self.dialed(peer, is_up),
            NodeEvent::Verdict { joiner, outcome } => self.verdict(joiner, outcome),
            NodeEvent::Copy { joiner, outcome } => self.copy_advanced(joiner, outcome.into()),
            NodeEvent::Console { client, message: Some(message) } => {
                self.console.handle(&mut self.out, now, client, message);
            }
            NodeEvent::Console { client, message: None } => {
                self.console.detach(&mut self.out, now, client);
            }
            NodeEvent::Disk { ticket, result } => self.disk_done(ticket, result),
            NodeEvent::Arbiter(answer) => {
                self.note_health(Backend::Arbiter, answer.as_ref().err());
                self.replica.arbiter_answered(now, answer.ok());
            }
            NodeEvent::Fenced { victim, outcome } => self.fenced(victim, outcome),
            NodeEvent::DisksLocked(outcome) => self.disks_locked(outcome),
            NodeEvent::CopiesStamped(outcome) => self.copies_stamped(outcome),
            NodeEvent::Probed(probes) => self.probed(probes),
            NodeEvent::Snapshot { command, is_ok } => self.snapshot_advanced(command, is_ok),
        }
        self.settle();
    }

    /// The next effect. Acknowledgements come last, one for all events so far.
    pub fn poll_effect(&mut self) -> Option<Effect> {
        loop {
            if let Some(effect) = self.out.pop() {
                return Some(effect);
            }
            if self.is_finished {
                return None;
            }
            let action = self.replica.poll_action()?;
            self.perform(action);
            self.settle();
        }
    }

    /// When to pass `NodeEvent::Timeout`. It may lie in the past, and an early one does no harm.
    pub fn deadline(&self) -> Duration {
        // Routine work shares a heartbeat's wake-up if one comes within this slack.
        let tick = self.next_tick + self.config.limits.tick * 2 / 5;
        [self.replica.next_timeout(), self.readers_due()].into_iter().flatten().fold(tick, Ord::min)
    }

    /// Whether the guest must wait, for a slow backup, a full gate or a slow console.
    pub fn holds_guest(&self) -> bool {
        self.is_finished
            || self.held_outputs > MAX_HELD_PACKETS / 2
            || self.console.is_full()
            || self.replica.should_throttle(self.now)
    }

    /// A console client has connected. `None` if there are too many.
    pub fn accept_console(
        &mut self,
        now: Duration,
        session: u64,
        from: u64,
        reach: Reach,
    ) -> Option<ClientId> {
        let client = self.console.attach(now, session, from, reach)?;
        self.console.greet(&mut self.out, client);
        Some(client)
    }

    /// Does all that follows from the last event.
    fn settle(&mut self) {
        while !self.is_finished {
            if self.generation != self.replica.record().generation {
                self.generation = self.replica.record().generation;
                let addresses = self.addresses();
                self.console.set_members(&mut self.out, addresses);
            }
            match self.replica.poll_queued_action() {
                Some(action) => self.perform(action),
                None if self.advance_stop()
                    || self.advance_lifecycle()
                    || self.advance_repairs() => {}
                None => break,
            }
        }
        if self.is_finished {
            return;
        }
        self.cancel_snapshot_if_overtaken();
        self.stamp_copies();
        self.lock_disks();
        if self.awaited.take_if(|seq| *seq <= self.replica.acknowledged()).is_some() {
            self.out.lead(Lead::Acknowledged);
        }
    }

    fn timeout(&mut self, progress: u64) {
        self.replica.set_progress(progress);
        self.replica.handle_timeout(self.now);
        self.pass_slow_readers();
        if self.now < self.next_tick {
            return;
        }
        self.next_tick = self.now + self.config.limits.tick * 4 / 5;
        self.console.tick(&mut self.out, self.now);
        self.drop_slow_mirrors();
        self.forget_reads_of_lost_links();
        self.abandon_stuck_joins();
        self.retry_fence();
        self.leave_if_unable_to_fence();
        self.out.push(Effect::Probe);
    }

    fn open_local_console(&mut self, from: u64) {
        let attach = |session| self.console.attach(self.now, session, from, Reach::Local);
        if let Some(client) = self.config.local_console.and_then(attach) {
            self.out.push(Effect::OpenConsole { client, from });
            self.console.greet(&mut self.out, client);
        }
    }

    /// Whether this is the primary, and its runner leads.
    fn is_live(&self) -> bool {
        self.replica.role() == Role::Primary && self.takeover.is_none()
    }

    /// A notice about protection, which must not come before that of a takeover under way.
    fn notify_after_takeover(&mut self, notice: Notice) {
        match &mut self.takeover {
            Some(takeover) => takeover.deferred.push(notice),
            None => self.out.notify(notice),
        }
    }

    fn finish(&mut self, departure: Departure) {
        if matches!(departure, Departure::Ended(_)) {
            self.console.end(&mut self.out);
        }
        self.out.push(Effect::Finish(departure));
        self.is_finished = true;
    }
}

/// Where things stand.
impl Node {
    pub fn role(&self) -> Role {
        self.replica.role()
    }

    pub fn me(&self) -> &Member {
        self.replica.me()
    }

    /// The latest record that this replica knows of.
    pub fn record(&self) -> &Membership {
        self.replica.record()
    }

    /// Where that record's members listen.
    pub fn addresses(&self) -> Vec<String> {
        members(self.record()).filter_map(|member| member.address.clone()).collect()
    }

    /// The strategy in force.
    pub fn strategy(&self) -> Strategy {
        self.config.strategy
    }

    /// How many backups are able to take over, as far as this replica knows.
    pub fn backups(&self) -> usize {
        match self.role() {
            Role::Backup => self.record().backups.len(),
            _ => self.replica.ready_backups(),
        }
    }

    /// The age of the oldest entry that a backup has yet to execute.
    pub fn lag(&self, now: Duration) -> Duration {
        self.replica.lag(now).age
    }

    /// The last entry appended or received, and the last whose outputs are known to have left.
    pub fn log_position(&self) -> (Seq, Seq) {
        (self.replica.appended(), self.replica.released())
    }

    /// Whether this primary's guest runs, with no stop, snapshot or handover under way.
    pub fn is_running(&self) -> bool {
        self.is_live() && self.lifecycle == Lifecycle::Running
    }

    /// Whether this replica has handed over, and can still take the machine back.
    pub fn stands_by(&self) -> bool {
        self.replica.stands_by()
    }
}
