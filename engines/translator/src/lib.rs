//! Runs the guest by editing its object code, and counts in software.

use epoch::{Bus, CpuState, Engine, EngineError, Model, Ram, Stop};
use proto::spec::Unit;

/// An engine that compiles the guest's code to host code.
pub struct Translator(std::convert::Infallible);

impl Translator {
    pub fn new(_ram: Ram, _model: Model) -> Result<Self, EngineError> {
        Err(EngineError::Unavailable("this build has no translator; use --engine kvm".into()))
    }
}

/// A hash of the host's behaviour that a guest can see. Replicas must have the same one.
pub fn fingerprint() -> u64 {
    0
}

impl Engine for Translator {
    fn run(&mut self, _budget: u64, _bus: &mut dyn Bus) -> Result<Stop, EngineError> {
        match self.0 {}
    }
    fn save(&mut self) -> Result<CpuState, EngineError> {
        match self.0 {}
    }
    fn load(&mut self, _state: &CpuState) -> Result<(), EngineError> {
        match self.0 {}
    }
    fn digest(&mut self) -> Result<u64, EngineError> {
        match self.0 {}
    }
    fn sync_dirty(&mut self) -> Result<(), EngineError> {
        match self.0 {}
    }
    fn unit(&self) -> Unit {
        match self.0 {}
    }
    fn counters(&self) -> Vec<(&'static str, u64)> {
        match self.0 {}
    }
}
