//! Runs the guest by editing its object code, and counts in software.
//!
//! Guest and host are both x86-64, so `compile` copies ordinary instructions and rewrites their
//! operands; `system` emulates the rest. `run` and `exits` go between the two, `mmu`, `windows`
//! and `cache` keep what is cached true to the guest's memory, and `host` holds the unsafe code.
//! `docs/translator.md` has the design.

#![deny(unsafe_code)]

mod arch;
mod cache;
mod canonical;
mod compile;
mod exits;
mod fetch;
#[allow(unsafe_code)]
mod host;
mod mmu;
mod mode;
mod pause;
mod run;
mod state;
mod stretch;
mod system;
mod tuning;
mod windows;

use epoch::{Bus, CpuState, Engine, EngineError, Model, PausePoint, Ram, Stop};
use proto::spec::Unit;

use crate::cache::{Cache, Room};
use crate::compile::site::Pace;
use crate::compile::{Compiler, Options};
use crate::host::asm::Asm;
use crate::host::context::SharedContext;
pub use crate::host::cores::BigCores;
pub use crate::host::fingerprint::{fingerprint, host_fingerprint, keep_thread_alike};
use crate::host::gate::Gate;
use crate::host::mapping::CodeMemory;
use crate::host::memory::Memory;
pub use crate::host::missing_extension;
use crate::mmu::tlb::Tlb;
use crate::mmu::upper::PinChecks;
use crate::mode::Mode;
use crate::pause::Pauses;
use crate::run::Run;
pub use crate::stretch::{Stretch, StretchEnd};
pub use crate::tuning::{Tuning, WindowUse};
use crate::windows::Windows;

#[derive(Default)]
struct Counters {
    exits: u64,
    emulated: u64,
    walks: u64,
    bounces: u64,
    group_failures: u64,
    interrupts: u64,
    exceptions: u64,
    regions: u64,
    compiled: u64,
    window_faults: u64,
    window_pages: u64,
}

/// An engine that compiles the guest's code to host code.
pub struct Translator {
    context: SharedContext,
    memory: Memory,
    model: Model,
    tlb: Tlb,
    windows: Windows,
    cache: Cache,
    pins_code: bool,
    pin_checks: PinChecks,
    run: Run,
    pauses: Pauses,
    /// The mode of the code that is running.
    mode: Mode,
    /// The kind of code to go on in, and whether the next instruction must run alone.
    pace: Pace,
    needs_step: bool,
    /// Whether it runs stretches for another engine, and the present one's budget of branches.
    lent: bool,
    branch_budget: u64,
    lacks_msrs: bool,
    /// The instructions of all earlier runs.
    lifetime: u64,
    counters: Counters,
}

impl Translator {
    pub fn new(ram: Ram, model: Model) -> Result<Self, EngineError> {
        Self::with_tuning(ram, model, Tuning::from_environment()?)
    }

    pub fn with_tuning(ram: Ram, model: Model, tuning: Tuning) -> Result<Self, EngineError> {
        Self::build(ram, model, tuning, model.has_canonical_results())
    }

    /// A translator that gives this host's own results where the architecture leaves them open, in
    /// every model. It matches a guest that runs on the processor itself.
    pub fn with_host_results(ram: Ram, model: Model, tuning: Tuning) -> Result<Self, EngineError> {
        Self::build(ram, model, tuning, false)
    }

    fn build(ram: Ram, model: Model, tuning: Tuning, canonical: bool) -> Result<Self, EngineError> {
        host::check_processor(model)?;
        keep_thread_alike(model, canonical);
        host::signals::install();
        let mut context = SharedContext::new(CpuState::long_mode(0, 0, 0))?;
        let room = Room::new(&tuning, ram.bytes());
        let code = CodeMemory::new(room.most)?;
        let mut asm = Asm::new(context.address(), tuning.loop_guards);
        let gate = Gate::assemble(&mut asm, model.has_avx());
        let options = Options {
            model,
            regions: tuning.regions,
            prefetches: tuning.prefetches,
            middle_rings: false,
            check_sse: true,
            count_branches: false,
            leave: None,
            canonical,
        };
        let compiler = Compiler::new(asm, gate, options);
        let mut translator = Self {
            tlb: Tlb::new(&mut context.tables, ram.pages()),
            cache: Cache::new(code, room, gate, compiler, ram.pages()),
            windows: Windows::new(&tuning, ram.pages()),
            pins_code: tuning.pinned_code,
            pin_checks: PinChecks::default(),
            context,
            memory: Memory::new(ram),
            model,
            run: Run::default(),
            pauses: Pauses::default(),
            mode: Mode::Long,
            pace: Pace::Fast,
            needs_step: false,
            lent: false,
            branch_budget: 1,
            lacks_msrs: false,
            lifetime: 0,
            counters: Counters::default(),
        };
        translator.cache.replaces_regions = tuning.replace_regions;
        translator.units_changed();
        Ok(translator)
    }
}

impl Engine for Translator {
    fn run(&mut self, budget: u64, bus: &mut dyn Bus) -> Result<Stop, EngineError> {
        if self.lent {
            return Err(EngineError::Unsupported(
                "this translator runs only stretches; call run_stretch".into(),
            ));
        }
        match self.execute(budget, bus) {
            StretchEnd::Exit(exit) => Ok(Stop { executed: self.run.executed, exit }),
            end => unreachable!("only a stretch ends with {end:?}"),
        }
    }

    fn save(&mut self) -> Result<CpuState, EngineError> {
        Ok(self.context.cpu.clone())
    }

    fn load(&mut self, state: &CpuState) -> Result<(), EngineError> {
        self.install(state)
    }

    fn digest(&mut self) -> Result<u64, EngineError> {
        let cpu = &self.context.cpu;
        let mut words = [[0; 8]; 18];
        for (word, value) in words.iter_mut().zip(cpu.gprs.into_iter().chain([cpu.rip, cpu.rflags]))
        {
            *word = value.to_le_bytes();
        }
        Ok(twox_hash::XxHash3_64::oneshot(words.as_flattened()))
    }

    fn sync_dirty(&mut self) -> Result<(), EngineError> {
        // A page is marked when the TLB or a window lets the guest write it.
        self.windows.protect_all();
        self.tlb.protect_all(&mut self.context.tables);
        Ok(())
    }

    fn set_pause_points(&mut self, points: &[PausePoint]) -> bool {
        self.install_pause_points(points);
        true
    }

    fn take_pause(&mut self) -> Option<PausePoint> {
        self.pauses.reached.take()
    }

    fn unit(&self) -> Unit {
        match self.cache.compiler.options.count_branches {
            true => Unit::ConditionalBranches,
            false => Unit::Instructions,
        }
    }

    fn counters(&self) -> Vec<(&'static str, u64)> {
        let Counters {
            exits,
            emulated,
            walks,
            bounces,
            group_failures,
            interrupts,
            exceptions,
            regions,
            compiled,
            window_faults,
            window_pages,
        } = self.counters;
        vec![
            ("exits", exits),
            ("emulated_instructions", emulated),
            ("page_walks", walks),
            ("bounced_accesses", bounces),
            ("group_failures", group_failures),
            ("window_faults", window_faults),
            ("window_pages", window_pages),
            ("interrupts", interrupts),
            ("exceptions", exceptions),
            ("compiled_regions", regions),
            ("compiled_instructions", compiled),
            ("pinned_code_pages", self.cache.pinned_pages),
            ("dropped_code_pages", self.cache.dropped_pages),
            ("replaced_regions", self.cache.replaced_regions),
            ("cache_clearings", self.cache.clearings),
            ("code_bytes", self.cache.bytes_used()),
        ]
    }
}
