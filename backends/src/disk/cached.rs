//! A disk that only this host uses, through the page cache.
//!
//! When a sync fails, Linux marks the dirty pages clean, and the next sync succeeds without them.
//! So every write is kept until a sync has covered it, and after a failure all are made again.

use std::collections::VecDeque;
use std::io;
use std::ops::Range;
use std::sync::{Mutex, RwLock, RwLockReadGuard};

use bytes::Bytes;

use super::store::{Medium, Store};

/// With this much kept, a write syncs first, although the guest has not asked for it.
const MAX_UNSYNCED_BYTES: usize = 64 << 20;

pub struct Cached<M> {
    medium: M,
    unsynced: Mutex<Unsynced>,
    /// Whether the cache may have lost writes. A repair holds it to keep all else out.
    damaged: RwLock<bool>,
    /// The kernel reports a failure to only one of the syncs that run at once.
    syncing: Mutex<()>,
}

#[derive(Default)]
struct Unsynced {
    writes: VecDeque<(u64, Bytes)>,
    bytes: usize,
}

impl<M: Medium> Cached<M> {
    pub fn new(medium: M) -> Self {
        let (unsynced, damaged, syncing) = Default::default();
        Self { medium, unsynced, damaged, syncing }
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
                for (offset, data) in &self.unsynced.lock().unwrap().writes {
                    self.medium.write(*offset, data)?;
                }
                *damaged = false;
            }
        }
    }
}

impl<M: Medium> Store for Cached<M> {
    fn read(&self, offset: u64, length: usize) -> io::Result<Bytes> {
        let _intact = self.intact()?;
        let mut buffer = vec![0; length];
        self.medium.read(offset, &mut buffer)?;
        Ok(buffer.into())
    }

    fn write(&self, offset: u64, data: &Bytes) -> io::Result<()> {
        if self.unsynced.lock().unwrap().bytes >= MAX_UNSYNCED_BYTES {
            self.flush()?;
        }
        let _intact = self.intact()?;
        self.medium.write(offset, data)?;
        let mut unsynced = self.unsynced.lock().unwrap();
        unsynced.writes.push_back((offset, data.clone()));
        unsynced.bytes += data.len();
        Ok(())
    }

    fn flush(&self) -> io::Result<()> {
        let _syncing = self.syncing.lock().unwrap();
        drop(self.intact()?);
        let covered = self.unsynced.lock().unwrap().writes.len();
        self.medium.sync().inspect_err(|_| *self.damaged.write().unwrap() = true)?;
        let mut unsynced = self.unsynced.lock().unwrap();
        let synced: usize = unsynced.writes.drain(..covered).map(|(_, data)| data.len()).sum();
        unsynced.bytes -= synced;
        Ok(())
    }

    fn is_hole(&self, range: Range<u64>) -> bool {
        self.intact().is_ok_and(|_intact| self.medium.is_hole(range))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const BYTES: usize = 64;

    /// Fails at random, and drops its dirty data when a sync fails.
    struct Flaky(Mutex<(fastrand::Rng, [u8; BYTES], [u8; BYTES])>);

    impl Medium for Flaky {
        fn read(&self, offset: u64, buffer: &mut [u8]) -> io::Result<()> {
            let (_, cache, _) = &*self.0.lock().unwrap();
            buffer.copy_from_slice(&cache[offset as usize..][..buffer.len()]);
            Ok(())
        }

        fn write(&self, offset: u64, data: &[u8]) -> io::Result<()> {
            let (rng, cache, _) = &mut *self.0.lock().unwrap();
            if rng.u8(..16) == 0 {
                return Err(io::ErrorKind::StorageFull.into());
            }
            cache[offset as usize..][..data.len()].copy_from_slice(data);
            Ok(())
        }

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
    fn a_failed_sync_loses_no_write() {
        let mut rng = fastrand::Rng::with_seed(1);
        let store = Cached::new(Flaky(Mutex::new((rng.fork(), [0; BYTES], [0; BYTES]))));
        let mut expected = [0; BYTES];
        for _ in 0..2000 {
            let (offset, data) = (rng.usize(..BYTES - 8), Bytes::from(vec![rng.u8(..); 8]));
            while store.write(offset as u64, &data).is_err() {}
            expected[offset..][..8].copy_from_slice(&data);
            if rng.u8(..3) == 0 && store.flush().is_ok() {
                assert_eq!(store.medium.0.lock().unwrap().2, expected);
            }
            if let Ok(read) = store.read(0, BYTES) {
                assert_eq!(read[..], expected);
            }
        }
    }
}
