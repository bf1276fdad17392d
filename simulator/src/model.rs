//! The same world under stateright: every order of every event, within a small budget.
//!
//! Time stands still. A timeout can only make a replica suspect a peer, and a link may be cut or
//! given up at any moment, so every suspicion that a clock could cause is explored without one.

use std::time::Duration;

use replication::{Config, Role};
use stateright::{Model, Property};

use crate::NodeId;
use crate::environment::node_id;
use crate::guest::Work;
use crate::network::Frame;
use crate::runtime::{Intent, Mode, Runtime};
use crate::world::{Event, World};

/// How many of each may still happen. All that follows from them is free.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Budget {
    /// Epochs in which the guest prints and starts a write.
    pub writes: u8,
    /// Epochs in which it only prints.
    pub words: u8,
    /// Crashes, cut links, false suspicions, glitches, lost answers and failed fences.
    pub faults: u8,
    pub joins: u8,
    /// Handovers, ends and backups that leave.
    pub commands: u8,
}

/// A machine that starts with `backups` backups, and what may happen to it.
#[derive(Clone, Copy, Debug)]
pub struct Exploration {
    pub mode: Mode,
    pub backups: usize,
    pub budget: Budget,
}

type Step = (NodeId, Event);

impl Model for Exploration {
    type State = (World, Budget);
    type Action = Step;

    fn init_states(&self) -> Vec<Self::State> {
        let config = Config {
            rule: self.mode.rule(),
            retry: Duration::ZERO,
            ack_delay: Duration::ZERO,
            ..Config::default()
        };
        let mut world = World::new(self.mode, config);
        for _ in 0..self.backups {
            world.apply(0, Event::Join);
            while let Some(&(node, event)) = inevitable(&world).first() {
                world.apply(node, event);
            }
        }
        vec![(world, self.budget)]
    }

    fn actions(&self, (world, budget): &Self::State, steps: &mut Vec<Step>) {
        if world.violation().is_some() {
            return;
        }
        steps.extend(inevitable(world));
        steps.extend((0..world.env.arbiter.strays.len()).map(|index| (0, Event::Stray(index))));
        for (node, runtime) in world.running() {
            let mut offer = |event| steps.push((node, event));
            offer_work(world, runtime, budget, &mut offer);
            if budget.faults > 0 {
                offer_faults(world, node, runtime, &mut offer);
            }
        }
    }

    fn next_state(&self, state: &Self::State, (node, event): Step) -> Option<Self::State> {
        let (mut world, mut budget) = state.clone();
        match event {
            Event::Run(Some(Work::Write)) => budget.writes -= 1,
            Event::Run(Some(_)) => budget.words -= 1,
            Event::Join => budget.joins -= 1,
            Event::HandOver | Event::End | Event::Leave => budget.commands -= 1,
            Event::GiveUp(peer) if will_never_dial(&world, peer, node) => {}
            Event::GiveUp(_)
            | Event::Crash { .. }
            | Event::Cut { .. }
            | Event::Glitch
            | Event::ArbiterTimeout
            | Event::FenceFails => budget.faults -= 1,
            _ => {}
        }
        world.apply(node, event);
        Some((world, budget))
    }

    fn properties(&self) -> Vec<Property<Self>> {
        vec![
            Property::always("the checker has no complaint", |_, (world, _): &Self::State| {
                world.violation().is_none()
            }),
            Property::always("it comes to rest in good order", |_, (world, _): &Self::State| {
                is_in_good_order(world) || !inevitable(world).is_empty()
            }),
            Property::sometimes("another replica goes live", |_, (world, _): &Self::State| {
                world.primary().is_some_and(|(node, _)| node != 0)
            }),
        ]
    }
}

/// What happens by itself, including the end of the wait for a backup that will not come.
fn inevitable(world: &World) -> Vec<Step> {
    let mut steps = Vec::new();
    world.pending(&mut steps);
    for (node, runtime) in world.running() {
        let gone = awaited(world, node, runtime).filter(|&peer| will_never_dial(world, peer, node));
        steps.extend(gone.map(|peer| (node, Event::GiveUp(peer))));
    }
    steps
}

/// The backups that `node`, as a new primary, has no link with.
fn awaited(world: &World, node: NodeId, runtime: &Runtime) -> impl Iterator<Item = NodeId> {
    let record = runtime.replica.record();
    let leads = node_id(record.primary.id) == node;
    let backups = record.backups.iter().map(|backup| node_id(backup.id));
    backups.filter(move |&peer| {
        leads && !world.env.network.reads(node, peer) && !runtime.lost.contains(&peer)
    })
}

/// Whether `backup` has stopped, or knows of a primary that came after `primary`.
fn will_never_dial(world: &World, backup: NodeId, primary: NodeId) -> bool {
    let record = |node| world.runtime(node).map(|runtime| runtime.replica.record());
    record(backup).zip(record(primary)).is_none_or(|(theirs, ours)| {
        theirs.generation > ours.generation && theirs.primary != ours.primary
    })
}

fn offer_work(world: &World, runtime: &Runtime, budget: &Budget, offer: &mut impl FnMut(Event)) {
    let leads = runtime.is_live() && runtime.intent == Intent::Run;
    let runs = leads && runtime.may_run(world.env.now);
    let choices = [
        (runs && budget.writes > 0, Event::Run(Some(Work::Write))),
        (runs && budget.words > 0, Event::Run(Some(Work::Speak))),
        (leads && budget.joins > 0, Event::Join),
        (leads && budget.commands > 0, Event::HandOver),
        (leads && budget.commands > 0, Event::End),
        (runtime.replica.role() == Role::Backup && budget.commands > 0, Event::Leave),
    ];
    choices.into_iter().filter(|choice| choice.0).for_each(|choice| offer(choice.1));
}

fn offer_faults(world: &World, node: NodeId, runtime: &Runtime, offer: &mut impl FnMut(Event)) {
    let choices = [
        (true, Event::Crash { silent: false }),
        (runtime.may_glitch(), Event::Glitch),
        (runtime.request.is_some(), Event::ArbiterTimeout),
        (runtime.fencing.is_some(), Event::FenceFails),
    ];
    choices.into_iter().filter(|choice| choice.0).for_each(|choice| offer(choice.1));
    for (from, to, frames) in world.env.network.pipes() {
        if to == node && frames.front() != Some(&Frame::End) {
            offer(Event::Cut { from });
        }
    }
    let late = awaited(world, node, runtime).filter(|&peer| !will_never_dial(world, peer, node));
    late.for_each(|peer| offer(Event::GiveUp(peer)));
}

/// Only members run, nothing is held or outstanding, and every word has been printed.
fn is_in_good_order(world: &World) -> bool {
    if world.env.arbiter.record.ended || world.survivors().next().is_none() {
        return world.running().next().is_none();
    }
    world.primary().is_some_and(|(_, primary)| {
        primary.guest.outstanding.is_none()
            && primary.guest.words == world.env.checker.words()
            && primary.intent == Intent::Run
            && primary.replica.ready_backups() + 1 == world.members().count()
            && world.running().count() == world.members().count()
    })
}
