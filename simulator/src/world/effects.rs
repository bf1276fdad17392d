//! Carries out a node's effects, as the monitor's I/O thread does.

use std::time::Duration;

use node::mailbox::{Follow, Request};
use node::{
    Backend, CommandId, CopyTask, Departure, Effect, Failure, Loss, NodeEvent, Notice, Probe,
    Refusal, SnapshotStep, Ticket,
};
use proto::io::{DiskOp, DiskResult, Input};
use proto::log::{Entry, LogOp};
use proto::wire::Frame;
use replication::{HandoverError, Message, Outcome, Role};

use super::World;
use crate::arbiter::Exchange;
use crate::checker::{Violation, holds};
use crate::guest::decode;
use crate::network::Wire;
use crate::process::{DiskJob, Process, Replica};
use crate::snapshot::SnapshotFiles;
use crate::{NodeId, node_id};

fn leaves_out_a_read(frame: &Frame) -> bool {
    let Frame::Protocol(Message::Entry { payload, .. }) = frame else { return false };
    let Entry::Batch(batch) = &**payload else { return false };
    batch.records.iter().any(|record| {
        matches!(record, LogOp::Input(Input::Disk { result: DiskResult::Data(data), .. }) if data.is_empty())
    })
}

impl World {
    /// Returns whether the process goes on.
    pub(super) fn settle(&mut self, node: NodeId, process: &mut Process) -> bool {
        loop {
            let Some(replica) = process.replica_mut() else { return true };
            self.lives[node].was_able |=
                matches!(replica.node.role(), Role::Backup | Role::TakingOver);
            let effect = replica.node.poll_effect();
            if self.setup.0.is_traced
                && matches!(effect, Some(Effect::Notify(_) | Effect::Finish(_)))
            {
                eprintln!("    node {node} in seat {}: {effect:?}", self.lives[node].seat);
            }
            match effect {
                Some(Effect::Finish(departure)) => {
                    self.depart(node, process, &departure);
                    return false;
                }
                Some(effect) => self.perform(node, process, effect),
                None => {
                    let is_held = replica.node.holds_guest();
                    replica.vcpu.is_awake |= replica.vcpu.is_held && !is_held && replica.is_live();
                    replica.vcpu.is_held = is_held;
                    if !self.setup.0.is_eager || !self.take_eager_turn(node, replica) {
                        return true;
                    }
                }
            }
        }
    }

    /// Returns whether there was anything to do.
    fn take_eager_turn(&mut self, node: NodeId, replica: &mut Replica) -> bool {
        if let Some(report) = replica.vcpu.reports.pop_front() {
            replica.node.handle(self.now, NodeEvent::Report(report));
        } else if replica.is_live() && (replica.vcpu.is_awake || !replica.vcpu.requests.is_empty())
        {
            self.run_vcpu(node, replica, 1);
        } else {
            return false;
        }
        self.violation().is_none()
    }

    fn perform(&mut self, node: NodeId, process: &mut Process, effect: Effect) {
        let (now, seat) = (self.now, process.seat);
        let stalled =
            if process.disk_jobs.is_empty() { Duration::ZERO } else { now - process.disk_moved };
        let replica = process.replica_mut().expect("only a replica has effects");
        let is_current = replica.run == self.checker.run;
        if is_current
            && matches!(effect, Effect::Packet(_) | Effect::Disk { ticket: Ticket::Guest(_), .. })
        {
            self.checker.released(node, replica.live_after, replica.node.log_position().1);
        }
        if let Effect::Disk { ticket: Ticket::Guest(_), op: DiskOp::Read { .. }, .. } = effect {
            let (appended, released) = replica.node.log_position();
            self.tally().early_reads += u64::from(released < appended);
        }
        match effect {
            Effect::Runner(request) => {
                if let Request::Follow(Follow::Promote { .. }) = request {
                    replica.live_after = Some(replica.node.log_position().0);
                    self.tally().forks += u64::from(replica.guest().has_glitched);
                }
                replica.vcpu.requests.push_back(request);
            }
            Effect::Send { to, frame } if self.network.reads(node, node_id(to)) => {
                self.tally().local_reads += u64::from(leaves_out_a_read(&frame));
                self.network.send(node, node_id(to), Wire::Frame(frame));
            }
            Effect::Close(peer) | Effect::Cut(peer) => {
                let peer = node_id(peer);
                replica.dialing.take_if(|dialed| *dialed == peer);
                replica.copies.retain(|(joiner, _)| *joiner != peer);
                self.network.close(node, peer, !self.setup.0.is_eager);
            }
            Effect::Dial(member) => replica.dialing = Some(node_id(member.id)),
            Effect::Copy { joiner, task } => match (node_id(joiner), task) {
                (joiner, CopyTask::Hash { first_block, blocks, .. }) => {
                    process.push_disk_job(now, DiskJob::Hash { joiner, first_block, blocks });
                }
                (joiner, CopyTask::Survey { .. }) => {
                    process.push_disk_job(now, DiskJob::Survey { joiner })
                }
                (joiner, CopyTask::Block { block, .. }) => {
                    self.network.send(node, joiner, Wire::Reserved);
                    process.push_disk_job(now, DiskJob::ReadBlock { joiner, block });
                }
                copy => replica.copies.push_back(copy),
            },

            Effect::Packet(packet) if is_current => self.checker.sent(decode(&packet.frame)),
            Effect::Console { message, .. } if is_current => {
                let ends = self.terminal.as_mut().zip(replica.console.as_mut());
                if let Some(Err(violation)) =
                    ends.map(|(terminal, connection)| terminal.receive(connection, message))
                {
                    self.checker.report(violation);
                }
            }
            Effect::CloseConsole(_) => {
                self.checker.report(Violation::NoRecovery("keeping a console's client"))
            }

            Effect::Disk { ticket, op, .. } => {
                process.push_disk_job(now, DiskJob::Op { ticket: Some(ticket), op })
            }
            Effect::StampCopies(record) => process.push_disk_job(now, DiskJob::Stamp(record)),
            Effect::LockDisks => replica.wants_lock = true,
            Effect::UnlockDisks => {
                replica.wants_lock = false;
                self.shared.lock.take_if(|holder| *holder == node);
            }
            Effect::Arbiter(request) => {
                let open = replica.arbiter.replace(Exchange::Sent(request));
                assert!(open.is_none(), "two requests to the arbiter are open");
            }
            Effect::Fence { victim, method } => replica.fence = Some((node_id(victim.id), method)),
            Effect::Probe => {
                let failure = self.seats[seat].disk_failure.filter(|_| !stalled.is_zero()).map(
                    |(since, is_full)| Failure {
                        error: String::new(),
                        is_full,
                        lasted: stalled.min(now - since),
                    },
                );
                replica.node.handle(
                    now,
                    NodeEvent::Probed(vec![Probe { backend: Backend::Disk(0), failure, stalled }]),
                );
            }

            Effect::Snapshot { command, step } => self.queue_snapshot_step(process, command, step),
            Effect::Refuse { command, .. } => {
                drop(replica.snapshot.take_if(|files| files.command == command))
            }
            Effect::Done(_) => self.tally().resizes += 1,
            Effect::Notify(notice) => self.count(node, &notice),
            _ => {}
        }
    }

    fn queue_snapshot_step(&self, process: &mut Process, command: CommandId, step: SnapshotStep) {
        let mut disk = self.disk(process.seat).clone();
        for job in &process.disk_jobs {
            if let DiskJob::Op { op, .. } = job {
                disk.apply(op);
            }
        }
        let snapshot = &mut process.replica_mut().expect("only a replica has effects").snapshot;
        if let SnapshotStep::Begin { copy_disks } = step {
            *snapshot = Some(SnapshotFiles::new(command, copy_disks.then_some(disk)));
        }
        snapshot.as_mut().expect("a snapshot begins first").steps.push_back(step);
    }

    fn count(&mut self, node: NodeId, notice: &Notice) {
        let tally = &mut self.tally.0;
        *match notice {
            Notice::PeerBrokeProtocol(error) => {
                return self.checker.report(Violation::Refused(node, *error));
            }
            Notice::Protected { join: Some(_), .. } => &mut tally.joins,
            Notice::Takeover { planned: true, .. } => &mut tally.handovers,
            Notice::Takeover { .. } => &mut tally.takeovers,
            Notice::SwitchoverFailed(Refusal::Handover(HandoverError::BackupFailed(_))) => {
                &mut tally.reclaims
            }
            Notice::BackendLost { .. } => &mut tally.evacuations,
            Notice::BackupLost { loss: Loss::MirrorFailed, .. } => &mut tally.mirror_drops,
            Notice::BackupLost { .. } => &mut tally.drops,
            Notice::Repaired { .. } => &mut tally.repairs,
            Notice::Outvoted { is_primary: true, .. } => &mut tally.outvoted_primaries,
            Notice::Outvoted { .. } => &mut tally.outvoted_backups,
            Notice::FellBack { .. } => &mut tally.fallbacks,
            Notice::FallbackEnded => &mut tally.returns_to_lockstep,
            _ => return,
        } += 1;
    }

    fn depart(&mut self, node: NodeId, process: &Process, departure: &Departure) {
        let replica = process.replica().expect("only a replica departs");
        match departure {
            Departure::Ended(Some(_)) if replica.run == self.checker.run => {
                let registers = &replica.guest().registers;
                if registers.words != self.checker.words() {
                    self.checker.report(Violation::LostOutput { offset: self.checker.words() });
                }
                if !holds(&self.disk(process.seat).durable, &registers.written) {
                    self.checker.report(Violation::LostWrite(Some(process.seat)));
                }
            }
            Departure::Rejoin(outcome) => {
                self.seats[process.seat].rejoining = Some(process.recover);
                self.lives[node].was_struck |=
                    matches!(outcome, Outcome::Diverged | Outcome::Outvoted);
            }
            Departure::BackendLost { .. } => {
                self.tally().evacuations += 1;
                self.strike(node);
            }
            Departure::Left | Departure::StopTimedOut => self.strike(node),
            _ => {}
        }
    }
}
