//! A disk that only this host uses, through the page cache.
//!
//! When a sync fails, Linux marks the dirty pages clean, and the next sync succeeds without them.
//! So every write is kept until a sync has covered it, and after a failure all are made again.

use std::collections::VecDeque;
use std::io;
use std::ops::Range;
use std::sync::{Mutex, MutexGuard, RwLock, RwLockReadGuard};

use bytes::Bytes;

use super::store::{Clear, Medium, PAGE_BYTES, Store, clear_by_writing};

/// With this much kept, a write syncs first, although the guest has not asked for it.
const MAX_UNSYNCED_BYTES: usize = 64 << 20;
/// With this much, a sync begins beside the guest's further writes.
const SYNC_AHEAD_BYTES: usize = 16 << 20;
/// A write this long starts for the storage at once. The storage then works beside a guest that
/// writes in bulk, and the next sync is short.
const BULK_BYTES: usize = 256 << 10;

pub struct Cached<M> {
    medium: M,
    unsynced: Mutex<Unsynced>,
    /// Whether the cache may have lost writes. A repair holds it to keep all else out.
    damaged: RwLock<bool>,
    /// The kernel reports a failure to only one of the syncs that run at once.
    syncing: Mutex<()>,
    /// A file system lets one write at a time into a file's cache, and the others spin meanwhile.
    writing_bulk: Mutex<()>,
}

#[derive(Default)]
struct Unsynced {
    changes: VecDeque<Change>,
    bytes: usize,
    /// The last sync failed, and no request was told.
    has_unseen_failure: bool,
}

impl Unsynced {
    fn blocks_writes(&self) -> bool {
        self.bytes >= MAX_UNSYNCED_BYTES || self.has_unseen_failure
    }
}

enum Change {
    Write(u64, Bytes),
    Clear(Range<u64>, Clear),
}

impl Change {
    /// False if the medium cannot make such a change.
    fn apply(&self, medium: &impl Medium) -> io::Result<bool> {
        match self {
            Self::Write(offset, data) => medium.write(*offset, data).map(|()| true),
            Self::Clear(range, clear) => medium.clear(range.clone(), *clear),
        }
    }

    /// What it counts for against [`MAX_UNSYNCED_BYTES`].
    fn bytes(&self) -> usize {
        match self {
            Self::Write(_, data) => data.len(),
            Self::Clear(..) => PAGE_BYTES as usize,
        }
    }
}

impl<M: Medium> Cached<M> {
    pub fn new(medium: M) -> Self {
        let (unsynced, damaged, syncing, writing_bulk) = Default::default();
        Self { medium, unsynced, damaged, syncing, writing_bulk }
    }

    /// Repairs the cache if it needs it.
    fn intact(&self) -> io::Result<RwLockReadGuard<'_, bool>> {
        loop {
            let damaged = self.damaged.read().unwrap();
            if !*damaged {
                return Ok(damaged);
            }
            drop(damaged);
            let mut damaged = self.damaged.write().unwrap();
            if *damaged {
                for change in &self.unsynced.lock().unwrap().changes {
                    if !change.apply(&self.medium)? {
                        return Err(io::Error::other("a range cannot be zeroed again"));
                    }
                }
                *damaged = false;
            }
        }
    }

    fn change(&self, change: Change) -> io::Result<bool> {
        let is_blocked = || self.unsynced.lock().unwrap().blocks_writes();
        if is_blocked() {
            let syncing = self.syncing.lock().unwrap();
            // The sync that this has waited for may have made room.
            if is_blocked() {
                self.sync(&syncing)?;
            }
        }
        let _intact = self.intact()?;
        let is_made = change.apply(&self.medium)?;
        if is_made {
            let mut unsynced = self.unsynced.lock().unwrap();
            unsynced.bytes += change.bytes();
            unsynced.changes.push_back(change);
        }
        Ok(is_made)
    }

    fn sync(&self, _syncing: &MutexGuard<()>) -> io::Result<()> {
        drop(self.intact()?);
        let covered = self.unsynced.lock().unwrap().changes.len();
        self.medium.sync().inspect_err(|_| *self.damaged.write().unwrap() = true)?;
        let mut unsynced = self.unsynced.lock().unwrap();
        let synced: usize = unsynced.changes.drain(..covered).map(|change| change.bytes()).sum();
        (unsynced.bytes, unsynced.has_unseen_failure) = (unsynced.bytes - synced, false);
        Ok(())
    }
}

impl<M: Medium> Store for Cached<M> {
    fn bytes(&self) -> io::Result<u64> {
        self.medium.bytes()
    }

    fn max_bytes(&self) -> io::Result<u64> {
        self.medium.max_bytes()
    }

    fn read(&self, offset: u64, length: usize) -> io::Result<Bytes> {
        let _intact = self.intact()?;
        self.medium.read(offset, length)
    }

    fn write(&self, offset: u64, data: &Bytes) -> io::Result<()> {
        let is_bulk = data.len() >= BULK_BYTES;
        let turn = is_bulk.then(|| self.writing_bulk.lock().unwrap());
        self.change(Change::Write(offset, data.clone()))?;
        drop(turn);
        if is_bulk {
            self.medium.start_sync(offset..offset + data.len() as u64);
        }
        Ok(())
    }

    fn clear(&self, range: Range<u64>, clear: Clear) -> io::Result<()> {
        match self.change(Change::Clear(range.clone(), clear))? {
            true => Ok(()),
            false => clear_by_writing(self, range, clear),
        }
    }

    fn extend(&self, bytes: u64) -> io::Result<()> {
        self.medium.extend(bytes)
    }

    fn flush(&self) -> io::Result<()> {
        self.sync(&self.syncing.lock().unwrap())
    }

    fn wants_sync(&self) -> bool {
        self.unsynced.lock().unwrap().bytes >= SYNC_AHEAD_BYTES
    }

    fn sync_ahead(&self) {
        if let Ok(syncing) = self.syncing.try_lock()
            && self.wants_sync()
            && self.sync(&syncing).is_err()
        {
            self.unsynced.lock().unwrap().has_unseen_failure = true;
        }
    }

    fn is_hole(&self, range: Range<u64>) -> bool {
        self.intact().is_ok_and(|_intact| self.medium.is_hole(range))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const BYTES: usize = 64;

    /// Fails at random, and drops its dirty data when a sync fails. It keeps only the first bytes.
    struct Flaky(Mutex<(fastrand::Rng, [u8; BYTES], [u8; BYTES])>);

    impl Medium for Flaky {
        fn bytes(&self) -> io::Result<u64> {
            Ok(BYTES as u64)
        }

        fn max_bytes(&self) -> io::Result<u64> {
            self.bytes()
        }

        fn extend(&self, _: u64) -> io::Result<()> {
            Err(io::ErrorKind::StorageFull.into())
        }

        fn clear(&self, range: Range<u64>, _: Clear) -> io::Result<bool> {
            self.write(range.start, &vec![0; range.count()]).map(|()| true)
        }

        fn read(&self, offset: u64, length: usize) -> io::Result<Bytes> {
            let (_, cache, _) = &*self.0.lock().unwrap();
            Ok(Bytes::copy_from_slice(&cache[offset as usize..][..length]))
        }

        fn write(&self, offset: u64, data: &[u8]) -> io::Result<()> {
            let (rng, cache, _) = &mut *self.0.lock().unwrap();
            if rng.u8(..16) == 0 {
                return Err(io::ErrorKind::StorageFull.into());
            }
            cache[offset as usize..].iter_mut().zip(data).for_each(|(byte, new)| *byte = *new);
            Ok(())
        }

        fn start_sync(&self, _: Range<u64>) {}

        fn sync(&self) -> io::Result<()> {
            let (rng, cache, durable) = &mut *self.0.lock().unwrap();
            if rng.bool() {
                *cache = *durable;
                return Err(io::ErrorKind::StorageFull.into());
            }
            *durable = *cache;
            Ok(())
        }

        fn is_hole(&self, _: Range<u64>) -> bool {
            false
        }
    }

    #[test]
    fn a_sync_ahead_makes_writes_durable_or_leaves_that_to_the_next_write() {
        let medium = (fastrand::Rng::with_seed(1), [0; BYTES], [0; BYTES]);
        let (store, mut failures) = (Cached::new(Flaky(Mutex::new(medium))), 0);
        let durable = || store.medium.0.lock().unwrap().2[0];
        let bulk = Bytes::from(vec![0; SYNC_AHEAD_BYTES]);
        for value in 1..=20 {
            while store.write(0, &Bytes::from(vec![value])).is_err() {}
            store.sync_ahead();
            assert_eq!(durable(), value - 1, "one write is not worth a sync");
            while store.write(1, &bulk).is_err() {}
            store.sync_ahead();
            failures += u32::from(durable() != value);
            while store.write(16, &Bytes::from_static(b"next")).is_err() {}
            assert_eq!(durable(), value);
        }
        assert!((1..20).contains(&failures));
    }

    #[test]
    fn a_failed_sync_loses_no_write() {
        let mut rng = fastrand::Rng::with_seed(1);
        let store = Cached::new(Flaky(Mutex::new((rng.fork(), [0; BYTES], [0; BYTES]))));
        let mut expected = [0; BYTES];
        for _ in 0..2000 {
            let (offset, data) = (rng.usize(..BYTES - 8), Bytes::from(vec![rng.u8(..); 8]));
            while store.write(offset as u64, &data).is_err() {}
            expected[offset..][..8].copy_from_slice(&data);
            if rng.u8(..4) == 0 {
                while store.clear(offset as u64..offset as u64 + 4, Clear::Unmap).is_err() {}
                expected[offset..][..4].fill(0);
            }
            if rng.u8(..3) == 0 && store.flush().is_ok() {
                assert_eq!(store.medium.0.lock().unwrap().2, expected);
            }
            if let Ok(read) = store.read(0, BYTES) {
                assert_eq!(read[..], expected);
            }
        }
    }
}
