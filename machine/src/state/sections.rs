//! Model 2's stored form: a list of named sections, each with a version of its own.
//!
//! A new device gets a new section, and changes no other. A released section never changes: a
//! device whose saved form must change gets a new version, and the old one is converted.

use bytes::Bytes;
use proto::bounded::at_most;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use twox_hash::XxHash3_64;

use crate::SectionError;

const MAX_SECTIONS: usize = 256;
/// An error shows no more than this of a name that it does not know.
const MAX_SHOWN_CHARACTERS: usize = 40;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Section {
    pub(super) name: &'static str,
    version: u32,
}

macro_rules! sections {
    ($($constant:ident = $name:literal, $version:literal;)*) => {
        $(pub(crate) const $constant: Section = Section { name: $name, version: $version };)*
        const KNOWN: &[Section] = &[$($constant),*];
    };
}

sections! {
    PROCESSOR = "processor", 1;
    HISTORY = "epoch history", 1;
    CLOCK = "clock", 1;
    LAPIC = "local APIC", 1;
    PROCESSORS = "processors and their turns", 1;
    OTHER_LAPICS = "other local APICs", 1;
    IOAPIC = "I/O APIC", 1;
    UART = "UART", 1;
    RTC = "CMOS clock", 1;
    RNG = "virtio-rng", 1;
    SCSI = "virtio-scsi", 1;
    BLK = "virtio-blk", 1;
    NET = "virtio-net", 1;
    REQUESTS = "disk requests", 1;
    DISKS = "disks", 1;
    PCI = "PCI", 1;
    WATCHDOG = "watchdog", 1;
    ACPI_WATCHDOG = "ACPI watchdog", 1;
    PANIC_LINE = "panic line", 1;
    GENERATION_ID = "generation id", 1;
    HEALTH = "guest failure", 1;
    PIC = "PIC", 1;
    PIT = "PIT", 1;
    ACPI_HARDWARE = "ACPI hardware", 1;
    KEYBOARD = "keyboard controller", 1;
    RTC_INTERRUPTS = "CMOS clock interrupts", 1;
    SCREEN = "firmware console", 1;
    ISA_LINES = "ISA interrupt lines", 1;
    FW_CFG = "fw_cfg", 1;
    FLASH = "flash", 1;
}

#[derive(Serialize, Deserialize)]
pub(super) struct Stored(
    #[serde(deserialize_with = "at_most::<MAX_SECTIONS, _, _>")] Vec<(String, u32, Bytes)>,
);

/// Sections that this release knows, each at most once, still encoded.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Sections(Vec<(Section, Bytes)>);

impl Sections {
    pub(crate) fn put(&mut self, section: Section, state: &impl Serialize) {
        self.0.push((section, super::encode(state).into()));
    }

    pub(super) fn extend(&mut self, others: &Self) {
        self.0.extend_from_slice(&others.0);
    }

    pub(super) fn digests(&self) -> impl Iterator<Item = (&'static str, u64)> {
        self.0.iter().map(|(section, bytes)| (section.name, XxHash3_64::oneshot(bytes)))
    }

    pub(crate) fn reader(&self) -> Reader {
        Reader(self.clone())
    }

    pub(super) fn into_stored(self) -> Stored {
        let named = |(Section { name, version }, bytes)| (String::from(name), version, bytes);
        Stored(self.0.into_iter().map(named).collect())
    }

    pub(super) fn from_stored(Stored(stored): Stored) -> Result<Self, SectionError> {
        let mut sections = Vec::new();
        for (name, found, bytes) in stored {
            let Some(&section) = KNOWN.iter().find(|known| known.name == name) else {
                return Err(SectionError::Unknown(
                    name.chars().take(MAX_SHOWN_CHARACTERS).collect(),
                ));
            };
            let Section { name, version } = section;
            if found != version {
                return Err(SectionError::Version { name, found, ours: version });
            } else if sections.iter().any(|&(earlier, _)| earlier == section) {
                return Err(SectionError::Unexpected(name));
            }
            sections.push((section, bytes));
        }
        Ok(Self(sections))
    }
}

/// The sections that no device has taken yet.
pub(crate) struct Reader(Sections);

impl Reader {
    pub(crate) fn take<T: DeserializeOwned>(
        &mut self,
        section: Section,
    ) -> Result<T, SectionError> {
        let left = &mut self.0.0;
        let index = left.iter().position(|(found, _)| *found == section);
        let (_, bytes) = left.remove(index.ok_or(SectionError::Missing(section.name))?);
        match postcard::take_from_bytes(&bytes) {
            Ok((state, [])) => Ok(state),
            _ => Err(SectionError::Damaged(section.name)),
        }
    }

    pub(super) fn into_rest(self) -> Sections {
        self.0
    }

    /// Fails if a section is left, since its device's state would be lost.
    pub(crate) fn finish(self) -> Result<(), SectionError> {
        self.0.0.first().map_or(Ok(()), |(section, _)| Err(SectionError::Unexpected(section.name)))
    }
}
