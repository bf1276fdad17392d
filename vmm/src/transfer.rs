//! Takes a whole machine apart into transfers, and puts one together: for a join and for a file.

use bytes::Bytes;
use epoch::Ram;
use proto::log::{MAX_PART_BYTES, Piece};
use proto::spec::BootImage;
use proto::wire::{Description, Transfer};

use crate::pages;
use crate::vcpu::{Blueprint, append_state};

pub(crate) fn image_parts(image: &BootImage) -> Vec<Transfer> {
    let parts = |whole: &Bytes| -> Vec<_> {
        whole.chunks(MAX_PART_BYTES).map(|part| whole.slice_ref(part)).collect()
    };
    let BootImage { kernel, initramfs, cmdline } = image;
    let kernel = parts(kernel).into_iter().map(Transfer::Kernel);
    let initramfs = initramfs.iter().flat_map(parts).map(Transfer::Initramfs);
    kernel.chain(initramfs).chain([Transfer::Cmdline(cmdline.clone())]).collect()
}

pub(crate) struct Assembler {
    description: Description,
    ram: Ram,
    kernel: Vec<u8>,
    initramfs: Vec<u8>,
    cmdline: String,
    state: Vec<u8>,
}

impl Assembler {
    /// The description comes from a peer or a file, so it is checked before anything is sized by it.
    pub(crate) fn new(description: Description) -> Result<Self, String> {
        let spec = &description.spec;
        machine::check_spec(spec).map_err(|error| error.to_string())?;
        if spec.disks.len() != description.disk_modes.len() {
            return Err("the machine's description does not give each disk a mode".into());
        }
        let ram = crate::host::map_ram(spec.memory_bytes).map_err(|error| error.to_string())?;
        let (kernel, initramfs, cmdline, state) = Default::default();
        Ok(Self { description, ram, kernel, initramfs, cmdline, state })
    }

    /// Returns whether the machine is now whole.
    pub(crate) fn add(&mut self, transfer: &Transfer) -> Result<bool, String> {
        let room =
            (self.ram.bytes() as usize).saturating_sub(self.kernel.len() + self.initramfs.len());
        match transfer {
            Transfer::Kernel(part) | Transfer::Initramfs(part) if part.len() > room => {
                return Err("the boot image is larger than the guest's memory".into());
            }
            Transfer::Kernel(part) => self.kernel.extend_from_slice(part),
            Transfer::Initramfs(part) => self.initramfs.extend_from_slice(part),
            Transfer::Cmdline(cmdline) => self.cmdline.clone_from(cmdline),
            Transfer::Piece(Piece::Pages(piece)) => {
                pages::unpack(&self.ram, piece)?.write(&self.ram)
            }
            Transfer::Piece(Piece::State(part)) => append_state(&mut self.state, part)?,
            Transfer::Progress { .. } => {}
            Transfer::Commit => return Ok(true),
        }
        Ok(false)
    }

    pub(crate) fn finish(self) -> Blueprint {
        let Self { description, ram, kernel, initramfs, cmdline, state } = self;
        let initramfs = (!initramfs.is_empty()).then(|| initramfs.into());
        let image = BootImage { kernel: kernel.into(), initramfs, cmdline };
        Blueprint { description, image, ram, state: Some(state) }
    }
}
