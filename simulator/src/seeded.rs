//! One seeded run: a storm of faults, then a calm in which the machine must recover.
//!
//! Once it has, as many replicas are killed at once as it claims to tolerate. It must recover
//! again, and then end in good order.

use std::collections::BTreeMap;
use std::time::Duration;

use fastrand::Rng;
use replication::{Config, Role};

use crate::NodeId;
use crate::checker::{Tally, Violation};
use crate::guest::Work;
use crate::runtime::Mode;
use crate::weather::{Fault, Outage, Outages, Pace};
use crate::world::{Event, World};

const TICK: Duration = Duration::from_millis(1);
const TIMEOUT_TICKS: u32 = 20;
const STUCK_TICKS: u32 = 4 * TIMEOUT_TICKS;
const STORM_TICKS: u64 = 400;
/// How long each stage of the calm may take.
const PATIENCE_TICKS: u64 = 1_000;
/// Long enough for any suspicion left over from the storm to come out.
const STEADY_TICKS: u32 = TIMEOUT_TICKS + 5;
const LARGEST_BATCH: usize = 12;
/// A dead node's write is slow even on a fast disk, so that only a fence keeps it from doing harm.
const ORPHAN_WRITE_PACE: u8 = 2;

/// Runs the simulation that `seed` names. With `trace`, prints every event to standard error.
pub fn simulate(seed: u64, trace: bool) -> Result<Tally, Violation> {
    let mut run = Run::new(seed, trace);
    run.storm()?;
    if !run.recover()? {
        run.world.env.tally().machines_lost += 1;
        return Ok(*run.world.env.tally());
    }
    run.kill_all_but_one();
    if !run.recover()? {
        return Err(Violation::NoRecovery("surviving the failures that it claimed to tolerate"));
    }
    run.end()?;
    Ok(*run.world.env.tally())
}

struct Run {
    world: World,
    mode: Mode,
    rng: Rng,
    trace: bool,
    tick: u64,
    backups: usize,
    pace: Pace,
    outages: Outages,
    /// The chance, in percent, that a backup's next job goes wrong.
    glitches: u8,
    progress: BTreeMap<NodeId, u64>,
    events: Vec<(NodeId, Event)>,
}

impl Run {
    fn new(seed: u64, trace: bool) -> Self {
        let mut rng = Rng::with_seed(seed);
        let mode = Mode::ALL[rng.usize(..Mode::ALL.len())];
        let config = Config {
            stuck: TICK * STUCK_TICKS,
            retry: TICK * 3,
            ack_delay: TICK * 2,
            lag_bytes: rng.u64(16..200),
            lag_age: TICK * rng.u32(8..40),
            join_bytes: 400,
            ..Config::new(mode.rule(), TICK * TIMEOUT_TICKS)
        };
        let (backups, pace) = (rng.usize(1..=3), Pace::draw(&mut rng));
        if trace {
            eprintln!("{mode:?} with {backups} backups, {pace:?}, {config:?}");
        }
        Self {
            world: World::new(mode, config),
            mode,
            rng,
            trace,
            tick: 0,
            backups,
            pace,
            outages: Outages::default(),
            glitches: 0,
            progress: BTreeMap::new(),
            events: Vec::new(),
        }
    }

    fn chance(&mut self, percent: u8) -> bool {
        self.rng.u8(..100) < percent
    }

    fn apply(&mut self, node: NodeId, event: Event) {
        self.world.apply(node, event);
        if self.trace && !matches!(event, Event::Tick { .. }) {
            let state = self.world.runtime(node).map(|runtime| {
                let replica = &runtime.replica;
                (replica.role(), replica.appended(), replica.released())
            });
            let members: Vec<_> = self.world.members().collect();
            eprintln!("{} node {node}: {event:?} -> {state:?}, members {members:?}", self.tick);
        }
    }

    /// Lets one tick pass, with its events in a random order.
    fn step(&mut self) -> Result<(), Violation> {
        self.tick += 1;
        self.world.env.now += TICK;
        self.outages.end_those_due(self.tick);

        let mut events = std::mem::take(&mut self.events);
        self.world.pending(&mut events);
        events.retain(|&(node, event)| {
            let is_orphan = matches!(event, Event::Land(_)) && self.world.runtime(node).is_none();
            self.chance(if is_orphan { ORPHAN_WRITE_PACE } else { self.pace.of(event) })
        });
        self.add_routine(&mut events);
        self.rng.shuffle(&mut events);
        for (node, event) in events.drain(..) {
            if !self.outages.block(node, event) {
                let event = self.vary(event);
                self.apply(node, event);
            }
        }
        self.events = events;
        self.world.violation().cloned().map_or(Ok(()), Err)
    }

    /// Timers, new work for the guest, new backups, and the arbiter's lapses.
    fn add_routine(&mut self, events: &mut Vec<(NodeId, Event)>) {
        let Self { world, rng, pace, outages, .. } = self;
        let mut healthy = 0;
        for (node, runtime) in world.running() {
            healthy += usize::from(!world.was_struck(node));
            let progress = self.progress.entry(node).or_default();
            *progress += u64::from(!outages.has(Outage::Stalled(node)));
            events.push((node, Event::Tick { progress: *progress }));
            if runtime.is_live() && rng.u8(..100) < pace.new_work {
                events
                    .push((node, Event::Run(rng.choice([Work::Think, Work::Speak, Work::Write]))));
            }
            let timeouts = if outages.has(Outage::Arbiter(node)) { 15 } else { pace.failure };
            if runtime.request.is_some() && rng.u8(..100) < timeouts {
                events.push((node, Event::ArbiterTimeout));
            }
        }
        if let Some((primary, _)) = world.primary()
            && healthy <= self.backups
            && rng.u8(..4) == 0
        {
            events.push((primary, Event::Join));
        }
        let strays = world.env.arbiter.strays.len();
        if strays > 0 && rng.u8(..10) == 0 {
            events.push((0, Event::Stray(rng.usize(..strays))));
        }
    }

    fn vary(&mut self, event: Event) -> Event {
        match event {
            Event::Deliver { from, .. } => {
                Event::Deliver { from, frames: self.batch(self.pace.network) }
            }
            Event::Fence if self.chance(self.pace.failure) => Event::FenceFails,
            Event::Execute { .. } if self.chance(self.glitches) => Event::Glitch,
            Event::Execute { .. } => Event::Execute { jobs: self.batch(self.pace.processor) },
            _ => event,
        }
    }

    /// How many frames or jobs are taken at once. At full pace that is enough to keep up.
    fn batch(&mut self, pace: u8) -> usize {
        let least = if pace == 100 { LARGEST_BATCH / 2 } else { 1 };
        self.rng.usize(least..=LARGEST_BATCH)
    }

    fn storm(&mut self) -> Result<(), Violation> {
        let faults = Fault::draw_some(&mut self.rng);
        // Verified lockstep must hold however often the replicas diverge.
        let usual_glitches = if self.mode == Mode::Verified { self.rng.u8(..30) } else { 0 };
        let usual_gap = self.rng.u64(10..80);
        let mut next_fault = self.rng.u64(..usual_gap);
        while self.tick < STORM_TICKS {
            if self.tick >= next_fault
                && let Some(&fault) = self.rng.choice(&faults)
            {
                self.inject(fault);
                // The hard cases are the second fault in the middle of handling the first.
                let gap = if self.rng.bool() { 8 } else { 2 * usual_gap };
                next_fault = self.tick + self.rng.u64(..gap);
            }
            self.step()?;
            self.glitches = usual_glitches.max(self.glitches / 2);
        }
        self.pace = Pace::CALM;
        self.glitches = 0;
        self.outages.end_those_due(Outages::FOREVER - 1);
        Ok(())
    }

    fn inject(&mut self, fault: Fault) {
        let running: Vec<_> = self.world.running().map(|(node, _)| node).collect();
        let (Some(&any), Some(&other)) = (self.rng.choice(&running), self.rng.choice(&running))
        else {
            return;
        };
        let primary = self.world.members().next().filter(|_| self.rng.bool());
        let node = primary.unwrap_or(any);
        let until = self.tick + self.rng.u64(1..=u64::from(STUCK_TICKS + TIMEOUT_TICKS));
        let has_spare = self.world.survivors().any(|survivor| survivor != node);
        if self.trace {
            eprintln!("{} node {node}: {fault:?} (other {other}, until {until})", self.tick);
        }
        match fault {
            Fault::Crash if has_spare => {
                let silent = self.rng.bool();
                self.apply(node, Event::Crash { silent });
            }
            Fault::Hang if has_spare => {
                self.world.strike(node);
                self.outages.add(Outage::Stalled(node), Outages::FOREVER);
            }
            Fault::Leave if has_spare => self.apply(any, Event::Leave),
            Fault::Crash | Fault::Hang | Fault::Leave => {}
            Fault::Cut => self.apply(other, Event::Cut { from: node }),
            Fault::Partition => {
                self.outages.add(Outage::Link { from: node, to: other }, until);
                self.outages.add(Outage::Link { from: other, to: node }, until);
            }
            Fault::OneWayPartition => {
                let (from, to) = if self.rng.bool() { (node, other) } else { (other, node) };
                self.outages.add(Outage::Link { from, to }, until);
            }
            Fault::Isolation => self.outages.add(Outage::Isolated(node), until),
            Fault::Pause => self.outages.add(Outage::Paused(node), until),
            Fault::Stall => self.outages.add(Outage::Stalled(node), until),
            Fault::ArbiterOutage => self.outages.add(Outage::Arbiter(node), until),
            Fault::Glitch => self.glitches = 60,
            Fault::HandOver => self.apply(node, Event::HandOver),
        }
    }

    /// Whether there is one live primary, fully protected, and every other replica has stopped.
    fn is_whole(&self) -> bool {
        let Some((primary, runtime)) = self.world.primary() else { return false };
        let is_member = |node| self.world.members().any(|member| member == node);
        let is_in_order = |(node, role)| match (is_member(node), self.world.was_struck(node)) {
            (true, false) => node == primary || role == Role::Backup,
            // One that hangs cannot even stop.
            (false, true) => true,
            _ => false,
        };
        let mut roles = self.world.running().map(|(node, runtime)| (node, runtime.replica.role()));
        runtime.replica.ready_backups() >= self.backups
            && self.world.survivors().count() == self.world.members().count()
            && roles.all(is_in_order)
    }

    /// Waits until the machine is whole and writes again. False if it has no survivor.
    fn recover(&mut self) -> Result<bool, Violation> {
        let (mut steady, mut version) = (0, 0);
        for _ in 0..PATIENCE_TICKS {
            self.step()?;
            let promised = self.world.env.checker.promised().version;
            if steady == 0 {
                version = promised;
            }
            steady = if self.is_whole() { steady + 1 } else { 0 };
            if steady >= STEADY_TICKS && promised > version {
                return Ok(true);
            }
        }
        match (self.world.survivors().next(), self.world.primary()) {
            (None, _) => Ok(false),
            (_, None) => Err(Violation::NoRecovery("a live primary")),
            _ if steady == 0 => Err(Violation::NoRecovery("protection")),
            _ => Err(Violation::NoRecovery("completing a write")),
        }
    }

    fn kill_all_but_one(&mut self) {
        let mut victims: Vec<_> = self.world.members().collect();
        victims.remove(self.rng.usize(1..victims.len()));
        for victim in victims {
            let silent = self.rng.bool();
            self.apply(victim, Event::Crash { silent });
        }
    }

    fn end(&mut self) -> Result<(), Violation> {
        let mut last_guest = None;
        for _ in 0..PATIENCE_TICKS {
            if let Some((primary, _)) = self.world.primary() {
                self.apply(primary, Event::End);
            }
            if let Some((_, runtime)) = self.world.primary() {
                last_guest = Some(runtime.guest.clone());
            }
            self.step()?;
            if self.world.running().all(|(node, _)| self.world.was_struck(node)) {
                break;
            }
        }
        let env = &self.world.env;
        let has_ended = env.arbiter.record.ended
            && self.world.running().all(|(node, _)| self.world.was_struck(node));
        match last_guest.filter(|_| has_ended) {
            None => Err(Violation::NoRecovery("ending")),
            Some(guest) if guest.words != env.checker.words() => {
                Err(Violation::LostOutput { offset: env.checker.words() })
            }
            Some(guest) if guest.written != env.disk.block => {
                Err(Violation::LostWrite { version: guest.written.version })
            }
            Some(_) => Ok(()),
        }
    }
}
