//! A machine, run an epoch at a time.

mod processors;
mod saving;

use bytes::Bytes;
use devices::power::PowerRequest;
use devices::uart::Pacer;
use devices::virtio::Outstanding;
use devices::{InputError, pvpanic};
use epoch::cpu::RFLAGS_IF;
use epoch::{Bus, CpuState, Engine, Exit, Inexact, Ram, Stop};
use proto::io::{Input, Output};
use proto::spec::{BootImage, MachineSpec, Model, OnPanic};

use self::processors::Processors;
use crate::board::{Board, Request};
use crate::failure::{GuestFailure, Health};
use crate::state::Progress;
use crate::{MachineError, boot, check_spec, digest};

/// Reboots start at least this far apart in guest time, so that a guest that only ever resets
/// leaves the host and the log mostly idle.
const REBOOT_INTERVAL_NANOS: u64 = 100_000_000;
/// Firmware that polls for a disk still runs this often, in case it also waits for something else.
const POLL_INTERVAL_NANOS: u64 = 10_000_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum EpochEnd {
    /// The guest goes on. The epoch ran its length, or produced as much output as one may.
    Full,
    Halted,
    /// The guest reset the machine, which has loaded its image again.
    Rebooted,
    PoweredOff,
    Inexact(Inexact),
}

/// What is known of the only processor. It tells when to sleep.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Activity {
    Running,
    Halted,
    /// Halted with interrupts off: nothing will wake it.
    Stuck,
    /// Firmware polls for a disk's answer. It need not run before that comes, or before this time.
    Polling {
        until: u64,
    },
}

impl Activity {
    fn of(cpu: &CpuState) -> Self {
        match (cpu.halted, cpu.rflags & RFLAGS_IF != 0) {
            (false, _) => Self::Running,
            (true, true) => Self::Halted,
            (true, false) => Self::Stuck,
        }
    }
}

pub struct Machine {
    spec: MachineSpec,
    image: BootImage,
    engine: Box<dyn Engine>,
    /// Only a machine with several has them.
    processors: Option<Box<Processors>>,
    board: Board,
    progress: Progress,
    activity: Activity,
    health: Health,
    /// A failure that nobody has taken yet.
    unreported: Option<GuestFailure>,
    pacer: Pacer,
    /// Outputs of finished epochs and of inputs. They are already in the digest.
    outputs: Vec<Output>,
}

impl Machine {
    /// Loads `image` into `ram`, which `engine` was built with, and readies the first instruction.
    pub fn boot(
        spec: MachineSpec,
        image: BootImage,
        ram: Ram,
        engine: Box<dyn Engine>,
    ) -> Result<Self, MachineError> {
        let mut machine = Self::assemble(spec, image, ram, engine)?;
        machine.start()?;
        Ok(machine)
    }

    fn assemble(
        spec: MachineSpec,
        image: BootImage,
        ram: Ram,
        engine: Box<dyn Engine>,
    ) -> Result<Self, MachineError> {
        check_spec(&spec)?;
        boot::firmware::check(&spec, &image)?;
        let sizes = (ram.memory_bytes(), ram.bytes() - ram.memory_bytes());
        assert_eq!(sizes, (spec.memory_bytes, spec.rom_bytes), "the memory is not the spec's");
        Ok(Self {
            board: Board::new(&spec, &image, ram),
            spec,
            image,
            engine,
            processors: None,
            progress: Progress::default(),
            activity: Activity::Running,
            health: Health::default(),
            unreported: None,
            pacer: Pacer::default(),
            outputs: Vec::new(),
        })
    }

    /// Applies an input, between epochs. One that cannot apply changes nothing.
    pub fn deliver(&mut self, input: &Input) -> Result<(), InputError> {
        if self.within_epoch() {
            return Err(InputError::WithinEpoch);
        }
        if let Input::Console { bytes, .. } = input {
            self.pacer.spend(bytes.len(), self.nanos(), self.waits_only_for_input());
        }
        self.board.deliver(input)?;
        self.progress.powered_off |= *input == Input::PowerButton && self.button_cuts_power();
        self.collect_outputs();
        Ok(())
    }

    /// Neither a failed guest nor firmware answers the power button, or has anything to shut down.
    fn button_cuts_power(&self) -> bool {
        self.spec.model != Model::V1 && self.health.failure.is_some() || self.board.is_in_firmware()
    }

    /// Runs an epoch, or the rest of one that [`Machine::run_part`] began.
    #[inline]
    pub fn run_epoch(&mut self) -> Result<EpochEnd, MachineError> {
        let end = self.run_part(u64::MAX)?;
        Ok(end.expect("the budget covers the epoch"))
    }

    /// Runs up to `budget` of the epoch, and says how it ended if it did. However an epoch is
    /// split, it comes to the same state.
    #[inline]
    pub fn run_part(&mut self, budget: u64) -> Result<Option<EpochEnd>, MachineError> {
        if self.progress.powered_off {
            return Ok(Some(EpochEnd::PoweredOff));
        }
        if budget == 0 {
            return Ok(None);
        }
        if !self.within_epoch() {
            if self.health.held || self.held_in_reset() {
                self.close_epoch()?;
                return Ok(Some(EpochEnd::Halted));
            }
            if self.board.fire_timers() {
                self.close_epoch()?;
                return self.fail(GuestFailure::WatchdogExpired).map(Some);
            }
        }
        if self.processors.is_some() {
            return self.run_processors(budget);
        }
        let left = self.spec.epoch_length - self.board.executed;
        let stop = self.engine.run(budget.min(left), &mut self.board)?;
        self.board.executed += stop.executed;
        self.activity = self.activity_after(stop.exit);
        let is_stuck = stop.exit == Exit::Halted && self.examine_halt()?;

        if self.epoch_goes_on(stop, budget, left) {
            return Ok(None);
        }
        self.conclude(stop.exit, is_stuck).map(Some)
    }

    /// The rest of [`Machine::run_part`], for a machine with several processors.
    fn run_processors(&mut self, budget: u64) -> Result<Option<EpochEnd>, MachineError> {
        let (board, engine) = (&mut self.board, self.engine.as_mut());
        let processors = self.processors.as_mut().expect("the machine has several");
        if !board.has_begun_turn() {
            if processors.take_signals(epoch::Model::of(&self.spec), board, engine)? {
                self.close_epoch()?;
                return self.reboot().map(Some);
            }
            processors.begin_epoch(self.spec.schedule_seed, board, engine)?;
        }
        let left = self.spec.epoch_length.min(processors.budget()) - board.executed;
        let stop = processors.run(budget.min(left), board, engine)?;
        board.executed += stop.executed;
        if self.epoch_goes_on(stop, budget, left) {
            return Ok(None);
        }
        let processors = self.processors.as_mut().expect("the machine has several");
        processors.end_epoch(&self.board, self.engine.as_mut())?;
        let is_stuck = processors.are_stuck(&self.board);
        let others_run = stop.exit == Exit::Halted && !processors.are_asleep(&self.board);
        self.activity = self.activity_after(stop.exit);
        self.conclude(if others_run { Exit::BudgetSpent } else { stop.exit }, is_stuck).map(Some)
    }

    /// Whether a run that had `budget` of the epoch's `left` stopped only for its caller.
    #[inline]
    fn epoch_goes_on(&self, stop: Stop, budget: u64, left: u64) -> bool {
        let paused = stop.exit == Exit::BudgetSpent && stop.executed == budget && budget < left;
        (paused || stop.exit == Exit::Paused) && !self.board.stop_requested()
    }

    #[inline]
    fn conclude(&mut self, exit: Exit, is_stuck: bool) -> Result<EpochEnd, MachineError> {
        self.close_epoch()?;
        Ok(match (self.board.request.take(), exit) {
            (Some(Request::Power(PowerRequest::Off)), _) => self.power_off(),
            (Some(Request::Power(PowerRequest::Reset)), _) | (None, Exit::TripleFault) => {
                self.reboot()?
            }
            (Some(Request::Panic(event)), exit) => match (self.panic(event)?, exit) {
                (EpochEnd::Full, Exit::Inexact(why)) => EpochEnd::Inexact(why),
                (end, _) => end,
            },
            (None, Exit::BudgetSpent | Exit::Requested | Exit::Paused) => EpochEnd::Full,
            (None, Exit::Halted) if is_stuck && self.may_halt_for_good() => {
                self.fail(GuestFailure::HaltedForGood)?
            }
            (None, Exit::Halted) => EpochEnd::Halted,
            (None, Exit::Inexact(why)) => EpochEnd::Inexact(why),
        })
    }

    fn within_epoch(&self) -> bool {
        self.board.executed != 0
    }

    fn held_in_reset(&self) -> bool {
        self.progress.last_reboot_nanos.is_some_and(|start| self.nanos() < start)
    }

    /// Returns whether the processor was found halted with interrupts off. When it is looked at
    /// depends only on the machine's state, so every replica finds that in the same epoch.
    fn examine_halt(&mut self) -> Result<bool, MachineError> {
        let board = &self.board;
        // Reading the whole state is slow, so a halt that something is about to end is let be.
        let expects_nothing = board.next_timer().is_none() && !board.virtio.has_outstanding();
        if board.has_interrupt() || board.executed == 0 || expects_nothing {
            self.activity = Activity::of(&self.engine.save()?);
        }
        Ok(self.activity == Activity::Stuck)
    }

    #[inline]
    fn activity_after(&self, exit: Exit) -> Activity {
        match exit {
            Exit::Halted => Activity::Halted,
            Exit::Requested if self.board.firmware_waits_for_disk() => {
                Activity::Polling { until: self.nanos().saturating_add(POLL_INTERVAL_NANOS) }
            }
            _ => Activity::Running,
        }
    }

    /// A halt is no new failure after a panic, nor while the watchdog is going to end it.
    fn may_halt_for_good(&self) -> bool {
        self.health.failure.is_none() && self.board.watchdog_timer().is_none()
    }

    #[inline(always)]
    fn close_epoch(&mut self) -> Result<(), MachineError> {
        let executed = self.board.close_epoch();
        let registers = self.engine.digest()?;
        let progress = &mut self.progress;
        progress.epoch += 1;
        progress.instructions += executed;
        progress.digest = digest::chain(progress.digest, [registers, executed]);
        self.collect_outputs();
        Ok(())
    }

    #[inline]
    fn collect_outputs(&mut self) {
        if self.board.has_outputs() {
            let known = self.outputs.len();
            self.board.drain_outputs(&mut self.outputs);
            let fresh = self.outputs[known..].iter();
            self.progress.digest = fresh.fold(self.progress.digest, digest::chain_output);
        }
    }

    #[cold]
    fn panic(&mut self, event: pvpanic::Event) -> Result<EpochEnd, MachineError> {
        match event {
            // The console tells again of a panic that pvpanic has reported.
            _ if self.health.failure == Some(GuestFailure::Panicked) => Ok(EpochEnd::Full),
            pvpanic::Event::Panicked => self.fail(GuestFailure::Panicked),
            // A crash kernel is about to save a dump, which any action would cut short.
            pvpanic::Event::CrashLoaded => {
                self.unreported = Some(GuestFailure::Panicked);
                Ok(EpochEnd::Full)
            }
        }
    }

    /// Carries out `--on-panic`, once the epoch is closed.
    #[cold]
    fn fail(&mut self, failure: GuestFailure) -> Result<EpochEnd, MachineError> {
        (self.health.failure, self.unreported) = (Some(failure), Some(failure));
        Ok(match (self.spec.on_panic, failure) {
            (OnPanic::Reboot, _) | (OnPanic::Guest, GuestFailure::WatchdogExpired) => {
                self.reboot()?
            }
            (OnPanic::Guest, GuestFailure::Panicked) => EpochEnd::Full,
            (OnPanic::Guest, GuestFailure::HaltedForGood) => EpochEnd::Halted,
            (OnPanic::Stop, _) => self.power_off(),
            (OnPanic::Hold, _) => {
                self.health.held = true;
                EpochEnd::Halted
            }
        })
    }

    fn power_off(&mut self) -> EpochEnd {
        self.progress.powered_off = true;
        EpochEnd::PoweredOff
    }

    #[cold]
    fn reboot(&mut self) -> Result<EpochEnd, MachineError> {
        let last = self.progress.last_reboot_nanos;
        let earliest = last.map_or(0, |last| last.saturating_add(REBOOT_INTERVAL_NANOS));
        self.progress.last_reboot_nanos = Some(self.nanos().max(earliest));
        self.start().map(|()| EpochEnd::Rebooted)
    }

    /// Resets the devices and the processor, and loads the image.
    fn start(&mut self) -> Result<(), MachineError> {
        self.board.reset();
        let cpu = boot::load(&self.spec, &self.image, &self.board.ram)?;
        (self.activity, self.health) = (Activity::Running, Health::default());
        self.processors = (self.spec.cpus > 1).then(|| Box::new(Processors::new(&self.spec, &cpu)));
        Ok(self.engine.load(&cpu)?)
    }

    /// The guest's latest failure, once.
    pub fn take_failure(&mut self) -> Option<GuestFailure> {
        self.unreported.take()
    }

    /// How the guest has failed since it last started, if it has.
    pub fn failure(&self) -> Option<GuestFailure> {
        self.health.failure
    }

    /// Whether the guest is on and has not failed. One that has panicked may yet reboot itself.
    pub fn can_run(&self) -> bool {
        !self.progress.powered_off && self.health.failure.is_none()
    }

    /// All the UEFI variables, if they have changed since the last call, by a run or by a load.
    pub fn take_variables(&mut self) -> Option<Bytes> {
        self.board.take_variables().map(Bytes::copy_from_slice)
    }

    pub fn has_outputs(&self) -> bool {
        !self.outputs.is_empty()
    }

    pub fn take_outputs(&mut self) -> Vec<Output> {
        std::mem::take(&mut self.outputs)
    }

    /// How many epochs have ended.
    pub fn epoch(&self) -> u64 {
        self.progress.epoch
    }

    /// All that the guest has executed, in the engine's unit.
    pub fn instructions(&self) -> u64 {
        self.progress.instructions + self.board.executed
    }

    /// Guest time at the last boundary.
    pub fn nanos(&self) -> u64 {
        self.board.clock.nanos()
    }

    pub fn powered_off(&self) -> bool {
        self.progress.powered_off
    }

    /// A hash chained over every epoch's registers and count, and over every output.
    pub fn digest(&self) -> u64 {
        self.progress.digest
    }

    /// The guest time at which an idle machine has work again, with no input.
    pub fn next_timer(&self) -> Option<u64> {
        if self.progress.powered_off || self.health.held {
            None
        } else if self.held_in_reset() {
            self.progress.last_reboot_nanos
        } else if let Activity::Polling { until } = self.activity {
            Some(self.board.next_timer().map_or(until, |due| due.min(until)))
        } else {
            self.board.next_timer()
        }
    }

    /// Whether the guest has nothing to do until an input comes or [`Machine::next_timer`] does.
    pub fn is_idle(&self) -> bool {
        let asleep = match (&self.processors, self.activity) {
            (_, Activity::Polling { .. }) => self.board.virtio.has_outstanding(),
            (Some(processors), _) => processors.are_asleep(&self.board),
            (None, Activity::Running) => false,
            (None, Activity::Halted) => !self.board.has_interrupt(),
            (None, Activity::Stuck) => true,
        };
        self.progress.powered_off
            || self.health.held
            || self.held_in_reset()
            || asleep && self.next_timer().is_none_or(|due| due > self.nanos())
    }

    /// The disk requests that have no result yet, by id.
    pub fn outstanding(&self) -> Vec<Outstanding> {
        self.board.virtio.outstanding()
    }

    /// The size of each disk, as the guest knows it.
    pub fn disk_bytes(&self) -> Vec<u64> {
        (0..).map_while(|disk| self.board.virtio.disk_bytes(disk)).collect()
    }

    /// The offset of the next byte of console input.
    pub fn console_received(&self) -> u64 {
        self.board.uart.received()
    }

    /// How many new bytes of console input may be delivered now.
    pub fn console_room(&self) -> usize {
        self.pacer.room(&self.board.uart, self.nanos(), self.waits_only_for_input())
    }

    fn waits_only_for_input(&self) -> bool {
        self.is_idle() && !self.board.virtio.has_outstanding()
    }

    /// Whether one more frame may be delivered now. Without room it would be dropped.
    pub fn packet_room(&self, nic: u8) -> bool {
        self.board.virtio.frame_room(nic)
    }

    /// How many random bytes the guest waits for.
    pub fn entropy_wanted(&self) -> usize {
        self.board.virtio.entropy_wanted()
    }

    pub fn spec(&self) -> &MachineSpec {
        &self.spec
    }

    pub fn image(&self) -> &BootImage {
        &self.image
    }

    pub fn ram(&self) -> &Ram {
        &self.board.ram
    }

    /// The number of the processor that is in the engine.
    pub fn current_processor(&self) -> usize {
        self.processors.as_ref().map_or(0, |processors| processors.current())
    }

    /// The state of every processor, by number.
    pub fn processor_states(&mut self) -> Result<Vec<CpuState>, MachineError> {
        let current = self.engine.save()?;
        Ok(match &self.processors {
            Some(processors) => processors.states(&current),
            None => vec![current],
        })
    }

    pub fn engine(&mut self) -> &mut dyn Engine {
        self.engine.as_mut()
    }
}
