//! The logic of the vCPU thread: leads a machine as a primary, or follows one as a backup.
//!
//! The thread passes each [`Request`] to [`Runner::handle`], calls [`Runner::step`] when none is
//! left, and waits as that says. An empty boundary takes no lock, system call or allocation.

mod changes;
mod fallback;
mod follow;
mod guest;
mod inputs;
mod lead;
mod replicated;
mod reproduce;
mod staging;
mod stream;

use std::time::Duration;

use proto::cluster::ReplicaId;
use proto::settings::Protocol;

use self::follow::Follower;
pub use self::guest::{
    EpochEnd, Guest, GuestError, GuestFailure, Outstanding, RecordingEnd, RunnerHost,
};
use self::lead::Leader;
pub use self::replicated::{Replicated, decode_state};
pub use self::reproduce::{Mismatch, Reproducer};
pub use self::staging::{StateError, append_state};
use crate::mailbox::Request;
use crate::strategy::Strategy;

const MILLISECOND: u64 = 1_000_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct RunnerConfig {
    pub id: ReplicaId,
    pub strategy: Strategy,
    pub protocol: Protocol,
    /// How many short epochs may share one reading of the host's clock; at least one.
    pub epochs_per_reading: u64,
    pub cadence: Cadence,
}

/// When a primary makes its entries. The times are nanoseconds. Safety depends on none of them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Cadence {
    /// The longest that a logged operation waits for its batch, when no output needs it sooner.
    pub batch: u64,
    /// The same after a batch with no output, except in verified lockstep. Each batch wakes threads
    /// on both hosts, and a longer one delays only a takeover that no client is waiting for.
    pub quiet_batch: u64,
    /// The longest that a batch waits once it holds much data.
    pub bulk: u64,
    /// The longest that a packet waits for its batch, while every epoch adds several more.
    pub packet_train: u64,
    /// Between comparisons of the state and the next stretch of memory, when busy and when idle.
    pub check: u64,
    pub idle_check: u64,
    /// Between checkpoints in checkpoint mode, when no output waits.
    pub checkpoint: u64,
    /// Between checkpoints in hybrid mode. It bounds the replay at a takeover, with room for a
    /// slower or colder backup.
    pub hybrid: u64,
    /// This many repairs within `fallback_window` cost more than checkpoints would.
    pub fallback_repairs: usize,
    pub fallback_window: u64,
    /// From a fallback until lockstep is tried again: at first, and after many tries have failed.
    pub calm_spell: u64,
    pub max_calm_spell: u64,
    /// Linux gives up on a request after 180 s, so a takeover reissues one that is older than this
    /// instead of leaving the retry to the guest.
    pub max_uncertain_age: u64,
}

impl Default for Cadence {
    fn default() -> Self {
        Self {
            batch: 8 * MILLISECOND,
            quiet_batch: 16 * MILLISECOND,
            bulk: MILLISECOND,
            packet_train: 3 * MILLISECOND / 2,
            check: 16 * MILLISECOND,
            idle_check: 250 * MILLISECOND,
            checkpoint: 25 * MILLISECOND,
            hybrid: 300 * MILLISECOND,
            fallback_repairs: 50,
            fallback_window: 5_000 * MILLISECOND,
            calm_spell: 60_000 * MILLISECOND,
            max_calm_spell: 3_600_000 * MILLISECOND,
            max_uncertain_age: 60_000 * MILLISECOND,
        }
    }
}

/// What the thread does before it calls [`Runner::step`] again.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Wait {
    No,
    /// Sleep until a request comes or the guest is no longer held, and at most this long.
    ForRequest(Option<Duration>),
    /// Sleep this long whatever comes, so that a joiner can catch up.
    Slowdown(Duration),
}

/// Guest time as this host counts it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct HostClock {
    nanos: u64,
    at: Duration,
}

impl HostClock {
    /// A peer's time could be anything; this leaves room for centuries more.
    const MAX_NANOS: u64 = 1 << 62;

    fn new(nanos: u64, at: Duration) -> Self {
        Self { nanos: nanos.min(Self::MAX_NANOS), at }
    }

    #[inline]
    fn nanos(&self, now: Duration) -> u64 {
        self.nanos + now.saturating_sub(self.at).as_nanos() as u64
    }
}

/// What leading and following both work with.
struct Context<'a, G, H> {
    guest: &'a mut Replicated<G>,
    config: &'a RunnerConfig,
    host: &'a mut H,
}

impl<G, H> Context<'_, G, H> {
    fn strategy(&self) -> Strategy {
        self.config.strategy.with_fallback(self.guest.monitor.fell_back)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
enum Role<U> {
    Leading(Box<Leader>),
    Following(Box<Follower<U>>),
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Runner<G: Guest> {
    pub guest: Replicated<G>,
    config: RunnerConfig,
    role: Role<G::Unpacked>,
}

impl<G: Guest> Runner<G> {
    /// The runner of a machine's first primary. The guest waits for `Lead::Resume`.
    pub fn leading(
        config: RunnerConfig,
        mut guest: Replicated<G>,
        host: &mut impl RunnerHost,
    ) -> Self {
        // A snapshot starts a new run, in the mode that the user has now chosen.
        guest.monitor.fell_back = false;
        let clock = HostClock::new(guest.machine.nanos(), host.now());
        let mut leader = Leader::new(&Context { guest: &mut guest, config: &config, host }, clock);
        leader.reissue_outstanding(&guest.machine);
        Self { guest, config, role: Role::Leading(Box::new(leader)) }
    }

    /// A joiner's runner. `received` is when the primary's state arrived.
    pub fn following(config: RunnerConfig, guest: Replicated<G>, received: Duration) -> Self {
        let follower = Follower::new(HostClock::new(guest.machine.nanos(), received));
        Self { guest, config, role: Role::Following(Box::new(follower)) }
    }

    pub fn is_leading(&self) -> bool {
        matches!(self.role, Role::Leading(_))
    }

    /// A request that does not fit the present role does nothing. After an error the replica ends.
    pub fn handle(
        &mut self,
        host: &mut impl RunnerHost,
        request: Request,
    ) -> Result<(), GuestError> {
        let cx = &mut Context { guest: &mut self.guest, config: &self.config, host };
        match (&mut self.role, request) {
            (Role::Leading(leader), Request::Lead(request)) => leader.handle(cx, request)?,
            (Role::Following(follower), Request::Follow(request)) => {
                if let Some(promotion) = follower.handle(cx, request)? {
                    self.role = Role::Leading(Box::new(Leader::promoted(cx, promotion)?));
                }
            }
            (Role::Leading(_), Request::Follow(_)) | (Role::Following(_), Request::Lead(_)) => {}
        }
        host.note_progress(self.guest.machine.epoch());
        Ok(())
    }

    /// On a primary: one boundary, and the epochs up to the next reading of the host's clock.
    #[inline]
    pub fn step(&mut self, host: &mut impl RunnerHost) -> Result<Wait, GuestError> {
        host.note_progress(self.guest.machine.epoch());
        let cx = &mut Context { guest: &mut self.guest, config: &self.config, host };
        match &mut self.role {
            Role::Leading(leader) => leader.step(cx),
            Role::Following(_) => Ok(Wait::ForRequest(None)),
        }
    }
}
