//! A machine with the monitor's own replicated state: what a primary leads and a backup follows.

use std::ops::Range;

use bytes::Bytes;
use proto::io::Output;
use proto::log::{Batch, LogOp, MAX_PART_BYTES, MonitorState, Packet, Piece, State};
use proto::page_set::PageSet;
use twox_hash::XxHash3_64;

use super::changes::{Changes, Since};
use super::guest::{Guest, GuestError};
use crate::console::Ring;
use crate::mailbox::{Capture, Gated};

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Replicated<G> {
    pub machine: G,
    pub monitor: MonitorState,
    /// The guest's latest console output, released or not.
    pub console: Ring,
    pub(super) changes: Changes,
}

pub fn decode_state(encoded: &[u8]) -> Result<State, GuestError> {
    postcard::from_bytes(encoded)
        .map_err(|error| GuestError(format!("the machine's state does not decode: {error}")))
}

impl<G: Guest> Replicated<G> {
    /// For a machine that has just booted.
    pub fn new(machine: G) -> Self {
        let changes = Changes::new(machine.pages());
        Self { machine, monitor: MonitorState::default(), console: Ring::default(), changes }
    }

    /// For a machine that has loaded its own part of `state`, and its memory.
    pub fn restored(machine: G, state: State) -> Result<Self, GuestError> {
        let mut replicated = Self::new(machine);
        replicated.adopt(state)?;
        Ok(replicated)
    }

    /// Takes up the monitor's part of a state, once the machine and its memory have theirs.
    pub(super) fn adopt(&mut self, state: State) -> Result<(), GuestError> {
        let State { machine: _, monitor, console, console_offset } = state;
        self.console.write(console_offset, &console, monitor.shown.offset);
        self.monitor = monitor;
        for mark in [Since::Checkpoint, Since::Restored] {
            self.take_changes(mark)?;
        }
        Ok(())
    }

    /// Every page that was ever written.
    pub fn used_pages(&mut self) -> Result<&PageSet, GuestError> {
        self.changes.used(&mut self.machine)
    }

    /// The pages changed since `mark`, which moves to now.
    pub(super) fn take_changes(&mut self, mark: Since) -> Result<PageSet, GuestError> {
        self.changes.take(mark, &mut self.machine)
    }

    /// Moves the machine's outputs to `gated`, and keeps its console bytes in the ring too.
    #[inline]
    pub fn collect_outputs(&mut self, gated: &mut Vec<Gated>) {
        if !self.machine.has_outputs() {
            return;
        }
        for output in self.machine.take_outputs() {
            gated.push(match output {
                Output::Console { offset, bytes } => {
                    self.console.write(offset, &bytes, self.monitor.shown.offset);
                    Gated::Console { offset, bytes }
                }
                Output::Disk(request) => Gated::Disk(request),
                Output::Packet { nic, frame } => Gated::Packet(Packet { nic, frame }),
            });
        }
    }

    /// For the start of a recording, which holds no console output.
    pub fn capture(&mut self) -> Result<Capture, GuestError> {
        Ok(Capture { used: self.used_pages()?.clone(), state: self.state_pieces(u64::MAX)? })
    }

    /// Everything but memory, with the console's output from `console_from` on.
    fn state_pieces(&mut self, console_from: u64) -> Result<Vec<Piece>, GuestError> {
        let (console_offset, console) = self.console.read(console_from, u64::MAX);
        let (machine, monitor) = (self.machine.save()?, self.monitor.clone());
        let state = State { machine, monitor, console, console_offset };
        let encoded = Bytes::from(postcard::to_stdvec(&state).map_err(GuestError::new)?);
        let parts = encoded.chunks(MAX_PART_BYTES);
        Ok(parts.map(|part| Piece::State(encoded.slice_ref(part))).collect())
    }

    /// Hands `send` the given pages and then the rest of the state.
    pub(super) fn copy_state(
        &mut self,
        pages: &PageSet,
        console_from: u64,
        mut send: impl FnMut(Piece),
    ) -> Result<(), GuestError> {
        self.machine.pack(pages, |piece| send(Piece::Pages(piece)));
        self.state_pieces(console_from)?.into_iter().for_each(send);
        Ok(())
    }

    pub(super) fn hash_pages(&self, pages: Range<u32>) -> u64 {
        let chain = |hash, page| {
            XxHash3_64::oneshot_with_seed(hash, &self.machine.hash_page(page).to_le_bytes())
        };
        pages.fold(0, chain)
    }

    /// A short hash of each named part of the state. These only say *what* differs. The chained
    /// digest, or one of many later checks, shows that something does.
    pub(super) fn hash_state(&mut self) -> Result<Vec<(&'static str, u16)>, GuestError> {
        let seed = self.machine.epoch();
        let short = |digest: u64| XxHash3_64::oneshot_with_seed(seed, &digest.to_le_bytes()) as u16;
        let digests = self.machine.state_digests()?;
        Ok(digests.into_iter().map(|(name, digest)| (name, short(digest))).collect())
    }

    /// A hash of all that `batch` compares, as this replica has it.
    pub(super) fn hash_result(&mut self, batch: &Batch) -> Result<u64, GuestError> {
        let mut parts = vec![self.machine.epoch(), self.machine.digest()];
        parts.extend(self.machine.state_digests()?.into_iter().map(|(_, digest)| digest));
        if let Some(&LogOp::Check { first_page, pages, .. }) = batch.records.last() {
            let end = first_page.saturating_add(pages).min(self.machine.pages());
            parts.push(self.hash_pages(first_page..end));
        }
        Ok(parts
            .into_iter()
            .fold(0, |hash, part| XxHash3_64::oneshot_with_seed(hash, &part.to_le_bytes())))
    }

    pub(super) fn check(&mut self, pages: Range<u32>) -> Result<LogOp, GuestError> {
        Ok(LogOp::Check {
            first_page: pages.start,
            pages: pages.len() as u32,
            memory: self.hash_pages(pages),
            state: self.hash_state()?.into_iter().map(|(_, hash)| hash).collect(),
        })
    }
}
