//! qcow2 images. `imago` maps the guest's offsets and allocates clusters; this module checks the
//! image, and decides when and in what order the tables reach the file.
//!
//! A shared image passes from one replica to another, so its tables are read only once a request
//! needs them, and are forgotten when the writer changes.

mod audit;
mod chain;
#[cfg(test)]
mod crash_tests;
mod file;
mod flaw;
mod header;
mod metadata;
mod refcounts;
mod storage;
mod writable;

use std::io;
use std::ops::Range;
use std::path::Path;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, RwLock, RwLockWriteGuard};

use bytes::Bytes;
use imago::{FormatCreateBuilder, Mapping};

use self::chain::{Access, Chain, Opener};
use self::file::ImageFile;
pub use self::flaw::Flaw;
pub use self::header::MAGIC;
use self::header::{Header, MAX_L1_ENTRIES, l2_span};
use self::storage::Storage;
use self::writable::Writable;
use super::locks::Locks;
use super::store::{Clear, Store, Turn};
use super::{Durability, Options, Problem};

pub struct Qcow2 {
    chain: Chain,
    is_shared: bool,
    /// As it was when the image was opened.
    header: Header,
    tables: RwLock<Tables>,
    /// Another replica may have written since tables were loaded for reading, or for writing.
    stale_for_reading: AtomicBool,
    stale_for_writing: AtomicBool,
}

enum Tables {
    Unloaded,
    /// Loading for reading is quick, and changes nothing in the file.
    Reading(Access),
    Writing(Box<Writable>),
}

/// Writes an image of `bytes` zeros to an empty file.
pub fn create(file: Box<dyn Store>, bytes: u64) -> io::Result<()> {
    let file = Arc::new(ImageFile::new(file)?);
    let storage = Storage::direct(file.clone());
    imago::qcow2::Qcow2::<Storage>::create_builder(storage).size(bytes).create()?;
    file.store.flush()
}

impl Qcow2 {
    /// Also returns the claims on the other files that the image needs. Writes nothing.
    pub fn open(
        path: &Path,
        file: Box<dyn Store>,
        options: &Options,
    ) -> Result<(Self, Vec<Locks>), Problem> {
        let mut opener = Opener::new(path)?;
        let (chain, header) = opener.open(path, ImageFile::new(file)?, options)?;
        let image = Self {
            chain,
            is_shared: options.durability == Durability::Shared,
            header,
            tables: RwLock::new(Tables::Unloaded),
            stale_for_reading: false.into(),
            stale_for_writing: false.into(),
        };
        Ok((image, opener.locks))
    }

    /// Runs `action` on tables that are current, beside other requests.
    fn with_tables<T>(
        &self,
        to_write: bool,
        action: impl FnOnce(&Access, Option<&Writable>) -> io::Result<T>,
    ) -> io::Result<T> {
        let mut tables = self.tables.read().unwrap();
        if !self.are_usable(&tables, to_write) {
            drop(tables);
            tables = RwLockWriteGuard::downgrade(self.load(to_write)?);
        }
        match &*tables {
            Tables::Reading(access) => action(access, None),
            Tables::Writing(image) => action(&image.access, Some(image)),
            Tables::Unloaded => unreachable!("they were just loaded"),
        }
    }

    /// Runs `action` while no other request does.
    fn exclusively(&self, action: impl FnOnce(&mut Writable) -> io::Result<()>) -> io::Result<()> {
        match &mut *self.load(true)? {
            Tables::Writing(image) => action(image),
            _ => unreachable!("they were just loaded"),
        }
    }

    fn are_usable(&self, tables: &Tables, to_write: bool) -> bool {
        match tables {
            Tables::Unloaded => false,
            Tables::Reading(_) => !to_write && !self.stale_for_reading.load(SeqCst),
            Tables::Writing(_) => !self.stale_for_writing.load(SeqCst),
        }
    }

    fn load(&self, to_write: bool) -> io::Result<RwLockWriteGuard<'_, Tables>> {
        let mut tables = self.tables.write().unwrap();
        if self.are_usable(&tables, to_write) {
            return Ok(tables);
        }
        // Dropping tables writes nothing to the file, and a shared image has no change pending.
        *tables = Tables::Unloaded;
        self.stale_for_reading.store(false, SeqCst);
        self.stale_for_writing.store(false, SeqCst);
        self.chain.file.refresh_length()?;
        self.chain.data().refresh_length()?;
        *tables = if to_write {
            Tables::Writing(Box::new(Writable::load(&self.chain, self.is_shared)?))
        } else {
            Header::read(&self.chain.file)?;
            Tables::Reading(self.chain.read_only()?)
        };
        Ok(tables)
    }
}

impl Store for Qcow2 {
    fn bytes(&self) -> io::Result<u64> {
        match &*self.tables.read().unwrap() {
            Tables::Writing(image) => Ok(image.access.size()),
            _ => Ok(self.header.bytes),
        }
    }

    fn read(&self, offset: u64, length: usize) -> io::Result<Bytes> {
        self.with_tables(false, |access, _| match access.get_mapping(offset, length as u64)? {
            (Mapping::Raw { storage, offset, .. }, mapped) if mapped == length as u64 => {
                storage.file.read(offset, length)
            }
            _ => {
                let mut buffer = vec![0; length];
                access.read(&mut buffer, offset)?;
                Ok(buffer.into())
            }
        })
    }

    fn write(&self, offset: u64, data: &Bytes) -> io::Result<()> {
        self.with_tables(true, |_, image| {
            image.expect("they are for writing").write(offset, data.clone())
        })
    }

    fn clear(&self, range: Range<u64>, clear: Clear) -> io::Result<()> {
        self.exclusively(|image| image.clear(range, clear))
    }

    fn extend(&self, bytes: u64) -> io::Result<()> {
        if self.with_tables(false, |access, image| Ok(image.is_none() && access.size() >= bytes))? {
            return Ok(());
        }
        self.exclusively(|image| image.grow(bytes))
    }

    fn max_bytes(&self) -> io::Result<u64> {
        Ok(MAX_L1_ENTRIES * l2_span(self.header.cluster_bytes()))
    }

    fn flush(&self) -> io::Result<()> {
        // Every completed write to a shared image is durable already.
        if let (Tables::Writing(image), false) = (&*self.tables.read().unwrap(), self.is_shared) {
            image.commit()?;
            self.chain.data().store.flush()?;
        }
        Ok(())
    }

    fn wants_sync(&self) -> bool {
        self.chain.data().store.wants_sync()
    }

    fn sync_ahead(&self) {
        self.chain.data().store.sync_ahead();
    }

    fn is_hole(&self, mut range: Range<u64>) -> bool {
        let is_hole = self.with_tables(false, |access, _| {
            while !range.is_empty() {
                match access.get_mapping(range.start, range.end - range.start)? {
                    (Mapping::Zero { .. }, length) => range.start += length,
                    _ => return Ok(false),
                }
            }
            Ok(true)
        });
        is_hole.unwrap_or(false)
    }

    fn has_data_file(&self) -> bool {
        self.chain.external_data.is_some()
    }

    fn note_turn(&self, turn: Turn) {
        if self.is_shared {
            self.stale_for_reading.store(true, SeqCst);
            // A new primary may write before it has the lock, and its tables stay right.
            self.stale_for_writing.fetch_or(turn == Turn::Ends, SeqCst);
        }
    }
}
