//! Remembers the hash of each block of a mirror's copy, so that a join reads only what was written.
//!
//! The file holds a header, and one record for each *extent* of blocks. A valid record says that
//! the extent has not been written since those contents became durable. So a record is stored only
//! after a flush, and is durably voided before the next write to its extent begins. The void
//! records are the bitmap of written blocks, whenever the host crashes.
//!
//! A program that writes to the disk while no replica has it open leaves no mark here. The header
//! therefore says when a replica last wrote, and a disk that changed later starts a new index.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, BufReader, Read};
use std::ops::Range;
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant, UNIX_EPOCH};

use proto::wire::UNKNOWN_HASH;
use twox_hash::XxHash3_64;

use super::BLOCK_BYTES;
use crate::host;

const EXTENT_BLOCKS: u64 = 16;
const HASHES_BYTES: usize = EXTENT_BLOCKS as usize * size_of::<u128>();
/// The hashes, and a checksum that also covers the extent's number and the copy's id.
const RECORD_BYTES: usize = HASHES_BYTES + size_of::<u64>();
/// The format's magic, the copy's id, a hash of the host's boot id, and the time of the last write.
const HEADER_BYTES: usize = 32;
const MAGIC: [u8; 8] = *b"UNDINDX1";
/// The header's time is at most this much behind the last write.
const NOTE_INTERVAL: Duration = Duration::from_millis(10);
/// How much later than the header's time the disk may have changed: in the same boot, and after a
/// crash that has lost the latest header.
const SLACK: Duration = Duration::from_millis(25);
const SLACK_AFTER_BOOT: Duration = Duration::from_secs(15);

/// Does nothing until it is opened, or once its file has failed.
#[derive(Default)]
pub struct Index(Mutex<Option<State>>);

struct State {
    path: PathBuf,
    file: Arc<File>,
    copy: u64,
    boot: u64,
    extents: BTreeMap<u64, Extent>,
    noted: Duration,
    is_synced: bool,
}

#[derive(Default)]
struct Extent {
    hashes: [u128; EXTENT_BLOCKS as usize],
    /// One bit for each block that was written and has not been hashed since.
    stale: u16,
    /// The file may hold a valid record.
    is_stored: bool,
    /// `hashes` has more than that record.
    has_news: bool,
    writes_under_way: u32,
    written_at: Option<Instant>,
}

impl Extent {
    fn has_rested_since(&self, time: Instant) -> bool {
        self.writes_under_way == 0 && self.written_at.is_none_or(|written| written < time)
    }
}

fn unix_time() -> Duration {
    UNIX_EPOCH.elapsed().unwrap_or_default()
}

fn place(block: u64) -> (u64, usize) {
    (block / EXTENT_BLOCKS, (block % EXTENT_BLOCKS) as usize)
}

fn blocks(bytes: &Range<u64>) -> Range<u64> {
    bytes.start / BLOCK_BYTES..bytes.end.div_ceil(BLOCK_BYTES)
}

fn extents(bytes: &Range<u64>) -> Range<u64> {
    let blocks = blocks(bytes);
    blocks.start / EXTENT_BLOCKS..blocks.end.div_ceil(EXTENT_BLOCKS)
}

fn offset(extent: u64) -> u64 {
    HEADER_BYTES as u64 + extent * RECORD_BYTES as u64
}

impl State {
    fn checksum(&self, extent: u64, hashes: &[u8]) -> [u8; 8] {
        XxHash3_64::oneshot_with_seed(self.copy ^ extent, hashes).to_le_bytes()
    }

    /// Returns false if the file is not this copy's, or if another program has changed the disk.
    fn load(&mut self, disk: &Path, disk_bytes: u64) -> io::Result<bool> {
        let (file, mut header) = (self.file.clone(), [[0; 8]; 4]);
        let mut reader = BufReader::new(&*file);
        if reader.read_exact(header.as_flattened_mut()).is_err() || header[0] != MAGIC {
            return Ok(false);
        }
        let [_, copy, boot, noted] = header.map(u64::from_le_bytes);
        let slack = if boot == self.boot { SLACK } else { SLACK_AFTER_BOOT };
        let metadata = fs::metadata(disk)?;
        let changed = Duration::new(metadata.ctime() as u64, metadata.ctime_nsec() as u32);
        if copy != self.copy
            || (metadata.is_file() && changed > Duration::from_nanos(noted) + slack)
        {
            return Ok(false);
        }
        let mut record = [0; RECORD_BYTES];
        for number in extents(&(0..disk_bytes)) {
            match reader.read_exact(&mut record) {
                Err(cause) if cause.kind() == io::ErrorKind::UnexpectedEof => break,
                other => other?,
            }
            let (hashes, checksum) = record.split_at(HASHES_BYTES);
            if checksum == self.checksum(number, hashes) {
                let hashes = std::array::from_fn(|n| u128::from_le_bytes(hashes.as_chunks().0[n]));
                self.extents
                    .insert(number, Extent { hashes, is_stored: true, ..Extent::default() });
            }
        }
        Ok(true)
    }

    fn note_time(&mut self) -> io::Result<()> {
        let now = unix_time();
        if now.abs_diff(self.noted) < NOTE_INTERVAL {
            return Ok(());
        }
        (self.noted, self.is_synced) = (now, false);
        let header = [u64::from_le_bytes(MAGIC), self.copy, self.boot, now.as_nanos() as u64];
        self.file.write_all_at(header.map(u64::to_le_bytes).as_flattened(), 0)
    }

    fn void(&mut self, numbers: Range<u64>) -> io::Result<()> {
        let stored = self.extents.range(numbers).filter(|(_, extent)| extent.is_stored);
        let stored: Vec<_> = stored.map(|(&number, _)| number).collect();
        for &number in &stored {
            self.file.write_all_at(&[0; RECORD_BYTES], offset(number))?;
        }
        if !stored.is_empty() {
            self.file.sync_data()?;
        }
        for number in stored {
            let extent = self.extents.entry(number).or_default();
            (extent.is_stored, extent.has_news) = (false, true);
        }
        Ok(())
    }
}

impl Index {
    fn state(&self) -> MutexGuard<'_, Option<State>> {
        self.0.lock().unwrap()
    }

    /// Removes the file if `work` fails. Only a failure to remove it is an error.
    fn update(&self, work: impl FnOnce(&mut State) -> io::Result<()>) -> io::Result<()> {
        let mut guard = self.state();
        let Some(state) = guard.as_mut() else { return Ok(()) };
        if work(state).is_err() {
            remove(&state.path)?;
            *guard = None;
        }
        Ok(())
    }

    /// Nothing may be writing to the disk. If the file cannot be used, the disk goes without one.
    pub fn open(&self, path: PathBuf, disk: &Path, disk_bytes: u64, copy: u64) -> io::Result<()> {
        let boot = host::read_line("/proc/sys/kernel/random/boot_id").unwrap_or_default();
        let mut options = File::options();
        options.read(true).write(true).create(true).mode(0o600).custom_flags(libc::O_NOFOLLOW);
        let Ok(file) = options.open(&path) else { return remove(&path) };
        *self.state() = Some(State {
            path,
            file: Arc::new(file),
            copy,
            boot: XxHash3_64::oneshot(boot.as_bytes()),
            extents: BTreeMap::new(),
            noted: Duration::ZERO,
            is_synced: true,
        });
        self.update(|state| {
            if !state.load(disk, disk_bytes)? {
                state.file.set_len(0)?;
            }
            // This also makes durable what a killed process had voided and not yet synced.
            state.file.sync_all()?;
            state.note_time()
        })
    }

    /// Runs `write`, which changes `bytes` of the disk, or only its file if those are empty. If it
    /// fills one block, `hash` gives that block's hash.
    pub fn writing(
        &self,
        bytes: Range<u64>,
        hash: impl FnOnce() -> Option<u128>,
        write: impl FnOnce() -> io::Result<()>,
    ) -> io::Result<()> {
        if self.state().is_none() {
            return write();
        }
        // Only a discard or a zeroing is longer, and it leaves holes.
        let is_worth_hashing = bytes.end - bytes.start <= EXTENT_BLOCKS * BLOCK_BYTES;
        self.update(|state| {
            state.void(extents(&bytes))?;
            for (number, slot) in blocks(&bytes).map(place) {
                let extent = state.extents.entry(number).or_default();
                extent.hashes[slot] = UNKNOWN_HASH;
                extent.stale |= u16::from(is_worth_hashing) << slot;
                extent.writes_under_way += 1;
            }
            state.note_time()
        })?;
        let outcome = write();
        if let Some(hash) = outcome.as_ref().ok().and_then(|()| hash()) {
            self.learn(bytes.start / BLOCK_BYTES, hash);
        }
        let noted = self.update(|state| {
            for (number, _) in blocks(&bytes).map(place) {
                let extent = state.extents.entry(number).or_default();
                extent.writes_under_way -= 1;
                extent.written_at = Some(Instant::now());
            }
            state.note_time()
        });
        outcome.and(noted)
    }

    pub fn hash(&self, block: u64) -> Option<u128> {
        let (number, slot) = place(block);
        let hash = self.state().as_ref()?.extents.get(&number)?.hashes[slot];
        (hash != UNKNOWN_HASH).then_some(hash)
    }

    /// No write to the block may be under way. `UNKNOWN_HASH` says that it is not worth keeping.
    pub fn learn(&self, block: u64, hash: u128) {
        let ((number, slot), mut guard) = (place(block), self.state());
        let Some(state) = guard.as_mut() else { return };
        if hash != UNKNOWN_HASH || state.extents.contains_key(&number) {
            let extent = state.extents.entry(number).or_default();
            extent.has_news |= hash != UNKNOWN_HASH;
            extent.hashes[slot] = hash;
            extent.stale &= !(1 << slot);
        }
    }

    /// Up to `most` written blocks without a hash, in extents that have rested since `time`.
    pub fn stale_blocks(&self, time: Instant, most: usize) -> Vec<u64> {
        let guard = self.state();
        let extents = guard.iter().flat_map(|state| &state.extents);
        let resting =
            extents.filter(|(_, extent)| extent.stale != 0 && extent.has_rested_since(time));
        let stale = resting.flat_map(|(number, extent)| {
            let slots = (0..EXTENT_BLOCKS).filter(|slot| extent.stale >> slot & 1 == 1);
            slots.map(move |slot| number * EXTENT_BLOCKS + slot)
        });
        stale.take(most).collect()
    }

    /// Whether [`store`](Self::store) has anything to do.
    pub fn has_news(&self, time: Instant) -> bool {
        let guard = self.state();
        guard.iter().flat_map(|state| state.extents.values()).any(|extent| is_due(extent, time))
    }

    /// Stores the extents that have rested since `time`. A flush that began later has completed.
    pub fn store(&self, time: Instant) -> io::Result<()> {
        self.update(|state| {
            let due = state.extents.iter().filter(|(_, extent)| is_due(extent, time));
            for number in due.map(|(&number, _)| number).collect::<Vec<_>>() {
                let extent = state.extents.entry(number).or_default();
                (extent.is_stored, extent.has_news) = (true, false);
                let mut record = extent.hashes.map(u128::to_le_bytes).concat();
                record.extend(state.checksum(number, &record));
                state.file.write_all_at(&record, offset(number))?;
                state.is_synced = false;
            }
            Ok(())
        })
    }

    /// Lets the latest records outlast a loss of power. Writes to the disk do not wait for this.
    pub fn sync(&self) -> io::Result<()> {
        let unsynced = |state: &mut State| {
            (!std::mem::replace(&mut state.is_synced, true)).then(|| state.file.clone())
        };
        let file = self.state().as_mut().and_then(unsynced);
        let outcome = file.map_or(Ok(()), |file| file.sync_data());
        self.update(|_| outcome)
    }
}

fn is_due(extent: &Extent, time: Instant) -> bool {
    extent.has_news && extent.stale == 0 && extent.has_rested_since(time)
}

pub(super) fn remove(path: &Path) -> io::Result<()> {
    match fs::remove_file(path) {
        Err(cause) if cause.kind() != io::ErrorKind::NotFound => Err(cause),
        _ => path.parent().map_or(Ok(()), host::sync_folder),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const DISK_BYTES: u64 = 64 * BLOCK_BYTES;

    fn open(folder: &Path, copy: u64) -> Index {
        let index = Index::default();
        index.open(folder.join("index"), &folder.join("disk"), DISK_BYTES, copy).unwrap();
        index
    }

    /// A folder whose index knows blocks 1 and 20.
    fn indexed() -> (tempfile::TempDir, Index) {
        let folder = tempfile::tempdir().unwrap();
        File::create(folder.path().join("disk")).unwrap();
        let index = open(folder.path(), 7);
        [1, 20].into_iter().for_each(|block| index.learn(block, block.into()));
        index.store(Instant::now()).unwrap();
        (folder, index)
    }

    fn known(index: &Index) -> Vec<u64> {
        (0..64).filter(|&block| index.hash(block).is_some()).collect()
    }

    #[test]
    fn a_crash_in_the_middle_of_a_write_forgets_just_its_extent() {
        let (folder, index) = indexed();
        assert_eq!(known(&open(folder.path(), 7)), [1, 20]);
        let crash = || {
            index.learn(2, 2);
            index.store(Instant::now()).unwrap();
            assert_eq!(known(&open(folder.path(), 7)), [20]);
            Ok(())
        };
        index.writing(512..1024, || None, crash).unwrap();
    }

    #[test]
    fn a_write_that_no_flush_covers_is_not_stored() {
        let (folder, index) = indexed();
        let flush_began = Instant::now();
        index.writing(0..BLOCK_BYTES, || Some(9), || Ok(())).unwrap();
        index.store(flush_began).unwrap();
        assert_eq!(known(&open(folder.path(), 7)), [20]);
        index.store(Instant::now()).unwrap();
        assert_eq!(known(&open(folder.path(), 7)), [0, 1, 20]);
    }

    #[test]
    fn another_copy_or_another_writer_starts_a_new_index() {
        let (folder, _) = indexed();
        assert!(known(&open(folder.path(), 8)).is_empty());
        let (folder, _) = indexed();
        std::thread::sleep(2 * SLACK);
        fs::write(folder.path().join("disk"), "changed").unwrap();
        assert!(known(&open(folder.path(), 7)).is_empty());
    }

    #[test]
    fn a_damaged_record_is_forgotten() {
        let (folder, _) = indexed();
        let file = File::options().write(true).open(folder.path().join("index")).unwrap();
        file.write_all_at(&[0xff], offset(1) + 3).unwrap();
        assert_eq!(known(&open(folder.path(), 7)), [1]);
    }
}
