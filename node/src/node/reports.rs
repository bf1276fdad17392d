//! What a node does about each report of its runner.

use std::time::Duration;

use proto::io::{DiskOp, DiskRequest};
use proto::log::{Entry, HeldPacket, MAX_HELD_BYTES, MAX_HELD_PACKETS, OutputCursor};
use proto::wire::Frame;
use replication::Lag;

use super::copy::CopyEvent;
use super::{Held, Node, Takeover};
use crate::mailbox::{Gated, Report};
use crate::notice::Notice;

/// With more than this on its way to a backup, and for longer than this, reads wait at the gate.
const MAX_BYTES_AHEAD: u64 = 2 << 20;
const MAX_TIME_AHEAD: Duration = Duration::from_millis(8);

impl Node {
    pub(super) fn report(&mut self, report: Report) {
        match report {
            Report::Append { entry, outputs, acknowledge } => {
                self.append(entry, outputs, acknowledge)
            }
            Report::Harvested { joiner, pages } => {
                self.copy_advanced(joiner, CopyEvent::Harvested(pages));
            }
            Report::Boundary { joiner, pieces, pause } => self.attach(joiner, pieces, pause),
            Report::Quiet { number } => self.quiet(number),
            Report::Changed { snapshot, pages } => self.pages_changed(snapshot, pages),
            Report::Captured { snapshot, pieces, pause } => self.captured(snapshot, pieces, pause),
            Report::Rebooted => self.out.notify(Notice::Rebooted),
            Report::PoweredOff => self.powered_off(),
            Report::GuestFailed(failure) => self.out.notify(Notice::GuestFailed(failure)),
            Report::Inexact { cause } => self.out.notify(Notice::Inexact { cause }),
            Report::Repaired { cause, pages } => {
                self.repairs.finish();
                self.out.notify(Notice::Repaired { cause, pages });
            }
            Report::FellBack { reason } => {
                self.config.strategy = self.config.strategy.with_fallback(true);
                if let Some(reason) = reason {
                    self.out.notify(Notice::FellBack { reason });
                }
            }
            Report::FallbackEnded { is_primary } => {
                self.config.strategy = self.config.strategy.with_fallback(false);
                if is_primary {
                    self.out.notify(Notice::FallbackEnded);
                }
            }
            Report::Executed { seq, outputs } => {
                self.backlog.executed(seq);
                self.replica.executed(self.now, seq, self.hold(outputs));
            }
            Report::Drained => self.replica.drained(self.now),
            Report::Diverged { what, epoch } => {
                self.out.notify(Notice::Diverged { what, epoch });
                self.replica.diverged(self.now);
            }
            Report::Damaged { damage, ballot, what, epoch } => {
                if let Some(what) = what {
                    self.out.notify(Notice::Diverged { what, epoch });
                }
                self.out.send(
                    self.record().primary.id,
                    Frame::Damage { damage, seq: Some(ballot.seq) },
                );
                self.replica.dissent(self.now, ballot);
            }
            Report::Promoted { uncertain, reissued, shown, disk_bytes } => {
                self.finish_resizes(&disk_bytes);
                self.promoted(uncertain, reissued, shown);
            }
        }
    }

    fn hold(&self, outputs: Vec<Gated>) -> Vec<Held> {
        outputs.into_iter().map(|output| Held { since: self.now, output }).collect()
    }

    fn append(&mut self, mut entry: Entry, mut outputs: Vec<Gated>, acknowledge: bool) {
        outputs.splice(..0, self.growth.ungated.drain(..).map(Gated::Disk));
        let reads = if acknowledge { Vec::new() } else { self.take_early_reads(&mut outputs) };
        reads.into_iter().for_each(|output| self.release(Held { since: self.now, output }));
        let (seq, outputs) = (self.replica.appended() + 1, self.hold(outputs));
        // A backup that loads this state skips the entries that made the packets at the gate.
        if let Entry::Commit { held } = &mut entry {
            for (waits_for, outputs) in self.replica.held_entries().chain([(seq, &outputs[..])]) {
                let packets = outputs.iter().filter_map(|held| held.output.to_repeat()).cloned();
                held.extend(packets.map(|packet| HeldPacket { age: seq - waits_for, packet }));
            }
            held.truncate(MAX_HELD_PACKETS);
            // The rest still leave from here. Only a takeover before then loses them, as a wire may.
            let mut bytes = 0;
            held.retain(|held| {
                bytes += held.packet.frame.len();
                bytes <= MAX_HELD_BYTES
            });
        }
        self.note_entry(seq, &entry);
        let (count, bytes) = (outputs.len(), entry.weight());
        if self.replica.append(self.now, entry.into(), bytes, outputs).is_some() {
            self.held_outputs += count;
        }
        if acknowledge {
            self.awaited = Some(self.replica.appended());
        }
    }

    /// Takes out the disk reads that need not wait at the gate. Nobody can see a read, but it must
    /// not pass another request, and its data must not pile up in front of small replies.
    fn take_early_reads(&self, outputs: &mut Vec<Gated>) -> Vec<Gated> {
        let is_request = |output: &Gated| matches!(output, Gated::Disk(_));
        let is_read = |output: &Gated| {
            matches!(output, Gated::Disk(DiskRequest { op: DiskOp::Read { .. }, .. }))
        };
        let is_congested = |lag: Lag| lag.bytes > MAX_BYTES_AHEAD && lag.age > MAX_TIME_AHEAD;
        let mut held = self.replica.held_entries().flat_map(|(_, held)| held);
        if !outputs.iter().any(is_read)
            || self.replica.unacknowledged(self.now).is_none_or(is_congested)
            || held.any(|held| is_request(&held.output))
        {
            return Vec::new();
        }
        let change = outputs.iter().position(|output| is_request(output) && !is_read(output));
        outputs.extract_if(..change.unwrap_or(outputs.len()), |output| is_read(output)).collect()
    }

    fn promoted(&mut self, uncertain: usize, reissued: usize, shown: OutputCursor) {
        let Some(Takeover { since, planned, deferred }) = self.takeover.take() else { return };
        let (took, generation) = (self.now.saturating_sub(since), self.record().generation);
        self.out.notify(Notice::Takeover { uncertain, reissued, took, planned, generation });
        deferred.into_iter().for_each(|notice| self.out.notify(notice));
        self.open_local_console(shown.offset);
        self.console.go_live(&mut self.out, self.now, shown);
    }
}
