//! Turns what a primary does into entries: batches of the log, checkpoints and repairs.
//!
//! On a primary, the strategies differ only here: in which entries they make, and when. All times
//! are guest nanoseconds.

use proto::cluster::ReplicaId;
use proto::log::{
    Batch, Entry, LogOp, MAX_BATCH_EPOCHS, MAX_CHECKED_PAGES, MAX_HELD_PACKETS, OutputCursor, Scope,
};
use proto::page_set::PageSet;
use proto::settings::{Mode, Protocol};
use proto::wire::Damage;

use super::changes::Since;
use super::fallback::Fallback;
use super::guest::{Guest, GuestError, RecordingEnd, RunnerHost};
use super::{Cadence, Context, MILLISECOND};
use crate::mailbox::{Gated, Report};

/// A batch of this size is due soon. It is not due at once, since a guest that reads in bulk is about
/// to ask for more, and that request should reach the disk before the link gets busy.
const BULK_BYTES: usize = 1 << 20;
const MAX_BATCH_BYTES: usize = 3 << 19;
/// Packets of this size in all are worth a batch of their own.
const TRAIN_BYTES: usize = 64 << 10;
/// The pace of the rolling comparison: 32 MiB a second.
const NANOS_A_CHECKED_PAGE: u64 = 1000 * MILLISECOND / 8192;

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(super) struct Stream {
    /// The outputs that wait for the next entry.
    pub outputs: Vec<Gated>,
    /// How many of them were there after the last epoch, and when the first was.
    outputs_seen: usize,
    outputs_since: u64,
    records: Vec<LogOp>,
    bytes: usize,
    epochs: u64,
    /// The backups and joiners that read the entries.
    followers: Vec<ReplicaId>,
    /// Whether records are kept, for the followers or for a recording.
    logging: bool,
    /// Whether each output waits for a checkpoint, and not for a batch.
    checkpointing: bool,
    original: bool,
    awaits_acknowledgement: bool,
    /// Whether the machine has changed since the last checkpoint.
    changed: bool,
    /// Whether the last batch had no output, and no output will wait for the next to be executed.
    is_quiet: bool,
    shipped_at: u64,
    /// When the batch reached `BULK_BYTES`.
    bulky_since: Option<u64>,
    checked_at: u64,
    checkpointed_at: u64,
    /// The guest runs between checkpoints at least as long as the last one stopped it.
    checkpoint_cost: u64,
    next_checked_page: u32,
    logged_shown: OutputCursor,
    checkpointed_console: u64,
    fallback: Fallback,
}

impl Stream {
    pub fn new(cx: &Context<impl Guest, impl RunnerHost>, now: u64) -> Self {
        let mut stream = Self {
            original: cx.config.protocol == Protocol::Original,
            shipped_at: now,
            checked_at: now,
            checkpointed_at: now,
            logged_shown: cx.guest.monitor.shown,
            fallback: Fallback::new(now),
            ..Self::default()
        };
        stream.choose_entries(cx);
        stream
    }

    fn is_followed(&self) -> bool {
        !self.followers.is_empty()
    }

    fn choose_entries(&mut self, cx: &Context<impl Guest, impl RunnerHost>) {
        let followed = self.is_followed();
        let checkpoints = cx.strategy().mode() == Mode::Checkpoint;
        self.checkpointing = followed && checkpoints;
        self.logging = !checkpoints && (followed || cx.host.is_recording());
    }

    /// Carries on a former primary's stream, whose other backups may follow this one. Whatever
    /// may not have left goes through the gate again.
    pub fn inherit(
        &mut self,
        cx: &mut Context<impl Guest, impl RunnerHost>,
        followers: Vec<ReplicaId>,
        unsent: Vec<Gated>,
        adopted: Option<u64>,
    ) {
        self.followers = followers;
        self.choose_entries(cx);
        if let Some(result) = adopted {
            self.log(LogOp::Adopt { result });
        }
        let monitor = &mut cx.guest.monitor;
        monitor.takeovers = monitor.takeovers.saturating_add(1);
        self.log(LogOp::Takeover);
        self.outputs = unsent;
        self.outputs.extend(monitor.input_cursors.iter().copied().map(Gated::Typed));
        let (offset, bytes) = cx.guest.console.read(0, u64::MAX);
        self.outputs.push(Gated::Console { offset, bytes });
    }

    #[inline]
    pub fn log(&mut self, record: LogOp) {
        self.changed = true;
        if self.logging {
            self.bytes += record.weight();
            self.records.push(record);
        }
    }

    #[inline]
    pub fn log_epochs(&mut self, count: u64) {
        self.epochs += count;
        match self.records.last_mut() {
            Some(LogOp::Run { epochs }) => *epochs += count,
            _ => self.log(LogOp::Run { epochs: count }),
        }
    }

    /// Logs `exact` epochs, and then one that no backup can reproduce.
    pub fn log_inexact(&mut self, exact: u64, cause: String) {
        self.log_epochs(exact);
        self.log(LogOp::Inexact { cause });
    }

    /// Whether no backup and no recording depends on the entries.
    pub fn is_unread(&self) -> bool {
        !self.logging && !self.is_followed()
    }

    pub fn waits_at_each_boundary(&self) -> bool {
        self.original && self.is_followed() && !self.checkpointing
    }

    pub fn blocks_guest(&self) -> bool {
        let is_full = self.outputs.len() >= MAX_HELD_PACKETS / 2;
        self.awaits_acknowledgement && (is_full || self.waits_at_each_boundary())
    }

    pub fn acknowledged(&mut self) {
        self.awaits_acknowledgement = false;
    }

    /// Call it after each run of epochs, which lasted from `began` until `now`. A guest that has just sent several small packets probably
    /// has more, and one batch for all saves every thread on their way its wake-ups.
    #[inline]
    pub fn is_in_packet_train(
        &mut self,
        cx: &Context<impl Guest, impl RunnerHost>,
        began: u64,
        now: impl FnOnce() -> u64,
    ) -> bool {
        let seen = std::mem::replace(&mut self.outputs_seen, self.outputs.len());
        if seen == 0 {
            self.outputs_since = began;
        }
        let bytes = |output: &Gated| output.to_repeat().map_or(TRAIN_BYTES, |it| it.frame.len());
        self.outputs.len() >= seen + 2
            && !self.checkpointing
            && !self.waits_at_each_boundary()
            && self.outputs.iter().map(bytes).sum::<usize>() < TRAIN_BYTES
            // The next run will take about as long as this one.
            && 2 * now() - began < self.outputs_since + cx.config.cadence.packet_train
    }

    /// When the next entry is due, if the guest does nothing more.
    #[inline]
    pub fn next_due(&self, cx: &Context<impl Guest, impl RunnerHost>) -> Option<u64> {
        let urgent = !self.outputs.is_empty();
        if self.checkpointing {
            let gap =
                if urgent { 0 } else { cx.config.cadence.checkpoint }.max(2 * self.checkpoint_cost);
            let wanted = (urgent || self.changed) && !self.awaits_acknowledgement;
            wanted.then_some(self.checkpointed_at + gap)
        } else if urgent || (self.epochs > 0 && self.waits_at_each_boundary()) {
            Some(0)
        } else if let Some(since) = self.bulky_since {
            Some(since + cx.config.cadence.bulk)
        } else if !self.records.is_empty() {
            let Cadence { batch, quiet_batch, .. } = cx.config.cadence;
            Some(self.shipped_at + if self.is_quiet { quiet_batch } else { batch })
        } else {
            let compares =
                self.is_followed() && cx.strategy().mode() == Mode::Lockstep && !cx.host.is_held();
            compares.then_some(self.checked_at + cx.config.cadence.idle_check)
        }
    }

    #[inline]
    pub fn ship_if_due(
        &mut self,
        cx: &mut Context<impl Guest, impl RunnerHost>,
        now: u64,
    ) -> Result<(), GuestError> {
        if self.next_due(cx).is_some_and(|due| due <= now) {
            return self.ship(cx, now);
        }
        self.ship_if_full(cx, now)
    }

    #[inline]
    pub fn ship_if_full(
        &mut self,
        cx: &mut Context<impl Guest, impl RunnerHost>,
        now: u64,
    ) -> Result<(), GuestError> {
        self.make_room(cx, 0, now)
    }

    /// Ships the batch unless it can take a record of `bytes` more.
    #[inline]
    pub fn make_room(
        &mut self,
        cx: &mut Context<impl Guest, impl RunnerHost>,
        bytes: usize,
        now: u64,
    ) -> Result<(), GuestError> {
        if self.bytes >= BULK_BYTES {
            self.bulky_since.get_or_insert(now);
        }
        let is_full = self.bytes + bytes > MAX_BATCH_BYTES || self.epochs >= MAX_BATCH_EPOCHS / 2;
        if self.logging && is_full { self.ship(cx, now) } else { Ok(()) }
    }

    /// Makes an entry of all that has happened, and puts the waiting outputs behind it.
    pub fn ship(
        &mut self,
        cx: &mut Context<impl Guest, impl RunnerHost>,
        now: u64,
    ) -> Result<(), GuestError> {
        if self.checkpointing {
            return self.checkpoint_and_retry(cx, now);
        }
        self.ship_batch(cx, now)?;
        let hybrid = self.is_followed() && cx.strategy().mode() == Mode::Hybrid;
        if hybrid && now >= self.checkpointed_at + cx.config.cadence.hybrid {
            self.checkpoint(cx, Scope::Checkpoint, now)?;
        }
        Ok(())
    }

    /// As `ship`, and leaves a hybrid backup nothing to replay.
    pub fn ship_all(
        &mut self,
        cx: &mut Context<impl Guest, impl RunnerHost>,
        now: u64,
    ) -> Result<(), GuestError> {
        self.ship(cx, now)?;
        if self.changed && self.is_followed() && cx.strategy().mode() == Mode::Hybrid {
            self.checkpoint(cx, Scope::Checkpoint, now)?;
        }
        Ok(())
    }

    fn ship_batch(
        &mut self,
        cx: &mut Context<impl Guest, impl RunnerHost>,
        now: u64,
    ) -> Result<(), GuestError> {
        let shown = cx.guest.monitor.shown;
        if std::mem::replace(&mut self.logged_shown, shown) != shown {
            self.log(LogOp::Shown(shown));
        }
        if self.logging && now >= self.checked_at + cx.config.cadence.check {
            let check = self.next_check(cx, now)?;
            self.records.push(check);
        }
        let records = std::mem::take(&mut self.records);
        let batch = Batch { records, digest: cx.guest.machine.digest() };
        cx.host.record(&batch);
        let acknowledge = self.epochs > 0 && self.waits_at_each_boundary();
        (self.bytes, self.epochs, self.shipped_at) = (0, 0, now);
        self.bulky_since = None;
        self.is_quiet = self.outputs.is_empty() && !cx.strategy().repairs();
        self.append(cx, Entry::Batch(batch), acknowledge);
        Ok(())
    }

    fn append(
        &mut self,
        cx: &mut Context<impl Guest, impl RunnerHost>,
        entry: Entry,
        acknowledge: bool,
    ) {
        self.awaits_acknowledgement |= acknowledge;
        let outputs = std::mem::take(&mut self.outputs);
        self.outputs_seen = 0;
        cx.host.report(Report::Append { entry, outputs, acknowledge });
    }

    fn next_check(
        &mut self,
        cx: &mut Context<impl Guest, impl RunnerHost>,
        now: u64,
    ) -> Result<LogOp, GuestError> {
        let total = cx.guest.machine.pages();
        let due = (now - self.checked_at) / NANOS_A_CHECKED_PAGE;
        let first = self.next_checked_page;
        let end = (first + due.min(MAX_CHECKED_PAGES.into()) as u32).min(total);
        (self.next_checked_page, self.checked_at) = (end % total, now);
        cx.guest.check(first..end)
    }

    fn checkpoint(
        &mut self,
        cx: &mut Context<impl Guest, impl RunnerHost>,
        scope: Scope,
        now: u64,
    ) -> Result<(), GuestError> {
        let started = cx.host.now();
        let guest = &mut *cx.guest;
        if scope == Scope::Whole {
            guest.changes.forget(Since::Checkpoint);
            self.checkpointed_console = 0;
        }
        let pages = guest.take_changes(Since::Checkpoint)?;
        let console_end = guest.console.end();
        let console_from = std::mem::replace(&mut self.checkpointed_console, console_end);
        self.send_state(cx, scope, &pages, console_from)?;
        self.changed = false;
        self.checkpointed_at = now;
        self.checkpoint_cost = (cx.host.now() - started).as_nanos() as u64;
        Ok(())
    }

    fn send_state(
        &mut self,
        cx: &mut Context<impl Guest, impl RunnerHost>,
        scope: Scope,
        pages: &PageSet,
        console_from: u64,
    ) -> Result<(), GuestError> {
        let (host, epoch) = (&mut *cx.host, cx.guest.machine.epoch());
        let mut send = |entry| {
            host.report(Report::Append { entry, outputs: Vec::new(), acknowledge: false });
            host.note_progress(epoch);
        };
        send(Entry::Begin(scope));
        cx.guest.copy_state(pages, console_from, |piece| send(Entry::Piece(piece)))?;
        // The node knows which packets the gate holds, and fills them in.
        self.append(cx, Entry::Commit { held: Vec::new() }, self.checkpointing);
        Ok(())
    }

    /// Ends a joiner's state copy at this boundary. Every later entry is for it too.
    pub fn attach(
        &mut self,
        cx: &mut Context<impl Guest, impl RunnerHost>,
        id: ReplicaId,
        now: u64,
    ) -> Result<(), GuestError> {
        let started = cx.host.now();
        // Should the joiner take over, its checkpoints must fit those that the others hold.
        self.ship_all(cx, now)?;
        let pages = cx.guest.take_changes(Since::Copied(id))?;
        let (mut pieces, epoch) = (Vec::new(), cx.guest.machine.epoch());
        cx.guest.copy_state(&pages, 0, |piece| {
            pieces.push(piece);
            cx.host.note_progress(epoch);
        })?;
        if !self.is_followed() {
            cx.guest.take_changes(Since::Checkpoint)?;
            (self.checkpointed_at, self.checked_at) = (now, now);
        }
        self.followers.push(id);
        self.choose_entries(cx);
        cx.host.report(Report::Boundary { joiner: id, pieces, pause: cx.host.now() - started });
        Ok(())
    }

    pub fn forget(
        &mut self,
        cx: &mut Context<impl Guest, impl RunnerHost>,
        peer: ReplicaId,
        now: u64,
    ) -> Result<(), GuestError> {
        cx.guest.changes.forget(Since::Copied(peer));
        self.followers.retain(|&follower| follower != peer);
        self.choose_entries(cx);
        if self.is_followed() { Ok(()) } else { self.ship(cx, now) }
    }

    /// Sends a backup each page that either replica changed, unless they hold the same there.
    pub fn repair(
        &mut self,
        cx: &mut Context<impl Guest, impl RunnerHost>,
        backup: ReplicaId,
        damage: Damage,
        now: u64,
    ) -> Result<(), GuestError> {
        let Damage { cause, hashes } = damage;
        self.ship(cx, now)?;
        if self.fallback.note_trouble(&cx.config.cadence, now) && !self.checkpointing {
            self.fall_back(cx, &cause);
        }
        let mut pages = cx.guest.take_changes(Since::Copied(backup))?;
        let Some(hashes) = hashes.filter(|_| !self.checkpointing) else {
            self.checkpoint(cx, Scope::Whole, now)?;
            let pages = cx.guest.used_pages()?.len();
            cx.host.report(Report::Repaired { cause, pages });
            return Ok(());
        };
        let machine = &cx.guest.machine;
        for (page, hash) in hashes.into_iter().filter(|&(page, _)| page < machine.pages()) {
            if machine.hash_page(page) == hash { pages.remove(page) } else { pages.insert(page) }
        }
        self.send_state(cx, Scope::Repair(backup), &pages, 0)?;
        cx.host.report(Report::Repaired { cause, pages: pages.len() });
        Ok(())
    }

    /// Under checkpoints no backup asks for the repair that an inexact epoch would need.
    pub fn note_inexact_epoch(&mut self, cadence: &Cadence, now: u64) {
        if self.checkpointing {
            self.fallback.note_trouble(cadence, now);
        }
    }

    /// After a calm spell, the checkpoint's state tells the backups that batches follow it.
    fn checkpoint_and_retry(
        &mut self,
        cx: &mut Context<impl Guest, impl RunnerHost>,
        now: u64,
    ) -> Result<(), GuestError> {
        let retries =
            cx.strategy().has_fallen_back() && self.fallback.take_try(&cx.config.cadence, now);
        cx.guest.monitor.fell_back &= !retries;
        self.checkpoint(cx, Scope::Checkpoint, now)?;
        if retries {
            cx.host.report(Report::FallbackEnded { is_primary: true });
            self.choose_entries(cx);
        }
        Ok(())
    }

    fn fall_back(&mut self, cx: &mut Context<impl Guest, impl RunnerHost>, cause: &str) {
        let Cadence { fallback_repairs, fallback_window, .. } = cx.config.cadence;
        let seconds = fallback_window / (1000 * MILLISECOND);
        let reason =
            format!("{fallback_repairs} repairs within {seconds} s, the last for: {cause}");
        cx.host.stop_recording(RecordingEnd::Fallback);
        cx.guest.monitor.fell_back = true;
        cx.host.report(Report::FellBack { reason: Some(reason) });
        self.choose_entries(cx);
    }
}
