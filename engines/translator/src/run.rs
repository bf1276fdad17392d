//! The loop of a run: at each return to Rust, decides between stopping, an interrupt, an exception
//! and more of the guest's code.

use epoch::{Bus, Exit};

use crate::arch::{Fault, flags, vector};
use crate::compile::site::Pace;
use crate::{StretchEnd, Translator};

/// How many exceptions and interrupts in a row, with no instruction between, end an epoch.
const MAX_IDLE_EVENTS: u32 = 256;

/// Why the guest does not simply go on to its next instruction.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Abort {
    Fault(Fault),
    /// The instruction has completed, and a debug exception follows it.
    Trap(Fault),
    /// A repeated string instruction has done as much as one epoch may.
    Weary,
    /// The instruction is one that a stretch leaves to its caller.
    Left,
    NeedsMsrs,
}

impl From<Fault> for Abort {
    fn from(fault: Fault) -> Self {
        Self::Fault(fault)
    }
}

/// The state of one call of `run`.
#[derive(Default)]
pub struct Run {
    pub budget: u64,
    pub executed: u64,
    pub bus_called: bool,
    /// The debug exception that follows the instruction: bits for `DR6`.
    pub debug_trap: u64,
    /// The instruction has dealt with the trap flag itself.
    pub no_single_step: bool,
    /// A stretch that counts branches has started its last one.
    pub in_last_branch: bool,
    idle_events: u32,
    last_event_at: u64,
    /// The idle events before a pause, which the next run counts on from.
    paused_events: u32,
}

impl Translator {
    #[inline]
    pub(crate) fn cpl(&self) -> u16 {
        self.context.cpu.ring(self.model)
    }

    pub(crate) fn is_user(&self) -> bool {
        self.cpl() == 3
    }

    /// Runs for `budget` instructions at most, and leaves the count in `self.run`.
    #[inline(always)]
    pub(crate) fn execute(&mut self, budget: u64, bus: &mut dyn Bus) -> StretchEnd {
        self.lifetime += self.run.executed;
        self.run = Run { budget, idle_events: self.run.paused_events, ..Run::default() };
        self.absorb_outside_writes();
        let end = loop {
            if let Some(end) = self.turn(bus) {
                break end;
            }
        };
        self.park_x87();
        end
    }

    #[inline(always)]
    fn turn(&mut self, bus: &mut dyn Bus) -> Option<StretchEnd> {
        if std::mem::take(&mut self.run.bus_called) && bus.stop_requested() {
            return Some(StretchEnd::Exit(Exit::Requested));
        }
        let waits = bus.interrupt_pending();
        let cpu = &self.context.cpu;
        let wanted = waits && cpu.rflags & flags::IF != 0;
        let takes = wanted && !cpu.interrupt_shadow || cpu.extended.nmi_pending;
        if cpu.halted && !takes {
            return Some(StretchEnd::Exit(Exit::Halted));
        }
        if self.run.executed == self.run.budget || self.is_spinning() {
            return Some(StretchEnd::Exit(Exit::BudgetSpent));
        }
        if self.pauses.stop_run((!takes).then_some(self.pc())) {
            return Some(self.pause());
        }
        if takes {
            self.count_event();
            let extended = &mut self.context.cpu.extended;
            let is_nmi = std::mem::take(&mut extended.nmi_pending);
            extended.nmi_blocked |= is_nmi;
            let vector = if is_nmi { vector::NMI } else { bus.acknowledge_interrupt()? };
            self.context.cpu.halted = false;
            self.counters.interrupts += 1;
            return self
                .external_interrupt(vector, bus)
                .err()
                .and_then(|fault| self.raise(fault, bus));
        }

        self.context.interrupt_waits = waits.into();
        match self.advance(wanted, bus) {
            Ok(()) => None,
            Err(Abort::Weary) => Some(StretchEnd::Exit(Exit::BudgetSpent)),
            Err(Abort::Left) => Some(StretchEnd::Left),
            Err(Abort::NeedsMsrs) => Some(StretchEnd::NeedsMsrs),
            Err(Abort::Fault(fault) | Abort::Trap(fault)) if self.lent => {
                Some(StretchEnd::Fault { vector: fault.vector })
            }
            Err(Abort::Trap(fault)) => self.raise(fault, bus),
            Err(Abort::Fault(fault)) => {
                self.count_event();
                self.raise(fault, bus)
            }
        }
    }

    #[cold]
    fn pause(&mut self) -> StretchEnd {
        if self.run.last_event_at == self.run.executed {
            self.run.paused_events = self.run.idle_events;
        }
        StretchEnd::Exit(Exit::Paused)
    }

    fn raise(&mut self, fault: Fault, bus: &mut dyn Bus) -> Option<StretchEnd> {
        self.counters.exceptions += 1;
        if fault.vector == vector::PF {
            self.windows.note_page_fault();
        }
        (!self.exception(fault, bus)).then_some(StretchEnd::Exit(Exit::TripleFault))
    }

    fn count_event(&mut self) {
        if self.run.last_event_at != self.run.executed {
            (self.run.last_event_at, self.run.idle_events) = (self.run.executed, 0);
        }
        self.run.idle_events += 1;
    }

    fn is_spinning(&self) -> bool {
        self.run.idle_events >= MAX_IDLE_EVENTS && self.run.last_event_at == self.run.executed
    }

    /// Runs the guest's code until something happens that `turn` must look at.
    #[inline(always)]
    fn advance(&mut self, interrupt_follows: bool, bus: &mut dyn Bus) -> Result<(), Abort> {
        self.select_mode()?;
        let stepping = self.context.cpu.rflags & flags::TF != 0;
        let debugging = self.has_debug_points();
        if debugging {
            self.check_breakpoints()?;
        }
        let single = stepping
            || interrupt_follows
            || self.has_breakpoint_in_page(self.pc())
            || std::mem::take(&mut self.needs_step);

        // Both last for one instruction. Compiled code knows neither.
        let cpu = &mut self.context.cpu;
        let (shadow, resume) = (std::mem::take(&mut cpu.interrupt_shadow), cpu.rflags & flags::RF);
        cpu.rflags &= !flags::RF;
        let before = self.run.executed;
        (self.run.debug_trap, self.run.no_single_step) = (0, false);
        let pace = std::mem::replace(&mut self.pace, Pace::Fast);
        let result = self.run_code(if single { Pace::Exact } else { pace }, single, bus);
        self.windows.earn(self.run.executed - before);
        if self.run.executed == before && result != Err(Abort::Weary) {
            self.context.cpu.interrupt_shadow = shadow;
            self.context.cpu.rflags |= resume;
        }
        result?;

        if stepping && self.run.executed != before && !self.run.no_single_step {
            self.note_single_step();
        }
        match self.run.debug_trap {
            0 => Ok(()),
            status => Err(Abort::Trap(Fault::debug(status))),
        }
    }
}
