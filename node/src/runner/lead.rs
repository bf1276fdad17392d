//! A primary's runner: delivers inputs at boundaries, runs epochs, and logs both (rules P1 and P2).

use std::time::Duration;

use proto::io::{DiskResult, Input};
use proto::log::{InputCursor, LogOp};

use super::changes::Since;
use super::follow::Promotion;
use super::guest::{EpochEnd, Guest, GuestError, RunnerHost};
use super::inputs::{Inputs, Next};
use super::stream::Stream;
use super::{Context, HostClock, MILLISECOND, Wait};
use crate::event::CommandId;
use crate::mailbox::{Arrival, Gated, Lead, Report};

/// How often the host's clock is logged while the guest runs.
const SAMPLE_INTERVAL: u64 = MILLISECOND;
const MAX_SLOWDOWN_SLEEP: Duration = Duration::from_millis(100);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Pace {
    Running,
    /// Stopped by the pause of this number, and taking disk completions until none is outstanding.
    Draining(u64),
    Paused,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct Leader {
    inputs: Inputs,
    stream: Stream,
    clock: HostClock,
    /// The host's clock at the last reading, and at the last one that was logged.
    now: u64,
    sampled: u64,
    pace: Pace,
    slowdown: u32,
}

impl Leader {
    /// A primary whose guest waits to be resumed.
    pub fn new(cx: &Context<impl Guest, impl RunnerHost>, clock: HostClock) -> Self {
        let now = clock.nanos(cx.host.now());
        let (stream, inputs) = (Stream::new(cx, now), Inputs::default());
        Self { stream, inputs, clock, now, sampled: 0, pace: Pace::Paused, slowdown: 0 }
    }

    /// A snapshot may hold requests that its disks have not performed, or only in part.
    pub fn reissue_outstanding(&mut self, machine: &impl Guest) {
        let requests = machine.outstanding().into_iter().map(|outstanding| outstanding.request);
        self.stream.outputs.extend(requests.map(Gated::Disk));
    }

    /// Goes live in a former primary's place, and settles its outstanding requests (rule P7).
    pub fn promoted(
        cx: &mut Context<impl Guest, impl RunnerHost>,
        promotion: Promotion,
    ) -> Result<Self, GuestError> {
        let Promotion { planned, followers, clock, unsent, adopted } = promotion;
        let mut leader = Self::new(cx, clock);
        leader.pace = Pace::Running;
        leader.stream.inherit(cx, followers, unsent, adopted);
        leader.sample(cx)?;

        let (mut uncertain, mut reissued) = (0, 0);
        let now = cx.guest.machine.nanos();
        for outstanding in cx.guest.machine.outstanding() {
            let age = now.saturating_sub(outstanding.submitted_nanos);
            let guest_will_retry =
                outstanding.driver_retries && age <= cx.config.cadence.max_uncertain_age;
            if !planned && guest_will_retry {
                let (request, result) = (outstanding.request.id, DiskResult::Uncertain);
                leader.deliver(cx, (Input::Disk { request, result }, None))?;
                uncertain += 1;
            } else {
                leader.stream.outputs.insert(reissued, Gated::Disk(outstanding.request));
                reissued += 1;
            }
        }
        let (shown, disk_bytes) = (cx.guest.monitor.shown, cx.guest.machine.disk_bytes());
        cx.host.report(Report::Promoted { uncertain, reissued, shown, disk_bytes });
        Ok(leader)
    }

    pub fn handle(
        &mut self,
        cx: &mut Context<impl Guest, impl RunnerHost>,
        request: Lead,
    ) -> Result<(), GuestError> {
        let stream = &mut self.stream;
        match request {
            Lead::Arrival(arrival) => {
                // A client that repeats keys has missed their acknowledgement.
                if let Arrival::Keys { session, offset, .. } = arrival
                    && let Some(through) = cx.guest.monitor.typed(session).filter(|&n| n > offset)
                {
                    stream.outputs.push(Gated::Typed(InputCursor { session, through }));
                }
                self.inputs.push(arrival);
            }
            Lead::Deliver(input) => {
                self.sample(cx)?;
                self.deliver(cx, (input, None))?;
            }
            Lead::Resize { disk, bytes } => {
                self.deliver(cx, (Input::DiskResized { disk, bytes }, None))?;
                self.stream.outputs.push(Gated::Resized);
            }
            Lead::Shown(shown) => cx.guest.monitor.shown = shown,
            Lead::Acknowledged => stream.acknowledged(),
            Lead::Pause { number, drain: true } => self.pace = Pace::Draining(number),
            Lead::Pause { number, drain: false } => self.pause(cx, number)?,
            Lead::Resume => self.pace = Pace::Running,
            Lead::Harvest(joiner) => {
                let pages = cx.guest.take_changes(Since::Copied(joiner))?;
                cx.host.report(Report::Harvested { joiner, pages });
            }
            Lead::Attach(joiner) => {
                self.slowdown = 0;
                stream.attach(cx, joiner, self.now)?;
            }
            Lead::Slow(factor) => self.slowdown = factor,
            Lead::Gone(peer) => {
                self.slowdown = 0;
                stream.forget(cx, peer, self.now)?;
            }
            Lead::Repair { backup, damage } => stream.repair(cx, backup, damage, self.now)?,
            Lead::Changes(snapshot) => {
                let pages = cx.guest.take_changes(Since::Saved(snapshot))?;
                cx.host.report(Report::Changed { snapshot, pages });
            }
            Lead::Capture(snapshot) => self.capture(cx, snapshot)?,
            Lead::Abandon(snapshot) => self.forget_snapshot(cx, snapshot),
        }
        Ok(())
    }

    #[inline]
    pub fn step(
        &mut self,
        cx: &mut Context<impl Guest, impl RunnerHost>,
    ) -> Result<Wait, GuestError> {
        self.now = self.clock.nanos(cx.host.now());
        match self.pace {
            Pace::Running if cx.host.is_held() || self.stream.blocks_guest() => self.idle(cx, None),
            Pace::Running => self.advance(cx),
            Pace::Draining(number) => self.drain(cx, number).map(|()| Wait::ForRequest(None)),
            Pace::Paused if self.stream.outputs.is_empty() => Ok(Wait::ForRequest(None)),
            Pace::Paused => self.idle(cx, None),
        }
    }

    fn capture(
        &mut self,
        cx: &mut Context<impl Guest, impl RunnerHost>,
        snapshot: CommandId,
    ) -> Result<(), GuestError> {
        let (started, mut pieces) = (cx.host.now(), Vec::new());
        let pages = cx.guest.take_changes(Since::Saved(snapshot))?;
        cx.guest.copy_state(&pages, u64::MAX, |piece| pieces.push(piece))?;
        self.forget_snapshot(cx, snapshot);
        cx.host.report(Report::Captured { snapshot, pieces, pause: cx.host.now() - started });
        Ok(())
    }

    fn forget_snapshot(
        &mut self,
        cx: &mut Context<impl Guest, impl RunnerHost>,
        snapshot: CommandId,
    ) {
        cx.guest.changes.forget(Since::Saved(snapshot));
        self.slowdown = 0;
    }

    fn pause(
        &mut self,
        cx: &mut Context<impl Guest, impl RunnerHost>,
        number: u64,
    ) -> Result<(), GuestError> {
        self.pace = Pace::Paused;
        self.stream.ship_all(cx, self.now)?;
        cx.host.report(Report::Quiet { number });
        Ok(())
    }

    fn drain(
        &mut self,
        cx: &mut Context<impl Guest, impl RunnerHost>,
        number: u64,
    ) -> Result<(), GuestError> {
        while let Some(next) = self.inputs.next_completion(cx.host) {
            self.deliver(cx, next)?;
        }
        if cx.guest.machine.outstanding().is_empty() {
            self.pause(cx, number)?;
        } else if !self.stream.outputs.is_empty() {
            self.stream.ship(cx, self.now)?;
        }
        Ok(())
    }

    #[inline]
    fn advance(
        &mut self,
        cx: &mut Context<impl Guest, impl RunnerHost>,
    ) -> Result<Wait, GuestError> {
        if cx.guest.machine.powered_off() {
            self.pace = Pace::Paused;
            cx.host.report(Report::PoweredOff);
            return Ok(Wait::ForRequest(None));
        }
        let timer = cx.guest.machine.next_timer();
        if self.now - self.sampled >= SAMPLE_INTERVAL || timer.is_some_and(|due| due <= self.now) {
            self.sample(cx)?;
        }
        while self.inputs.may_have_input(cx.guest) {
            let Some(next) = self.inputs.next(cx.guest, cx.host)? else { break };
            self.sample(cx)?;
            self.deliver(cx, next)?;
        }
        if cx.guest.machine.is_idle() && !cx.guest.machine.powered_off() {
            let timer = cx.guest.machine.next_timer();
            return self.idle(cx, timer);
        }
        self.run_epochs(cx)?;
        let now = || self.clock.nanos(cx.host.now());
        match self.stream.is_in_packet_train(cx, self.now, now) && self.slowdown == 0 {
            true => self.stream.ship_if_full(cx, self.now)?,
            false => self.stream.ship_if_due(cx, self.now)?,
        }
        if self.slowdown == 0 {
            return Ok(Wait::No);
        }
        let ran = Duration::from_nanos(self.clock.nanos(cx.host.now()) - self.now);
        Ok(Wait::Slowdown((ran * self.slowdown).min(MAX_SLOWDOWN_SLEEP)))
    }

    #[inline]
    fn run_epochs(
        &mut self,
        cx: &mut Context<impl Guest, impl RunnerHost>,
    ) -> Result<(), GuestError> {
        let waits = self.stream.waits_at_each_boundary();
        let most = if waits { 1 } else { cx.config.epochs_per_reading };
        let mut epochs = 0;
        let end = loop {
            let end = cx.guest.machine.run_epoch()?;
            epochs += 1;
            let calm = !cx.guest.machine.has_outputs() && !cx.host.has_requests();
            if !(matches!(end, EpochEnd::Full) && calm && epochs < most) {
                break end;
            }
        };
        cx.guest.collect_outputs(&mut self.stream.outputs);
        if let Some(failure) = cx.guest.machine.take_failure() {
            cx.host.report(Report::GuestFailed(failure));
        }
        match end {
            EpochEnd::Full | EpochEnd::Stopped => self.stream.log_epochs(epochs),
            EpochEnd::Rebooted => {
                self.stream.log_epochs(epochs);
                cx.host.report(Report::Rebooted);
            }
            EpochEnd::Suspect(cause) => {
                self.stream.log(LogOp::Suspect { cause });
                self.stream.log_epochs(epochs);
            }
            EpochEnd::Uncounted(cause) => self.stream.log_inexact(epochs - 1, cause),
            EpochEnd::Inexact(cause) => {
                self.stream.note_inexact_epoch(&cx.config.cadence, self.now);
                if self.stream.is_unread() {
                    cx.host.report(Report::Inexact { cause: cause.clone() });
                }
                self.stream.log_inexact(epochs - 1, cause);
            }
        }
        Ok(())
    }

    /// Gives the machine the host's clock, unless it has this very reading already.
    fn sample(&mut self, cx: &mut Context<impl Guest, impl RunnerHost>) -> Result<(), GuestError> {
        if self.sampled == self.now {
            return Ok(());
        }
        self.sampled = self.now;
        self.deliver(cx, (Input::Clock { nanos: self.now }, None))
    }

    fn deliver(
        &mut self,
        cx: &mut Context<impl Guest, impl RunnerHost>,
        (input, cursor): Next,
    ) -> Result<(), GuestError> {
        self.stream.make_room(cx, input.bytes(), self.now)?;
        if let Err(error) = cx.guest.machine.deliver(&input) {
            // Any host on the network can send a frame that the device refuses.
            if matches!(input, Input::Packet { .. }) {
                return Ok(());
            }
            return Err(GuestError(format!("the machine refused an input: {error}")));
        }
        cx.guest.collect_outputs(&mut self.stream.outputs);
        self.stream.log(LogOp::Input(input));
        if let Some(cursor) = cursor {
            cx.guest.monitor.note_typed(cursor);
            self.stream.log(LogOp::Typed(cursor));
            self.stream.outputs.push(Gated::Typed(cursor));
        }
        self.stream.ship_if_full(cx, self.now)
    }

    /// The guest cannot run: wait until the next entry or the guest's `timer` is due.
    fn idle(
        &mut self,
        cx: &mut Context<impl Guest, impl RunnerHost>,
        timer: Option<u64>,
    ) -> Result<Wait, GuestError> {
        self.stream.ship_if_due(cx, self.now)?;
        let due = [timer, self.stream.next_due(cx)].into_iter().flatten().min();
        let left = |due: u64| due.saturating_sub(self.clock.nanos(cx.host.now()));
        Ok(Wait::ForRequest(due.map(left).map(Duration::from_nanos)))
    }
}
