//! A machine between epochs, as plain data, and the bytes that it is stored as.
//!
//! The bytes start with the model's number. What follows is model 1's record, or sections.

pub(crate) mod sections;
mod v1;

use devices::virtio::VirtioState;
use devices::{MAX_COUNTER, StateError};
use epoch::CpuState;
use epoch::cpu::GPR_NAMES;
use proto::bounded::at_most;
use proto::spec::{MAX_DISKS, MAX_NICS, Model};
use serde::{Deserialize, Serialize};

use self::sections::Sections;
use crate::MachineError;
use crate::board::BoardState;
use crate::digest::of;

/// All of a machine but its memory, its description and its boot image.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct MachineState {
    pub(crate) model: Model,
    pub cpu: CpuState,
    pub(crate) board: BoardState,
    pub(crate) progress: Progress,
    /// All that model 1 lacks.
    pub(crate) added: Sections,
}

/// How far a machine has come. Model 1 stores it too, so its fields never change.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Progress {
    pub(crate) epoch: u64,
    pub(crate) instructions: u64,
    pub(crate) digest: u64,
    pub(crate) powered_off: bool,
    /// When the guest started after its last reset, or will start.
    pub(crate) last_reboot_nanos: Option<u64>,
}

impl Progress {
    pub(crate) fn validate(&self) -> Result<(), StateError> {
        let largest = self.epoch.max(self.instructions);
        StateError::unless(largest < MAX_COUNTER, "its epoch or instruction count is too large")
    }
}

pub(crate) fn encode(state: &impl Serialize) -> Vec<u8> {
    postcard::to_stdvec(state).expect("plain data always serializes")
}

impl MachineState {
    pub fn encode(&self) -> Vec<u8> {
        match self.model {
            Model::V1 => encode(&(self.model.number(), v1::Stored::from(self.clone()))),
            Model::V2 => encode(&(self.model.number(), self.to_sections().into_stored())),
        }
    }

    /// Reads the state of a machine of any model. Loading it checks the devices' values.
    pub fn decode(bytes: &[u8]) -> Result<Self, MachineError> {
        let damaged = |_| StateError("it does not decode");
        let (number, rest) = postcard::take_from_bytes(bytes).map_err(damaged)?;
        match Model::from_number(number).ok_or(MachineError::UnknownModel(number))? {
            Model::V1 => Ok(postcard::from_bytes::<v1::Stored>(rest).map_err(damaged)?.into()),
            model @ Model::V2 => {
                let stored = postcard::from_bytes(rest).map_err(damaged)?;
                Self::from_sections(model, &Sections::from_stored(stored)?)
            }
        }
    }

    fn to_sections(&self) -> Sections {
        let Self { model: _, cpu, board, progress, added } = self;
        let mut all = Sections::default();
        all.put(sections::PROCESSOR, cpu);
        all.extend(&board_sections(board));
        all.extend(added);
        all.put(sections::HISTORY, progress);
        all
    }

    fn from_sections(model: Model, all: &Sections) -> Result<Self, MachineError> {
        let mut all = all.reader();
        let board = BoardState {
            clock: all.take(sections::CLOCK)?,
            lapic: all.take(sections::LAPIC)?,
            ioapic: all.take(sections::IOAPIC)?,
            uart: all.take(sections::UART)?,
            rtc: all.take(sections::RTC)?,
            virtio: VirtioState {
                rng: all.take(sections::RNG)?,
                scsi: all.take(sections::SCSI)?,
                blks: all.take::<Bounded<_, MAX_DISKS>>(sections::BLK)?.0,
                nets: all.take::<Bounded<_, MAX_NICS>>(sections::NET)?.0,
                requests: all.take(sections::REQUESTS)?,
            },
        };
        let (cpu, progress) = (all.take(sections::PROCESSOR)?, all.take(sections::HISTORY)?);
        Ok(Self { model, cpu, board, progress, added: all.into_rest() })
    }

    pub fn epoch(&self) -> u64 {
        self.progress.epoch
    }

    pub fn nanos(&self) -> u64 {
        self.board.clock.nanos()
    }

    pub fn digest(&self) -> u64 {
        self.progress.digest
    }

    /// A named hash of each part. The chained digest comes last, since any difference changes it.
    pub fn into_digests(self) -> Vec<(&'static str, u64)> {
        let Self { model, cpu, mut board, progress, added } = self;
        let mut digests = processor_digests(&cpu);
        if model != Model::V1 {
            digests.push(("extended registers", of(&cpu.extended)));
            // The chained digest has that data already, and a guest that writes in bulk has megabytes.
            board.virtio.requests.forget_write_data();
        }
        digests.extend(board_sections(&board).digests().chain(added.digests()));
        digests.push((sections::HISTORY.name, of(&progress)));
        digests
    }
}

/// A list that is refused, before it is allocated, if it claims more than `MAX` items.
#[derive(Deserialize)]
#[serde(bound = "T: Deserialize<'de>")]
struct Bounded<T, const MAX: usize>(#[serde(deserialize_with = "at_most::<MAX, _, _>")] Vec<T>);

/// Model 1's digests have these names, and this order.
fn board_sections(board: &BoardState) -> Sections {
    let BoardState { clock, lapic, ioapic, uart, rtc, virtio } = board;
    let VirtioState { rng, scsi, blks, nets, requests } = virtio;
    let mut all = Sections::default();
    all.put(sections::CLOCK, clock);
    all.put(sections::LAPIC, lapic);
    all.put(sections::IOAPIC, ioapic);
    all.put(sections::UART, uart);
    all.put(sections::RTC, rtc);
    all.put(sections::RNG, rng);
    all.put(sections::SCSI, scsi);
    all.put(sections::BLK, blks);
    all.put(sections::NET, nets);
    all.put(sections::REQUESTS, requests);
    all
}

fn processor_digests(cpu: &CpuState) -> Vec<(&'static str, u64)> {
    let CpuState {
        gprs,
        rip,
        rflags,
        es,
        cs,
        ss,
        ds,
        fs,
        gs,
        tr,
        ldt,
        gdt,
        idt,
        cr0,
        cr2,
        cr3,
        cr4,
        cr8,
        dr,
        dr6,
        dr7,
        msrs,
        fpu,
        halted,
        interrupt_shadow,
        extended: _,
    } = cpu;
    let mut digests: Vec<_> = GPR_NAMES.into_iter().zip(*gprs).collect();
    digests.extend([
        ("rip", *rip),
        ("rflags", *rflags),
        ("cr0", *cr0),
        ("cr2", *cr2),
        ("cr3", *cr3),
        ("cr4", *cr4),
        ("cr8", *cr8),
        ("segment registers", of(&[es, cs, ss, ds, fs, gs])),
        ("descriptor tables", of(&(tr, ldt, gdt, idt))),
        ("debug registers", of(&(dr, dr6, dr7))),
        ("model-specific registers", of(msrs)),
        ("x87 and SSE registers", of(fpu)),
        ("halt and interrupt shadow", of(&(halted, interrupt_shadow))),
    ]);
    digests
}
