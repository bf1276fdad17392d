//! The framing that snapshots and recordings share: a magic, a version, and checksummed items.
//!
//! Each checksum covers its item and the checksum before it, so an item cannot be lost or moved.

use std::fmt;
use std::fs::File;
use std::io::{self, BufReader, BufWriter, Read, Write};
use std::path::{Path, PathBuf};

use epoch::{PageSet, Ram};
use proto::archive::{Item, MAX_ITEM_BYTES, RECORDING_MAGIC, SNAPSHOT_MAGIC};
use proto::codec::{self, Version};
use proto::log::Piece;
use proto::spec::{BootImage, Model};
use proto::wire::{Description, Transfer};
use twox_hash::XxHash3_64;

use crate::transfer::{Assembled, Assembler, image_parts};
use crate::{Error, TransferError, pages};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Snapshot,
    Recording,
}

impl Kind {
    fn magic(self) -> [u8; 8] {
        match self {
            Self::Snapshot => SNAPSHOT_MAGIC,
            Self::Recording => RECORDING_MAGIC,
        }
    }
}

impl fmt::Display for Kind {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(match self {
            Self::Snapshot => "snapshot",
            Self::Recording => "recording",
        })
    }
}

/// A machine that stands still.
pub struct MachineCapture {
    pub description: Description,
    pub image: BootImage,
    pub ram: Ram,
    pub used: PageSet,
    pub state: Vec<Piece>,
}

pub struct Writer {
    file: BufWriter<File>,
    version: Version,
    checksum: u64,
}

impl Writer {
    pub fn new(file: File, kind: Kind, version: Version) -> io::Result<Self> {
        let mut file = BufWriter::new(file);
        file.write_all(&kind.magic())?;
        file.write_all(&version.number().to_le_bytes())?;
        Ok(Self { file, version, checksum: 0 })
    }

    /// Writes all that comes before a recording's batches, in the version of the machine's model.
    pub fn start(
        file: File,
        kind: Kind,
        machine: MachineCapture,
        disk_digests: Vec<u128>,
    ) -> io::Result<Self> {
        let MachineCapture { description, image, ram, used, state } = machine;
        let model = description.spec.model;
        let mut writer = Self::new(file, kind, model.version())?;
        writer.add(&Item::Header { machine_model: model.number(), description, disk_digests })?;
        let pieces = pages::pack(&ram, &used).map(Piece::Pages).chain(state).map(Transfer::Piece);
        for transfer in image_parts(&image).into_iter().chain(pieces).chain([Transfer::Commit]) {
            writer.add(&Item::Transfer(transfer))?;
        }
        Ok(writer)
    }

    pub fn add(&mut self, item: &Item) -> io::Result<()> {
        self.add_encoded(&codec::encode(self.version, item).map_err(io::Error::other)?)
    }

    pub fn add_encoded(&mut self, bytes: &[u8]) -> io::Result<()> {
        assert!(bytes.len() <= MAX_ITEM_BYTES, "an item of {} bytes", bytes.len());
        self.checksum = XxHash3_64::oneshot_with_seed(self.checksum, bytes);
        self.file.write_all(&(bytes.len() as u32).to_le_bytes())?;
        self.file.write_all(bytes)?;
        self.file.write_all(&self.checksum.to_le_bytes())
    }

    pub fn flush(&mut self) -> io::Result<()> {
        self.file.flush()
    }

    pub fn finish(mut self) -> io::Result<()> {
        self.add(&Item::End)?;
        self.flush()?;
        self.file.get_ref().sync_all()
    }
}

pub struct Reader {
    file: BufReader<File>,
    path: PathBuf,
    kind: Kind,
    version: Version,
    checksum: u64,
}

impl Reader {
    pub fn open(path: &Path, kind: Kind) -> Result<Self, Error> {
        let path = path.to_owned();
        let file = match File::open(&path) {
            Ok(file) => BufReader::new(file),
            Err(cause) => return Err(Error::Read { kind, path, cause }),
        };
        let mut reader = Self { file, path, kind, version: Version::V1, checksum: 0 };
        let magic = reader.array()?;
        if magic != Some(kind.magic()) {
            return Err(match magic {
                Some(SNAPSHOT_MAGIC) => Error::IsSnapshot(reader.path),
                Some(RECORDING_MAGIC) => Error::IsRecording(reader.path),
                _ => Error::Foreign { kind, path: reader.path },
            });
        }
        let version = u32::from_le_bytes(reader.array()?.ok_or_else(|| reader.cut_short())?);
        let unknown = || reader.newer("format", version, Version::NEWEST.number());
        reader.version = Version::from_number(version).ok_or_else(unknown)?;
        Ok(reader)
    }

    pub fn version(&self) -> Version {
        self.version
    }

    /// The next `length` bytes, or all that are left.
    fn up_to(&mut self, length: usize) -> Result<Vec<u8>, Error> {
        let mut bytes = Vec::with_capacity(length);
        match (&mut self.file).take(length as u64).read_to_end(&mut bytes) {
            Ok(_) => Ok(bytes),
            Err(cause) => Err(Error::Read { kind: self.kind, path: self.path.clone(), cause }),
        }
    }

    /// `None` if the file ends first.
    fn array<const N: usize>(&mut self) -> Result<Option<[u8; N]>, Error> {
        Ok(self.up_to(N)?.try_into().ok())
    }

    pub fn damaged(&self, how: impl fmt::Display) -> Error {
        Error::Damaged { kind: self.kind, path: self.path.clone(), how: how.to_string() }
    }

    fn cut_short(&self) -> Error {
        self.damaged("it is cut short")
    }

    fn newer(&self, what: &'static str, found: u32, known: u32) -> Error {
        Error::Version { kind: self.kind, path: self.path.clone(), what, found, known }
    }

    /// `None` where the file is cut short.
    pub fn next_item(&mut self) -> Result<Option<Item>, Error> {
        let Some(length) = self.array()? else { return Ok(None) };
        let length = u32::from_le_bytes(length) as usize;
        if length > MAX_ITEM_BYTES {
            return Err(self.damaged("an item is too long"));
        }
        let bytes = self.up_to(length)?;
        let checksum = if bytes.len() == length { self.array()? } else { None };
        let Some(checksum) = checksum else {
            return self.check_torn(&bytes, length).map(|()| None);
        };
        self.checksum = XxHash3_64::oneshot_with_seed(self.checksum, &bytes);
        if u64::from_le_bytes(checksum) != self.checksum {
            return Err(self.damaged("a checksum is wrong"));
        }
        codec::decode(self.version, &bytes).map(Some).map_err(|error| self.damaged(error))
    }

    /// The file ends within an item that claims `length` bytes, so no checksum covers that claim.
    /// An item's encoding shows where it ends: a torn item does not end early, and one with a
    /// damaged length does.
    fn check_torn(&self, bytes: &[u8], length: usize) -> Result<(), Error> {
        let is_torn = match codec::decode::<Item>(self.version, bytes) {
            Ok(_) => bytes.len() == length,
            Err(error) => bytes.len() < length && error.is_cut_short(),
        };
        if is_torn { Ok(()) } else { Err(self.damaged("an item's length is wrong")) }
    }

    /// Reads the machine, and the digests of its disks.
    pub fn machine(&mut self) -> Result<(Assembled, Vec<u128>), Error> {
        let Item::Header { machine_model, description, disk_digests } = self.required()? else {
            return Err(self.damaged("it has no header"));
        };
        let Some(model) = Model::from_number(machine_model) else {
            return Err(self.newer("machine model", machine_model, Model::NEWEST.number()));
        };
        if model != description.spec.model || model.version() != self.version {
            return Err(self.damaged("its machine's model is not that of its format"));
        }
        let mut assembler = Assembler::new(description).map_err(|error| match error {
            TransferError::Memory { .. } => Error::Host(error),
            how => self.damaged(how),
        })?;
        loop {
            let Item::Transfer(transfer) = self.required()? else {
                return Err(self.damaged("its machine is not whole"));
            };
            if assembler.add(&transfer).map_err(|how| self.damaged(how))? {
                return Ok((assembler.finish(), disk_digests));
            }
        }
    }

    /// Nothing may follow the last item.
    pub fn expect_end(&mut self) -> Result<(), Error> {
        match self.array::<1>()? {
            Some(_) => Err(self.damaged("bytes follow its end")),
            None => Ok(()),
        }
    }

    fn required(&mut self) -> Result<Item, Error> {
        self.next_item()?.ok_or_else(|| self.cut_short())
    }
}

/// The machine in a snapshot, and a digest of each of its disks.
pub fn read_snapshot(path: &Path) -> Result<(Assembled, Vec<u128>), Error> {
    let mut reader = Reader::open(path, Kind::Snapshot)?;
    let (machine, digests) = reader.machine()?;
    if reader.required()? != Item::End || digests.len() != machine.description.file_disks().len() {
        return Err(reader.damaged("it does not end where it should"));
    }
    reader.expect_end()?;
    Ok((machine, digests))
}
