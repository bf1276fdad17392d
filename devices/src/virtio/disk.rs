//! A disk as its device knows it: its present size, what it can do, and what it has yet to report.

use proto::spec::{DiskBus, DiskSpec, Model, SECTOR_BYTES};
use serde::{Deserialize, Serialize};

/// The most that one request discards or zeroes. A host that cannot punch holes writes the zeros,
/// and must be done well within a guest's timeout.
pub(super) const MAX_ZEROED_SECTORS: u32 = ((128 << 20) / SECTOR_BYTES) as u32;
/// Model 2's advice on the size of a transfer. Linux reads twice this far ahead, and not its usual
/// 128 KiB, which matters since each request costs an entry of the log.
pub(super) const OPTIMAL_TRANSFER_SECTORS: u32 = 2048;
/// Hosts free space in pages, so a guest is told that smaller discards gain nothing.
pub(super) const DISCARD_GRANULARITY_SECTORS: u32 = 8;

/// One of the machine's disks, with its index among them.
#[derive(Clone, Copy, Debug)]
pub(super) struct Disk {
    pub(super) index: u8,
    pub(super) model: Model,
    /// Its size here is the present one.
    pub(super) spec: DiskSpec,
    pub(super) growth: Growth,
}

/// How far a driver has been told that its disk has grown.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Growth {
    /// virtio-blk: it differs after each change of the configuration.
    pub(super) generation: u8,
    /// virtio-scsi: the next command reports the change, as a unit attention.
    pub(super) attention: bool,
    /// virtio-scsi: an event waits for a buffer.
    pub(super) event: bool,
}

impl Disk {
    pub(super) fn all(model: Model, specs: &[DiskSpec]) -> Vec<Self> {
        let disk = |(index, &spec)| Self { index, model, spec, growth: Growth::default() };
        (0..).zip(specs).map(disk).collect()
    }

    pub(super) fn all_on(bus: DiskBus, disks: &[Self]) -> impl Iterator<Item = Self> {
        disks.iter().copied().filter(move |disk| disk.spec.bus == bus)
    }

    pub(super) fn sectors(&self) -> u64 {
        self.spec.bytes / SECTOR_BYTES
    }

    /// Whether `count` sectors from `first` are all on the disk.
    pub(super) fn contains(&self, first: u64, count: u64) -> bool {
        first.checked_add(count).is_some_and(|end| end <= self.sectors())
    }

    pub(super) fn can_grow_to(&self, bytes: u64) -> bool {
        self.model >= Model::V2 && bytes >= self.spec.bytes && bytes.is_multiple_of(SECTOR_BYTES)
    }

    pub(super) fn writes_zeroes(&self) -> bool {
        self.model >= Model::V2 && !self.spec.readonly
    }

    pub(super) fn discards(&self) -> bool {
        self.writes_zeroes() && self.spec.discard
    }

    pub(super) fn serial_number(&self) -> String {
        format!("understudy{}", self.index)
    }
}
