//! The runtime of a primary: it runs the guest, and turns its epochs into entries.

use std::mem;
use std::time::Duration;

use super::{Intent, Mode, Payload, Runtime, Stamped, stamp};
use crate::environment::Environment;
use crate::guest::{Input, Output, Work};

const EPOCHS_PER_HYBRID_CHECKPOINT: u64 = 3;
const EPOCH_BYTES: usize = 1;
const PIECE_BYTES: usize = 4;

impl Runtime {
    pub(super) fn go_live(&mut self, env: &mut Environment, planned: bool) {
        self.live_after = Some(self.replica.appended());
        env.tally().forks += u64::from(self.own_way.is_some());
        if planned {
            env.tally().handovers += 1;
        } else {
            env.tally().takeovers += 1;
            self.inputs.push(Input::Uncertain);
        }
    }

    pub fn may_run(&self, now: Duration) -> bool {
        let awaits_acks =
            self.mode == Mode::Original && self.replica.acknowledged() < self.replica.appended();
        self.is_live()
            && self.intent != Intent::Wait
            && !awaits_acks
            && !self.replica.should_throttle(now)
    }

    /// Runs one epoch, with the inputs that have arrived and with new `work` unless it is quiescing.
    pub fn run_epoch(&mut self, now: Duration, work: Option<Work>) {
        let mut inputs = mem::take(&mut self.inputs);
        let work = work.filter(|_| self.intent == Intent::Run);
        inputs.extend(work.map(|work| Input::Tick { host: self.id, work }));
        let mut outputs = self.take_own_words();
        outputs.extend(self.guest.run_epoch(&inputs));

        if self.mode == Mode::Checkpoint {
            self.append_state(now, outputs);
        } else {
            let payload = Payload::Epoch { inputs, digest: self.guest.digest };
            self.append(now, payload, EPOCH_BYTES, outputs);
        }
        if self.mode == Mode::Hybrid
            && self.guest.epoch.is_multiple_of(EPOCHS_PER_HYBRID_CHECKPOINT)
        {
            self.append_state(now, Vec::new());
        }
        self.act_on_intent(now);
    }

    /// What it printed after a mismatch is in no entry yet. P7 sees to a write made then.
    fn take_own_words(&mut self) -> Vec<Output> {
        let mut outputs = self.own_way.take().unwrap_or_default();
        outputs.retain(|output| matches!(output, Output::Word(_)));
        outputs
    }

    /// A repair must not come between a takeover and the epoch that raises P7.
    pub fn may_repair(&self) -> bool {
        self.owes_repair && self.is_live() && self.own_way.is_none()
    }

    pub fn repair(&mut self, env: &mut Environment) {
        self.owes_repair = false;
        env.tally().repairs += 1;
        self.append_state(env.now, Vec::new());
    }

    /// Hands over or ends, if that is wanted, once the guest's I/O is complete.
    pub fn act_on_intent(&mut self, now: Duration) {
        if self.guest.outstanding.is_some() || !self.inputs.is_empty() {
            return;
        }
        match self.intent {
            Intent::HandOver => self.replica.hand_over(now),
            Intent::End => assert!(self.replica.end(now), "a live primary refused to end"),
            Intent::Run | Intent::Wait => return,
        }
        self.intent = Intent::Wait;
    }

    fn append_state(&mut self, now: Duration, outputs: Vec<Output>) {
        self.append(now, Payload::Piece, PIECE_BYTES, Vec::new());
        let unstamp = |outputs: &[Stamped]| outputs.iter().map(|&(_, output)| output).collect();
        let earlier = self.replica.held_entries().map(|(seq, outputs)| (seq, unstamp(outputs)));
        let held = earlier.chain([(self.replica.appended() + 1, outputs.clone())]).collect();
        self.append(now, Payload::State { guest: self.guest.clone(), held }, PIECE_BYTES, outputs);
    }

    fn append(&mut self, now: Duration, payload: Payload, bytes: usize, outputs: Vec<Output>) {
        let outputs = stamp(self.replica.appended() + 1, outputs);
        self.replica.append(now, payload, bytes, outputs);
    }
}
