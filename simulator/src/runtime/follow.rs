//! The runtime of a backup: it executes, loads or stores entries, as the mode asks.

use std::mem;

use replication::Seq;

use super::{Job, Mode, Payload, Runtime, stamp};
use crate::NodeId;
use crate::checker::Violation;
use crate::environment::{Environment, node_id, replica_id};
use crate::guest::Output;
use crate::network::Frame;

impl Runtime {
    pub fn has_job(&self) -> bool {
        !self.jobs.is_empty()
    }

    /// Whether the next job runs the guest, and so could go wrong.
    pub fn may_glitch(&self) -> bool {
        match self.jobs.front() {
            Some(Job::Execute(_, Payload::Epoch { .. })) => {
                self.mode != Mode::Hybrid && self.own_way.is_none()
            }
            Some(Job::Drain) => !self.stored.is_empty(),
            _ => false,
        }
    }

    pub fn do_job(&mut self, env: &mut Environment, glitch: bool) {
        match self.jobs.pop_front() {
            Some(Job::Restore(guest)) => {
                self.guest = guest;
                self.replica.restored(env.now);
            }
            Some(Job::Execute(seq, epoch @ Payload::Epoch { .. })) if self.mode == Mode::Hybrid => {
                self.stored.push((seq, epoch));
                self.replica.executed(env.now, seq, Vec::new());
            }
            Some(Job::Execute(seq, payload)) => self.execute(env, seq, payload, glitch),
            Some(Job::Drain) => {
                for (seq, epoch) in mem::take(&mut self.stored) {
                    self.execute(env, seq, epoch, glitch);
                }
                self.replica.drained(env.now);
            }
            None => {}
        }
    }

    fn execute(&mut self, env: &mut Environment, seq: Seq, payload: Payload, glitch: bool) {
        match payload {
            Payload::State { guest, held } => {
                (self.guest, self.own_way) = (guest, None);
                self.stored.clear();
                for (entry, outputs) in held {
                    if entry > self.reported {
                        self.report(env, entry, outputs);
                    }
                }
            }
            _ if self.own_way.is_some() => {}
            Payload::Piece if self.mode == Mode::Checkpoint => {}
            Payload::Piece => self.replica.executed(env.now, seq, Vec::new()),
            Payload::Epoch { inputs, digest } => {
                if glitch {
                    self.guest.glitch();
                }
                let outputs = self.guest.run_epoch(&inputs);
                if self.guest.digest == digest {
                    self.report(env, seq, outputs);
                } else {
                    self.mismatch(env, outputs, glitch);
                }
            }
        }
    }

    fn report(&mut self, env: &Environment, seq: Seq, mut outputs: Vec<Output>) {
        // A write is never released again: P7 has the guest retry it.
        outputs.retain(|output| matches!(output, Output::Word(_)));
        self.reported = seq;
        self.replica.executed(env.now, seq, stamp(seq, outputs));
    }

    fn mismatch(&mut self, env: &mut Environment, outputs: Vec<Output>, was_injected: bool) {
        if !was_injected {
            env.checker.report(Violation::Diverged(self.id));
        }
        if self.mode == Mode::Verified {
            self.own_way = Some(outputs);
            env.network.send(self.id, node_id(self.replica.record().primary.id), Frame::Mismatch);
        } else {
            self.replica.diverged(env.now);
        }
    }

    /// The link that it dialed is up. A repair that the old primary owed is asked of the new one.
    pub fn link_up(&mut self, env: &mut Environment, peer: NodeId) {
        env.network.connect(self.id, peer);
        self.replica.link_up(env.now, replica_id(peer));
        self.carry_out_actions(env);
        if self.own_way.is_some() {
            env.network.send(self.id, peer, Frame::Mismatch);
        }
    }
}
