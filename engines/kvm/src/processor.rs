//! The guest's processor on KVM: what every way of ending an epoch has in common.

use epoch::cpu::RFLAGS_FIXED;
use epoch::ram::PAGE_BYTES;
use epoch::{Bus, CpuState, EngineError, Model, Ram};
use iced_x86::Instruction;
use kvm_bindings::{KVM_CAP_X86_DISABLE_EXITS, KVM_X86_DISABLE_EXITS_PAUSE, kvm_enable_cap};
use kvm_ioctls::VcpuFd;

use crate::cpuid::{self, Mitigations, Supported};
use crate::inspect::{self, View, is_repeated_string};
use crate::memory::Memory;
use crate::state::{self, Parts, Transfer};
use crate::stats::Statistic;
use crate::vcpu::{BREAKPOINTS, RFLAGS_RF, Reason, Vcpu};
use crate::{Counter, Result, failed, host, msr};

/// Three pages in the device hole, which VMX needs on processors without unrestricted guests.
const TSS_ADDRESS: usize = 0xfffb_d000;
/// The same in machine model 2, whose ROM may lie there. VMX's own page table comes just before.
const TSS_ADDRESS_BELOW_ROM: usize = 0xfeff_d000;

/// What the guest did before it came back to us.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Event {
    /// It ran some way, or none. It may be inside a repeated string instruction.
    Paused,
    /// We completed an instruction that used the bus. The PMU has not counted it.
    Served,
    /// A repeated string instruction used the bus, and has more to do.
    ServedInPart,
    Stepped,
    Breakpoint,
    /// It ran `HLT`, which the PMU has not counted.
    Halted,
    TripleFault,
}

pub struct Processor {
    // Dropped before the memory.
    pub vcpu: Vcpu,
    exits: Option<Statistic>,
    pub memory: Memory,
    transfer: Transfer,
    /// Its number in the machine.
    pub number: u8,
    model: Model,
    mitigations: Mitigations,
    pub halted: bool,
    nmi_pending: bool,
    pub shadows_page_tables: bool,
    /// The state was replaced after the guest last ran.
    reloaded: bool,
}

/// A vCPU of a VM, which can still be sent to the thread that will run it.
pub struct Sibling {
    fd: VcpuFd,
    number: u8,
    memory: Memory,
    model: Model,
    mitigations: Mitigations,
}

impl Sibling {
    fn new(memory: Memory, number: u8, model: Model, mitigations: Mitigations) -> Result<Self> {
        let fd = memory.vm.create_vcpu(number.into()).map_err(failed("KVM_CREATE_VCPU"))?;
        let table = cpuid::table(model, mitigations, number);
        fd.set_cpuid2(&table).map_err(failed("KVM_SET_CPUID2"))?;
        Ok(Self { fd, number, memory, model, mitigations })
    }

    pub fn into_processor(self) -> Result<Processor> {
        let Self { fd, number, memory, model, mitigations } = self;
        let mut processor = Processor {
            exits: Statistic::open(&fd, b"exits\0"),
            vcpu: Vcpu::new(fd, model)?,
            memory,
            transfer: Transfer::new(model, mitigations.has_spec_ctrl()),
            number,
            model,
            mitigations,
            halted: false,
            nmi_pending: false,
            shadows_page_tables: !host::has_nested_paging(),
            reloaded: false,
        };
        processor.transfer.load(&mut processor.vcpu, &CpuState::long_mode(0, 0, 0))?;
        Ok(processor)
    }
}

impl Processor {
    pub fn new(ram: Ram, model: Model, counter: Counter) -> Result<Self> {
        let kvm = host::open_kvm()?;
        let vm = host::create_vm(&kvm)?;
        let tss = if model.has_legacy_modes() { TSS_ADDRESS_BELOW_ROM } else { TSS_ADDRESS };
        vm.set_tss_address(tss).map_err(failed("KVM_SET_TSS_ADDR"))?;
        vm.set_identity_map_address((tss - PAGE_BYTES) as u64)
            .map_err(failed("KVM_SET_IDENTITY_MAP_ADDR"))?;
        if counter == Counter::Pmu {
            // Whether a PAUSE exits, and so goes uncounted, would depend on timing.
            let args = [KVM_X86_DISABLE_EXITS_PAUSE.into(), 0, 0, 0];
            let cap = kvm_enable_cap { cap: KVM_CAP_X86_DISABLE_EXITS, args, ..Default::default() };
            vm.enable_cap(&cap).map_err(failed("KVM_CAP_X86_DISABLE_EXITS"))?;
        }
        let mitigations = Mitigations::of_host(&Supported::of_host(&kvm)?, counter);
        msr::install_filter(&vm, model, mitigations.has_spec_ctrl())?;
        Sibling::new(Memory::new(vm, ram, counter)?, 0, model, mitigations)?.into_processor()
    }

    /// Another vCPU of the same VM.
    pub fn sibling(&self, number: u8) -> Result<Sibling> {
        Sibling::new(self.memory.without_slots(), number, self.model, self.mitigations)
    }

    /// Makes `other` the vCPU that runs. The memory's slots stay here.
    pub fn change_places(&mut self, other: &mut Self) {
        std::mem::swap(self, other);
        std::mem::swap(&mut self.memory, &mut other.memory);
    }

    pub fn save(&mut self) -> Result<CpuState> {
        self.save_parts(Parts::ALL)
    }

    pub fn save_parts(&mut self, parts: Parts) -> Result<CpuState> {
        let mut state = self.transfer.read(&mut self.vcpu, self.halted, parts)?;
        (state.extended.apic_id, state.extended.nmi_pending) = (self.number, self.nmi_pending);
        Ok(state)
    }

    /// The parts that can be saved without an ioctl.
    pub fn known_parts(&self) -> Parts {
        self.transfer.known_parts(&self.vcpu)
    }

    /// A state that is refused changes nothing.
    pub fn load(&mut self, state: &CpuState) -> Result<()> {
        let before = self.save()?;
        if let Err(error) = self.transfer.load(&mut self.vcpu, state) {
            self.transfer.write(&mut self.vcpu, &before, Parts::ALL)?;
            return Err(error);
        }
        (self.halted, self.nmi_pending) = (state.halted, state.extended.nmi_pending);
        self.reloaded = self.vcpu.entries > 0 || self.model.cpus > 1;
        Ok(())
    }

    /// Takes back the state after the translator has run the guest for a while.
    pub fn resume_from(&mut self, state: &CpuState, parts: Parts) -> Result<()> {
        (self.halted, self.nmi_pending) = (state.halted, state.extended.nmi_pending);
        self.transfer.write(&mut self.vcpu, state, parts)
    }

    pub fn digest(&self) -> u64 {
        let regs = self.vcpu.regs();
        let mut words = [[0; 8]; 18];
        let values = state::gprs(regs).into_iter().chain([regs.rip, state::rflags(regs)]);
        words.iter_mut().zip(values).for_each(|(word, value)| *word = value.to_le_bytes());
        twox_hash::XxHash3_64::oneshot(words.as_flattened())
    }

    pub fn view(&self) -> View<'_> {
        View { ram: &self.memory.ram, sregs: self.vcpu.sregs() }
    }

    /// The linear address of the next instruction.
    pub fn pc(&self) -> u64 {
        self.view().linear(self.vcpu.regs().rip)
    }

    pub fn next_instruction(&self) -> Instruction {
        self.view().instruction(self.vcpu.regs().rip)
    }

    /// Whether an interrupt waits, and nothing in the processor holds it back.
    pub fn interrupt_due(&self, bus: &dyn Bus) -> bool {
        let is_open = self.vcpu.interrupts_enabled() && !self.vcpu.in_shadow();
        (self.nmi_pending || is_open && bus.interrupt_pending())
            && self.vcpu.event_in_flight().is_none()
    }

    pub fn is_asleep(&self, bus: &dyn Bus) -> bool {
        self.halted && !self.interrupt_due(bus)
    }

    /// Starts to deliver the waiting interrupt if it is due, or else has KVM tell us when it is.
    pub fn offer_interrupt(&mut self, bus: &mut dyn Bus) {
        if self.interrupt_due(bus) && std::mem::take(&mut self.nmi_pending) {
            self.halted = false;
            self.clear_resume_flag();
            self.vcpu.inject_nmi();
        } else if self.interrupt_due(bus)
            && let Some(vector) = bus.acknowledge_interrupt()
        {
            self.halted = false;
            self.clear_resume_flag();
            self.vcpu.set_events(false, Some(vector));
        }
        self.vcpu.request_window(bus.interrupt_pending());
    }

    /// RF would show in an interrupt's frame, and would hide one of our breakpoints.
    pub fn clear_resume_flag(&mut self) {
        if self.vcpu.regs().rflags & RFLAGS_RF != 0 && self.vcpu.event_in_flight().is_none() {
            self.vcpu.regs_mut().rflags &= !RFLAGS_RF;
        }
    }

    /// Moves past an instruction that we carried out ourselves.
    pub fn skip(&mut self, instruction: &Instruction) {
        let regs = self.vcpu.regs_mut();
        regs.rip = instruction.next_ip();
        regs.rflags = regs.rflags & !RFLAGS_RF | RFLAGS_FIXED;
        self.vcpu.set_events(false, None);
    }

    /// Where the guest can be after its next instruction or event: at `first`, or in a handler.
    /// There are more exceptions than breakpoints, so `likely` names the one to prefer.
    pub fn landing_places(&self, first: Option<u64>, likely: Option<u8>) -> Vec<u64> {
        use inspect::{DOUBLE_FAULT, GENERAL_PROTECTION, INVALID_OPCODE, PAGE_FAULT};
        let view = self.view();
        let vectors = [PAGE_FAULT, GENERAL_PROTECTION, INVALID_OPCODE, DOUBLE_FAULT];
        let handlers = likely.into_iter().chain(vectors).filter_map(|vector| view.handler(vector));
        // A breakpoint on the next instruction itself would keep it from ever running.
        let here = self.vcpu.event_in_flight().is_none().then_some(self.pc());
        let mut places = Vec::with_capacity(BREAKPOINTS);
        for place in first.into_iter().chain(handlers) {
            if Some(place) != here && !places.contains(&place) {
                places.push(place);
            }
            if places.len() == BREAKPOINTS {
                break;
            }
        }
        places
    }

    /// Call it before any vCPU of the VM runs.
    pub fn prepare_memory(&mut self) -> Result<()> {
        if std::mem::take(&mut self.reloaded) && self.shadows_page_tables {
            self.memory.drop_shadow_tables()?;
        }
        self.memory.note_entry();
        Ok(())
    }

    /// Runs the guest until it next comes back to us, and leaves no access half done.
    pub fn enter(&mut self, tsc: u64, bus: &mut dyn Bus) -> Result<Event> {
        self.prepare_memory()?;
        let reason = self.vcpu.enter(tsc, bus)?;
        self.conclude(reason, tsc, bus)
    }

    fn conclude(&mut self, reason: Reason, tsc: u64, bus: &mut dyn Bus) -> Result<Event> {
        Ok(match reason {
            Reason::Paused => Event::Paused,
            Reason::Stepped => Event::Stepped,
            Reason::Breakpoint => Event::Breakpoint,
            Reason::Halted => {
                self.halted = true;
                Event::Halted
            }
            Reason::Shutdown => {
                // SVM leaves the registers undefined, so every host is given the same ones.
                self.load(&CpuState::long_mode(0, 0, 0))?;
                Event::TripleFault
            }
            Reason::Access => {
                self.vcpu.complete(tsc, bus)?;
                self.after_access()
            }
        })
    }

    fn after_access(&mut self) -> Event {
        if self.vcpu.event_in_flight().is_some() {
            return Event::Paused;
        }
        // KVM's emulator sets RF while it is inside a repeated string instruction.
        if self.vcpu.regs().rflags & RFLAGS_RF == 0 {
            return Event::Served;
        }
        let instruction = self.next_instruction();
        if !is_repeated_string(&instruction) {
            return Event::Served;
        }
        if inspect::repetitions(&instruction, self.vcpu.regs().rcx) != 0 {
            return Event::ServedInPart;
        }
        // It leaves the last, empty round to the processor, which may or may not count it.
        self.skip(&instruction);
        Event::Served
    }

    pub fn counters(&self) -> Vec<(&'static str, u64)> {
        let ioctls = self.vcpu.ioctls + self.memory.ioctls;
        let mut counters = vec![("kvm_entries", self.vcpu.entries), ("kvm_ioctls", ioctls)];
        counters.extend(self.exits.as_ref().and_then(Statistic::get).map(|n| ("vm_exits", n)));
        counters.extend(self.memory.huge_pages().map(|n| ("huge_pages", n)));
        counters
    }

    pub fn unsupported(&self, what: &str) -> EngineError {
        let rip = self.vcpu.regs().rip;
        EngineError::Unsupported(format!("{what} (at {rip:#x}); use --engine translator"))
    }
}
