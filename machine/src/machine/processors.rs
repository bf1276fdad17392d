//! Several processors: their states, their start-up, and whose turn it is.
//!
//! An epoch belongs to one processor, which is in the engine while the others wait here. Who runs
//! next follows from the saved state alone, so the machine stays a pure function. Only an engine
//! that counts nothing runs all processors at once, and then the first one stays in the engine.

use devices::StateError;
use epoch::cpu::RFLAGS_IF;
use epoch::{CpuState, Engine, EngineError, Model, Stop};
use proto::bounded::at_most;
use proto::spec::{MAX_CPUS, MachineSpec};
use serde::{Deserialize, Serialize};
use twox_hash::XxHash3_64;

use crate::board::Board;

/// The length of a turn, in the engine's unit.
const TURN: u64 = 1 << 20;
/// What is left of a turn once another processor has an interrupt to take. Ending the turn at once
/// would often leave the receiver to spin on a lock that the sender still holds.
const HURRIED_TURN: u64 = 1 << 13;
/// With a seed, turns are from this long up to [`TURN`], and each power of two is as likely.
const SHORTEST_SEEDED_TURN: u64 = 1 << 6;

#[derive(Clone, Debug, Serialize, Deserialize)]
struct Processor {
    /// For the processor in the engine, as it was at the last boundary.
    state: CpuState,
    awaits_startup: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Processors {
    #[serde(deserialize_with = "at_most::<{ MAX_CPUS as usize }, _, _>")]
    all: Vec<Processor>,
    /// The processor in the engine.
    current: usize,
    /// How many turns have begun, and what is left of this one.
    turns: u64,
    left: u64,
}

impl Processor {
    /// After a reset or an INIT. The memory types are what INIT keeps that a guest relies on.
    fn awaiting_startup(model: Model, apic_id: u8, former: &CpuState) -> Self {
        let mut state = CpuState::reset(model);
        (state.extended.apic_id, state.halted) = (apic_id, true);
        (state.extended.mtrrs, state.msrs.pat) = (former.extended.mtrrs, former.msrs.pat);
        Self { state, awaits_startup: true }
    }

    fn takes_nmi(&self) -> bool {
        !self.awaits_startup && !self.state.extended.nmi_blocked && !self.state.interrupt_shadow
    }

    fn takes_interrupts(&self) -> bool {
        self.state.rflags & RFLAGS_IF != 0 && !self.state.interrupt_shadow
    }
}

impl Processors {
    /// `first` is in the engine, and the others wait for it to start them.
    pub fn new(spec: &MachineSpec, first: &CpuState) -> Self {
        let others =
            (1..spec.cpus).map(|id| Processor::awaiting_startup(Model::of(spec), id, first));
        let first = Processor { state: first.clone(), awaits_startup: false };
        Self { all: [first].into_iter().chain(others).collect(), current: 0, turns: 0, left: 0 }
    }

    pub fn current(&self) -> usize {
        self.current
    }

    /// Every processor's state, given that of the one in the engine.
    pub fn states(&self, current: &CpuState) -> Vec<CpuState> {
        self.saved(current).all.into_iter().map(|processor| processor.state).collect()
    }

    pub fn saved(&self, current: &CpuState) -> Self {
        let mut saved = self.clone();
        saved.all[self.current].state = current.clone();
        saved
    }

    /// Checks what was saved, and returns the state that `engine` must load.
    pub fn restore(
        &mut self,
        spec: &MachineSpec,
        current: &CpuState,
        engine: &dyn Engine,
    ) -> Result<CpuState, StateError> {
        let ids = self.all.iter().map(|processor| processor.state.extended.apic_id);
        let fits = ids.eq(0..spec.cpus)
            && self.left <= TURN
            && usize::from(current.extended.apic_id) == self.current
            && self.current < self.all.len();
        StateError::unless(fits, "its processors are not the machine's")?;
        self.all[self.current].state = current.clone();
        if engine.is_parallel() {
            self.current = 0;
        }
        Ok(self.all[self.current].state.clone())
    }

    /// Whether the processor has an interrupt or an NMI that it would take now.
    fn is_called(&self, number: usize, board: &Board) -> bool {
        let processor = &self.all[number];
        processor.state.extended.nmi_pending
            || (board.has_interrupt_for(number) && processor.takes_interrupts())
    }

    fn can_run(&self, number: usize, board: &Board) -> bool {
        !self.all[number].state.halted || self.is_called(number, board)
    }

    fn has_signal(&self, number: usize, board: &Board) -> bool {
        let (signals, processor) = (board.lapics.signals(number), &self.all[number]);
        signals.init || signals.startup.is_some() || (signals.nmi && processor.takes_nmi())
    }

    pub fn are_asleep(&self, board: &Board) -> bool {
        (0..self.all.len()).all(|at| !self.can_run(at, board) && !self.has_signal(at, board))
    }

    /// Whether nothing can ever wake any of them.
    pub fn are_stuck(&self, board: &Board) -> bool {
        self.are_asleep(board) && !self.all.iter().any(Processor::takes_interrupts)
    }

    /// Acts on INIT, start-up and NMI messages. Returns whether the first processor got an INIT,
    /// which restarts the machine.
    pub fn take_signals(
        &mut self,
        model: Model,
        board: &mut Board,
        engine: &mut dyn Engine,
    ) -> Result<bool, EngineError> {
        for (number, processor) in self.all.iter_mut().enumerate() {
            let signals = board.lapics.signals_mut(number);
            if *signals == Default::default() {
                continue;
            } else if signals.init && number == 0 {
                return Ok(true);
            }
            if std::mem::take(&mut signals.init) {
                *processor = Processor::awaiting_startup(model, number as u8, &processor.state);
            }
            if let Some(page) = signals.startup.take().filter(|_| processor.awaits_startup) {
                let (state, selector) = (&mut processor.state, u16::from(page) << 8);
                (state.cs.selector, state.cs.base) = (selector, u64::from(selector) << 4);
                (state.rip, state.halted, processor.awaits_startup) = (0, false, false);
            }
            if processor.takes_nmi() && std::mem::take(&mut signals.nmi) {
                processor.state.extended.nmi_pending = true;
            }
            if number == self.current {
                engine.load(&processor.state)?;
            }
        }
        Ok(false)
    }

    /// Gives the next epoch to a processor that can run, if there is one.
    pub fn begin_epoch(
        &mut self,
        seed: Option<u64>,
        board: &mut Board,
        engine: &mut dyn Engine,
    ) -> Result<(), EngineError> {
        if engine.is_parallel() {
            return Ok(());
        }
        if self.left == 0 || !self.can_run(self.current, board) {
            let next = self.begin_turn(seed, board);
            if next != self.current {
                // The state may have been changed from outside since the last boundary.
                self.all[self.current].state = engine.save()?;
                engine.load(&self.all[next].state)?;
                self.current = next;
            }
        }
        let mut others = (0..self.all.len()).filter(|&number| number != self.current);
        if others.clone().any(|number| self.is_called(number, board)) {
            self.left = self.left.min(HURRIED_TURN);
        }
        board.begin_turn(self.current, others.any(|number| self.can_run(number, board)));
        Ok(())
    }

    /// Returns whose turn it is.
    fn begin_turn(&mut self, seed: Option<u64>, board: &Board) -> usize {
        self.turns = self.turns.wrapping_add(1);
        let count = self.all.len();
        let others = (1..count).map(|step| (self.current + step) % count);
        let ready: Vec<_> = others.filter(|&number| self.can_run(number, board)).collect();
        let Some(seed) = seed else {
            self.left = TURN;
            return ready.first().copied().unwrap_or(self.current);
        };
        let random = XxHash3_64::oneshot_with_seed(seed, &self.turns.to_le_bytes());
        let doublings = (TURN / SHORTEST_SEEDED_TURN).ilog2();
        let least = SHORTEST_SEEDED_TURN << (u32::from(random as u16) % doublings);
        self.left = least + (random >> 32) % least;
        let choice = usize::from((random >> 16) as u16) % ready.len().max(1);
        ready.get(choice).copied().unwrap_or(self.current)
    }

    /// The most that this epoch may run.
    pub fn budget(&self) -> u64 {
        self.left.max(1)
    }

    pub fn run(
        &mut self,
        budget: u64,
        board: &mut Board,
        engine: &mut dyn Engine,
    ) -> Result<Stop, EngineError> {
        if !engine.is_parallel() {
            return engine.run(budget, board);
        }
        let others = self.all[1..].iter_mut().map(|processor| &mut processor.state);
        let stop = engine.run_all(&mut others.collect::<Vec<_>>(), board);
        board.lapics.select(0);
        stop
    }

    /// Call it before the board closes the epoch.
    pub fn end_epoch(&mut self, board: &Board, engine: &mut dyn Engine) -> Result<(), EngineError> {
        self.left = if board.has_yielded() { 0 } else { self.left.saturating_sub(board.executed) };
        self.all[self.current].state = engine.save()?;
        Ok(())
    }
}
