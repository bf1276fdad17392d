//! A replica's I/O thread. It turns what happens into events for the [`Node`], and carries out the
//! node's effects. It decides nothing and never waits: what takes time runs as a task, and ends in
//! a message to the loop.

mod commands;
mod consoles;
mod copy;
mod filter;
mod finish;
mod health;
mod host_io;
mod link;
mod nets;
mod notices;
mod outbox;
mod peers;
mod pulse;
mod routes;
mod saving;
mod tally;

use std::collections::HashMap;
use std::time::{Duration, Instant};

use epoch::Ram;
use node::console::ClientId;
use node::mailbox::{Follow, Request};
use node::{CommandId, Departure, Effect, FirstRun, Limits, Node, NodeConfig, NodeEvent, Strategy};
use proto::cluster::{Member, Membership, ReplicaId};
use proto::settings::EngineKind;
use proto::spec::{BootImage, Model};
use proto::wire::{Description, Frame, FromConsole};
use tokio::sync::mpsc;
use tokio::task::{AbortHandle, JoinSet};
use transport::{Reader, Writer};

use self::commands::OpenCommands;
pub(crate) use self::finish::Exit;
use self::health::HealthMonitor;
use self::link::{Link, LinkId, Wiring};
pub(crate) use self::nets::Nets;
use self::tally::Tally;
use crate::claim::ArbiterClient;
use crate::config::Start;
use crate::context::ProcessContext;
use crate::storage::Storage;
use crate::vcpu::VcpuHandle;
use crate::{Error, host};

const MAX_WAITING_MESSAGES: usize = 256;
/// Messages and reports that are taken up together share their acknowledgements.
const BURST: usize = 32;
/// A shorter read crosses the link sooner than a backup could say that it has its own.
const MIN_LOCAL_READ: u32 = 128 << 10;

/// A machine on this host, ready to be led or followed.
pub(crate) struct Parts {
    pub description: Description,
    pub image: BootImage,
    pub ram: Ram,
    pub me: Member,
    /// A machine that runs alone has none.
    pub arbiter: Option<ArbiterClient>,
    pub timeout: Duration,
    pub storage: Storage,
    pub nets: Nets,
    pub vcpu: VcpuHandle,
}

/// A joiner's link to its primary, after the state copy.
pub(crate) struct Upstream {
    pub primary: ReplicaId,
    pub reader: Reader,
    pub writer: Writer,
}

/// What a task tells the loop.
enum Message {
    Event(NodeEvent),
    /// From the reader of a link to `peer`.
    Link {
        peer: ReplicaId,
        link: LinkId,
        event: NodeEvent,
    },
    /// The connection becomes the link to `peer`, and then the node gets `event`.
    Connected {
        peer: ReplicaId,
        halves: Box<(Reader, Writer)>,
        is_on_second: bool,
        event: NodeEvent,
    },
    PathEnded {
        peer: ReplicaId,
        path: LinkId,
        error: String,
    },
    /// This backup has dialled one more connection for its link to `peer`.
    Extra {
        peer: ReplicaId,
        extra: routes::Extra,
        halves: Box<(Reader, Writer)>,
    },
    /// From the thread that writes a snapshot.
    Saved(CommandId, crate::snapshot::Outcome),
    /// This host's storage has said whether it can grow.
    Resize(commands::CheckedResize),
    ArbiterProbed(Result<(), String>),
    /// The primary has answered a command that this backup passed on.
    Forwarded(CommandId, Result<(), Error>),
}

#[derive(Clone)]
struct Inbox(mpsc::Sender<Message>);

impl Inbox {
    /// Waits while the loop is behind. Once the loop has ended, messages go nowhere.
    async fn send(&self, message: Message) {
        drop(self.0.send(message).await);
    }
}

pub(crate) struct Driver<'a> {
    context: &'a mut ProcessContext,
    parts: Parts,
    node: Node,
    departure: Option<Departure>,

    messages: mpsc::Receiver<Message>,
    wiring: Wiring,
    links: HashMap<ReplicaId, Link>,
    /// The task that works on each joiner's behalf.
    join_tasks: HashMap<ReplicaId, AbortHandle>,
    consoles: HashMap<ClientId, mpsc::Sender<FromConsole>>,
    commands: OpenCommands,
    saver: Option<saving::Saving>,
    tasks: JoinSet<()>,
    /// Links and consoles, which get time for their last bytes when the node has finished.
    lingering: JoinSet<()>,
    tally: Tally,
    health: HealthMonitor,
}

fn node_config(context: &ProcessContext, parts: &Parts) -> Result<NodeConfig, Error> {
    let (config, description) = (&context.local.config, &parts.description);
    let strategy = Strategy::new(description.mode, description.verified);
    let is_past_v1 = description.spec.model >= Model::V2;
    // On KVM with the PMU, sound replicas differ now and then.
    let can_vote = is_past_v1 && description.processor.engine != EngineKind::KvmPmu;
    let mut protocol = replication::Config::new(strategy.release_rule(can_vote), parts.timeout);
    protocol.lag_age += 4 * config.simulation.link_delay;
    Ok(NodeConfig {
        machine: description.id,
        strategy: strategy.with_fallback(parts.vcpu.fell_back),
        memory_bytes: description.spec.memory_bytes,
        disks: host_io::disk_configs(&parts.storage, description),
        block_bytes: backends::disk::BLOCK_BYTES,
        min_local_read: MIN_LOCAL_READ,
        is_past_v1,
        has_arbiter: parts.arbiter.is_some(),
        has_fence_command: config.fence.is_some(),
        has_power_button: !description.built_in,
        local_console: context.console.is_some().then(host::random_u64).transpose()?,
        protocol,
        limits: Limits::default(),
    })
}

impl<'a> Driver<'a> {
    pub(crate) async fn primary(
        context: &'a mut ProcessContext,
        parts: Parts,
        record: Membership,
        start: &Start,
    ) -> Result<Exit, Error> {
        let Start { backups, patience, expect_console, .. } = *start;
        let console_offset = parts.vcpu.console_offset;
        let first = FirstRun { record, backups, patience, expect_console, console_offset };
        let config = node_config(context, &parts)?;
        let max_backlog = config.max_backlog_bytes();
        let node = Node::primary(parts.vcpu.mailbox.now(), config, first);
        Self::new(context, parts, node, max_backlog).run().await
    }

    pub(crate) async fn joiner(
        context: &'a mut ProcessContext,
        parts: Parts,
        Upstream { primary, reader, writer }: Upstream,
    ) -> Result<Exit, Error> {
        let config = node_config(context, &parts)?;
        let max_backlog = config.max_backlog_bytes();
        let node = Node::joiner(parts.vcpu.mailbox.now(), config, parts.me.clone(), primary);
        let mut driver = Self::new(context, parts, node, max_backlog);
        driver.add_link(primary, reader, writer, false);
        driver.tally.begin();
        driver.run().await
    }

    fn new(
        context: &'a mut ProcessContext,
        mut parts: Parts,
        node: Node,
        max_backlog: u64,
    ) -> Self {
        let (inbox, messages) = mpsc::channel(MAX_WAITING_MESSAGES);
        let delay = context.local.config.simulation.link_delay;
        parts.nets.listen(&parts.vcpu.mailbox);
        Self {
            context,
            parts,
            node,
            departure: None,
            messages,
            wiring: Wiring::new(Inbox(inbox), delay, max_backlog),
            links: HashMap::new(),
            join_tasks: HashMap::new(),
            consoles: HashMap::new(),
            commands: OpenCommands::default(),
            saver: None,
            tasks: JoinSet::new(),
            lingering: JoinSet::new(),
            tally: Tally::default(),
            health: HealthMonitor::new(),
        }
    }

    async fn run(mut self) -> Result<Exit, Error> {
        let mailbox = self.parts.vcpu.mailbox.clone();
        let mut alarm = std::pin::pin!(tokio::time::sleep_until(Instant::now().into()));
        let mut has_rung = false;
        loop {
            self.perform_queued();
            mailbox.hold(self.node.holds_guest());
            if let Some(departure) = self.departure.take() {
                return self.finish(departure).await;
            }
            // Most deadlines only ever move later, and an alarm that rings early does no harm.
            let due = mailbox.instant(self.node.deadline()).into();
            if std::mem::take(&mut has_rung) || due < alarm.deadline() {
                alarm.as_mut().reset(due);
            }
            tokio::select! {
                Some(message) = self.messages.recv() => self.take_message(message),
                report = self.parts.vcpu.next_report() => self.handle(report),
                Some(command) = self.context.commands.recv() => self.command(command),
                // Each caller may add requests for the vCPU thread, so none is taken while it is behind.
                Some(caller) = self.context.callers.recv(), if !mailbox.is_congested() => self.greet(caller),
                () = &mut alarm => {
                    has_rung = true;
                    // What peers have sent counts before their silence does.
                    tokio::task::yield_now().await;
                    self.take_burst(MAX_WAITING_MESSAGES);
                    self.pass_signs_of_life();
                    self.handle(NodeEvent::Timeout { progress: mailbox.progress() });
                }
            }
            self.take_burst(BURST);
        }
    }

    fn take_burst(&mut self, most: usize) {
        for _ in 0..most {
            let Ok(message) = self.messages.try_recv() else { break };
            self.take_message(message);
        }
        for _ in 0..most {
            let Some(report) = self.parts.vcpu.waiting_report() else { break };
            self.handle(report);
        }
    }

    fn take_message(&mut self, message: Message) {
        match message {
            Message::Event(event) => self.handle(event),
            // A later link to the same peer has replaced this one.
            Message::Link { peer, link, .. }
                if self.links.get(&peer).is_some_and(|l| l.id != link) => {}
            Message::Link {
                peer,
                event: NodeEvent::Frame { frame: Frame::Troubles(troubles), .. },
                ..
            } => {
                self.health.hear(peer, &troubles);
            }
            Message::Link {
                peer,
                event: NodeEvent::Frame { frame: Frame::Link(control), .. },
                ..
            } => self.control_link(peer, control),
            Message::Link { event, .. } => self.handle(event),
            Message::PathEnded { peer, path, error } => {
                if self.links.get_mut(&peer).is_some_and(|link| link.remove_path(path)) {
                    self.handle(NodeEvent::LinkLost { peer, error });
                }
            }
            Message::Extra { peer, extra, halves } => {
                self.extra_dialled(peer, extra, halves.0, halves.1)
            }
            Message::Saved(command, outcome) => self.saved(command, outcome),
            Message::Connected { peer, halves, is_on_second, event } => {
                // What earlier events asked for must not reach the new link.
                self.perform_queued();
                self.add_link(peer, halves.0, halves.1, is_on_second);
                self.handle(event);
            }
            Message::Resize(checked) => self.resize(checked),
            Message::ArbiterProbed(outcome) => self.health.arbiter_probed(outcome),
            Message::Forwarded(command, answer) => self.commands.answer(command, answer),
        }
    }

    fn handle(&mut self, event: NodeEvent) {
        self.node.handle(self.now(), event);
    }

    fn perform_queued(&mut self) {
        while let Some(effect) = self.node.poll_effect() {
            self.perform(effect);
        }
        self.parts.nets.flush();
    }

    fn perform(&mut self, effect: Effect) {
        match effect {
            Effect::Runner(request) => {
                if let Request::Follow(Follow::Execute { entry, .. }) = &request {
                    self.parts.nets.follow(entry);
                }
                self.parts.vcpu.mailbox.request(request);
            }
            Effect::Send { to, frame } => {
                use replication::Message::{Replace, Start};
                let opens_log = matches!(frame, Frame::Protocol(Start { .. } | Replace { .. }));
                if let Some(link) = self.links.get(&to) {
                    link.outbox.send(frame);
                }
                if opens_log {
                    self.offer_routes(to);
                }
            }
            Effect::Close(peer) => self.close_link(peer),
            Effect::Cut(peer) => self.cut_link(peer),
            Effect::Dial(peer) => self.dial(peer),
            Effect::Copy { joiner, task } => self.copy(joiner, task),

            Effect::Packet(packet) => self.parts.nets.send(packet),
            Effect::PacketLeft(packet) => self.parts.nets.retire(&packet),
            Effect::ClaimNetwork { heard } => {
                let mailbox = &self.parts.vcpu.mailbox;
                self.parts.nets.go_live(mailbox, mailbox.instant(heard));
            }
            Effect::OpenConsole { client, from } => self.open_local_console(client, from),
            Effect::Console { client, message } => self.send_to_console(client, message),
            Effect::CloseConsole(client) => drop(self.consoles.remove(&client)),

            Effect::Disk { ticket, disk, op } => self.submit(ticket, disk, op),
            Effect::LockDisks => self.lock_disks(),
            Effect::UnlockDisks => self.parts.storage.stop_writing(),
            Effect::StampCopies(record) => self.stamp_copies(&record),
            Effect::Arbiter(request) => self.ask_arbiter(request),
            Effect::Fence { victim, method } => self.fence(victim, method),
            Effect::Probe => self.probe(),

            Effect::Snapshot { command, step } => self.save(command, step),
            Effect::Done(command) => self.commands.answer(command, Ok(())),
            Effect::Refuse { command, refusal } => {
                self.saver.take_if(|saving| saving.command == command);
                self.commands.answer(command, Err(Error::failure(refusal)))
            }
            Effect::Notify(notice) => self.publish(notice),
            Effect::Measure(measurement) => self.tally.record(measurement),
            Effect::Finish(departure) => self.departure = Some(departure),
        }
    }

    fn now(&self) -> Duration {
        self.parts.vcpu.mailbox.now()
    }

    /// Runs `work` beside the loop, which gets its result.
    fn spawn(&mut self, work: impl Future<Output = Message> + Send + 'static) -> AbortHandle {
        while self.tasks.try_join_next().is_some() {}
        let inbox = self.wiring.inbox.clone();
        self.tasks.spawn(async move { inbox.send(work.await).await })
    }

    fn spawn_event(
        &mut self,
        work: impl Future<Output = NodeEvent> + Send + 'static,
    ) -> AbortHandle {
        self.spawn(async { Message::Event(work.await) })
    }

    fn linger(&mut self, work: impl Future<Output = ()> + Send + 'static) {
        while self.lingering.try_join_next().is_some() {}
        self.lingering.spawn(work);
    }
}
