//! The board: wires the devices to the processor's bus, and to the inputs and outputs.
//!
//! Model 2 adds a PCI bus, two watchdogs, pvpanic and a generation id to model 1's devices. A
//! machine with firmware also has a [`Chipset`].

mod bus;
mod chipset;
mod functions;
mod interrupts;
mod state;
mod turns;

use std::num::NonZeroU32;

use devices::ioapic::Ioapic;
use devices::lapic::{Lapics, Rates};
use devices::power::PowerRequest;
use devices::rtc::Rtc;
use devices::uart::Uart;
use devices::virtio::Virtio;
use devices::watchdog::acpi::AcpiWatchdog;
use devices::{InputError, Irq, pci, pvpanic};
use epoch::model::CRYSTAL_HZ;
use epoch::{Clock, Model, Ram};
use proto::io::{Input, Output};
use proto::spec::{self, BootImage, MachineSpec, VirtioTransport};
use twox_hash::XxHash3_128;

use self::chipset::Chipset;
pub(crate) use self::state::BoardState;
use self::turns::Turn;
use crate::layout;

/// What the guest has asked of the machine. It ends the epoch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Request {
    Power(PowerRequest),
    Panic(pvpanic::Event),
}

pub(crate) struct Board {
    pub(crate) ram: Ram,
    model: Model,
    boot_unix_nanos: u64,
    transport: VirtioTransport,
    /// It moves only between epochs.
    pub(crate) clock: Clock,
    /// What earlier runs of this epoch have executed. It is 0 unless a debugger splits the epoch.
    pub(crate) executed: u64,
    /// How often the guest has read the chipset's timers in this epoch, and the time that took.
    polls: u64,
    polled_nanos: u64,
    /// The machine acts on it when the run returns.
    pub(crate) request: Option<Request>,
    pub(crate) lapics: Lapics,
    turn: Turn,
    ioapic: Ioapic,
    pub(crate) uart: Uart,
    rtc: Rtc,
    pub(crate) virtio: Virtio,
    /// Model 2 has a bus, and model 1 has none.
    pci: Option<Box<pci::Bus>>,
    /// Only model 2 has its ports.
    acpi_watchdog: AcpiWatchdog,
    /// Only model 2 feeds it.
    panic_line: pvpanic::PanicLine,
    /// It changes when a snapshot is restored. Only model 2 shows it.
    generation_id: [u8; 16],
    chipset: Option<Box<Chipset>>,
    /// The earliest timer besides the local APICs'. It follows from the devices' state.
    device_timer: Option<u64>,
    /// Whether the PIC has an interrupt for the first processor. It follows from the devices' state.
    pic_pending: bool,
}

fn rates(spec: &MachineSpec) -> Rates {
    let rate = |value| NonZeroU32::new(value).expect("the spec was checked");
    Rates { crystal_hz: rate(CRYSTAL_HZ), tsc_khz: rate(spec.tsc_khz) }
}

impl Board {
    /// A board that is yet to be reset or restored.
    pub(crate) fn new(spec: &MachineSpec, image: &BootImage, ram: Ram) -> Self {
        let chipset = image.firmware.as_ref().map(|firmware| Chipset::new(spec, firmware));
        Self::with_chipset(spec, chipset, ram)
    }

    fn with_chipset(spec: &MachineSpec, chipset: Option<Chipset>, ram: Ram) -> Self {
        let (virtio, pci) = if spec.model == spec::Model::V1 {
            (Virtio::new(&spec.disks, &spec.nics), None)
        } else {
            let mut virtio = Virtio::model_2(&spec.disks, &spec.nics);
            let on_pci = spec.virtio == VirtioTransport::Pci;
            let bus = pci::Bus::new(functions::all(chipset.is_some()), &mut virtio, on_pci);
            (virtio, Some(Box::new(bus)))
        };
        Self {
            ram,
            model: Model::of(spec),
            boot_unix_nanos: spec.boot_unix_nanos,
            transport: spec.virtio,
            clock: Clock::default(),
            executed: 0,
            polls: 0,
            polled_nanos: 0,
            request: None,
            lapics: Lapics::new(spec.cpus, rates(spec)),
            turn: Turn::default(),
            ioapic: Ioapic::default(),
            uart: Uart::default(),
            rtc: Rtc::default(),
            virtio,
            pci,
            acpi_watchdog: AcpiWatchdog::default(),
            panic_line: pvpanic::PanicLine::default(),
            generation_id: XxHash3_128::oneshot_with_seed(spec.boot_unix_nanos, &spec.uuid)
                .to_le_bytes(),
            chipset: chipset.map(Box::new),
            device_timer: None,
            pic_pending: false,
        }
    }

    /// Pulses the reset line. Time, the CMOS clock, the flash, console offsets and request ids go on.
    pub(crate) fn reset(&mut self) {
        self.lapics.reset();
        self.ioapic = Ioapic::default();
        self.uart.reset();
        self.virtio.reset();
        self.acpi_watchdog.reset();
        self.panic_line = pvpanic::PanicLine::default();
        if let Some(pci) = &mut self.pci {
            pci.reset(&mut self.virtio);
            if self.chipset.is_none() {
                let pin = |device| (layout::FIRST_PCI_PIN + layout::pirq(device, 0)) as u8;
                pci.assign(layout::PCI_MEMORY as u32, pin);
            }
        }
        if let Some(chipset) = &mut self.chipset {
            chipset.reset(&mut self.rtc, self.ram.memory_bytes(), self.model.cpus);
            self.lapics.of_mut(0).enter_virtual_wire_mode();
        }
        self.refresh();
    }

    pub(crate) fn deliver(&mut self, input: &Input) -> Result<(), InputError> {
        let memory = self.ram.guest();
        match input {
            Input::Clock { nanos } => self.clock.sample(*nanos),
            Input::Console { offset, bytes } => {
                self.uart.receive(*offset, bytes)?;
                self.route_uart();
            }
            Input::Disk { request, result } => {
                self.virtio.complete(*request, result, memory, self.clock.nanos())?;
                self.route_all_virtio();
            }
            Input::Packet { nic, frame } => {
                self.virtio.receive_frame(*nic, frame, memory)?;
                self.route_all_virtio();
            }
            Input::Entropy { bytes } => {
                self.virtio.receive_entropy(bytes, memory);
                self.route_all_virtio();
            }
            Input::DiskResized { disk, bytes } => {
                self.virtio.resize_disk(*disk, *bytes, memory)?;
                self.route_all_virtio();
            }
            Input::PowerButton => {
                self.notify(layout::POWER_BUTTON_PIN, |pm| pm.press_power_button());
            }
            Input::Restored { .. } if self.pci.is_none() => {
                return Err(InputError::Unsupported);
            }
            Input::Restored { unix_nanos, generation_id } => {
                self.rtc.set_time(*unix_nanos, self.unix_nanos());
                self.generation_id = *generation_id;
                self.notify(layout::GENERATION_PIN, |pm| pm.raise_event(layout::GENERATION_EVENT));
            }
        }
        Ok(())
    }

    /// Signals an ACPI event: in the chipset's registers, or else on a pin of its own.
    fn notify(&mut self, pin: usize, raise: impl FnOnce(&mut devices::pm::Pm)) {
        match &mut self.chipset {
            Some(chipset) => {
                raise(&mut chipset.pm);
                self.route_chipset();
            }
            None => self.ioapic.drive(pin, Irq::PULSE, &mut self.lapics),
        }
    }

    /// Moves time past the epoch that has just run, and returns how much that executed.
    #[inline]
    pub(crate) fn close_epoch(&mut self) -> u64 {
        let executed = std::mem::take(&mut self.executed);
        self.clock.advance(executed);
        if self.virtio.close_epoch(self.ram.guest()) {
            self.route_all_virtio();
        }
        (self.turn, self.lapics.sent) = Default::default();
        if std::mem::take(&mut self.polls) != 0 {
            self.clock.wait(std::mem::take(&mut self.polled_nanos));
        }
        executed
    }

    pub(crate) fn has_outputs(&self) -> bool {
        self.uart.has_output() || self.virtio.has_outputs()
    }

    pub(crate) fn drain_outputs(&mut self, outputs: &mut Vec<Output>) {
        self.virtio.drain_outputs(outputs);
        outputs.extend(self.uart.take_output());
    }

    /// `None` unless a watchdog is armed.
    pub(crate) fn watchdog_timer(&self) -> Option<u64> {
        self.pci
            .as_ref()?
            .watchdog
            .next_timer()
            .into_iter()
            .chain(self.acpi_watchdog.next_timer())
            .min()
    }

    /// The flash's contents, if they have changed since the last call.
    pub(crate) fn take_variables(&mut self) -> Option<&[u8]> {
        let flash = &mut self.chipset.as_mut()?.flash;
        flash.take_changed().then(|| flash.contents())
    }

    /// Guest time as the chipset's timers show it. Unlike the clock, it moves within an epoch.
    fn chipset_nanos(&self) -> u64 {
        self.clock.nanos().saturating_add(self.polled_nanos)
    }

    fn unix_nanos(&self) -> u64 {
        self.boot_unix_nanos.saturating_add(self.chipset_nanos())
    }
}
