//! Saves a machine between epochs, and carries on from what was saved.

use epoch::{Engine, Ram};
use proto::spec::{BootImage, MachineSpec, Model};

use super::{Activity, Machine, Processors};
use crate::failure::{GuestFailure, Health};
use crate::state::sections::{self, Sections};
use crate::{MachineError, MachineState};

impl Machine {
    /// Carries on from `state`. The caller has filled `ram`.
    pub fn restore(
        spec: MachineSpec,
        image: BootImage,
        ram: Ram,
        engine: Box<dyn Engine>,
        state: &MachineState,
    ) -> Result<Self, MachineError> {
        let mut machine = Self::assemble(spec, image, ram, engine)?;
        machine.load(state)?;
        Ok(machine)
    }

    /// Like [`Machine::restore`], from what [`Machine::save_bytes`] gave.
    pub fn restore_bytes(
        spec: MachineSpec,
        image: BootImage,
        ram: Ram,
        engine: Box<dyn Engine>,
        bytes: &[u8],
    ) -> Result<Self, MachineError> {
        Self::restore(spec, image, ram, engine, &MachineState::decode(bytes)?)
    }

    /// Replaces all but the memory, and drops untaken outputs. A bad state changes nothing.
    pub fn load(&mut self, state: &MachineState) -> Result<(), MachineError> {
        let MachineState { model, cpu, board, progress, added } = state;
        if *model != self.spec.model {
            return Err(MachineError::Model {
                found: model.number(),
                ours: self.spec.model.number(),
            });
        }
        progress.validate()?;
        let (mut added, activity) = (added.reader(), Activity::of(cpu));
        let board = self.board.restored(&self.spec, board, &mut added)?;
        let health = if *model == Model::V1 {
            let failure = (activity == Activity::Stuck).then_some(GuestFailure::HaltedForGood);
            Health { failure, held: false }
        } else {
            added.take(sections::HEALTH)?
        };
        let processors = (self.spec.cpus > 1).then(|| added.take(sections::PROCESSORS));
        let mut processors: Option<Box<Processors>> = processors.transpose()?;
        added.finish()?;
        match &mut processors {
            Some(all) => {
                self.engine.load(&all.restore(&self.spec, cpu, self.engine.as_ref())?)?
            }
            None => self.engine.load(cpu)?,
        }
        self.processors = processors;
        if health.failure != self.health.failure {
            self.unreported = health.failure;
        }
        (self.board, self.progress, self.activity, self.health) =
            (board, *progress, activity, health);
        self.outputs.clear();
        Ok(())
    }

    /// Like [`Machine::load`], from what [`Machine::save_bytes`] gave.
    pub fn load_bytes(&mut self, bytes: &[u8]) -> Result<(), MachineError> {
        self.load(&MachineState::decode(bytes)?)
    }

    /// All but the memory, the image and untaken outputs.
    pub fn save(&mut self) -> Result<MachineState, MachineError> {
        // The devices hold outputs only within an epoch, such as one that the engine failed in.
        if self.within_epoch() || self.board.has_outputs() {
            return Err(MachineError::WithinEpoch);
        }
        let Self {
            spec,
            image: _,
            engine,
            processors,
            board,
            progress,
            activity: _,
            health,
            unreported: _,
            pacer: _,
            outputs: _,
        } = self;
        let mut added = Sections::default();
        let board = board.save(&mut added);
        if spec.model != Model::V1 {
            added.put(sections::HEALTH, health);
        }
        let cpu = engine.save()?;
        processors.iter().for_each(|all| added.put(sections::PROCESSORS, &all.saved(&cpu)));
        Ok(MachineState { model: spec.model, cpu, board, progress: *progress, added })
    }

    /// [`Machine::save`], in the stored form of the machine's model.
    pub fn save_bytes(&mut self) -> Result<Vec<u8>, MachineError> {
        Ok(self.save()?.encode())
    }

    /// A hash of each register or group and of each device, in a fixed order.
    pub fn state_digests(&mut self) -> Result<Vec<(&'static str, u64)>, MachineError> {
        Ok(self.save()?.into_digests())
    }
}
