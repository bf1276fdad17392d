//! The threads that carry out a disk's requests, and retry them for as long as they fail.

use std::io;
use std::num::NonZeroU64;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Condvar, LazyLock, Mutex};
use std::time::{Duration, Instant};

use bytes::Bytes;
use proto::io::{DiskOp, DiskResult};
use proto::wire::{HASHED_BLOCKS_A_FRAME, UNKNOWN_HASH};
use tokio::sync::{oneshot, watch};
use twox_hash::XxHash3_128;

use super::BLOCK_BYTES;
use super::index::Index;
use super::queue::{Access, Queue, Ticket};
use super::store::{Clear, Store, pages_around, read_unless_hole};
use super::writer::WriterLock;
use crate::health::{FailureKind, Health, Monitor};

const THREADS: usize = 8;
const FIRST_RETRY: Duration = Duration::from_millis(5);
const LONGEST_RETRY: Duration = Duration::from_millis(100);
/// The end of a delay is spun away, since a sleeping thread wakes about this late.
const WAKE_UP_TIME: Duration = Duration::from_micros(100);

static HOLE_HASH: LazyLock<u128> =
    LazyLock::new(|| XxHash3_128::oneshot(&vec![0; BLOCK_BYTES as usize]));

pub enum Work {
    Request(DiskOp, oneshot::Sender<DiskResult>),
    /// The others are tried once, since the guest's writes wait behind them.
    Read(Range<u64>, oneshot::Sender<io::Result<Bytes>>),
    /// A read with no simulated delay.
    Peek(Range<u64>, oneshot::Sender<io::Result<Bytes>>),
    /// A range of bytes that starts on a block.
    Hash(Range<u64>, oneshot::Sender<Vec<io::Result<u128>>>),
    Survey(Range<u64>, oneshot::Sender<Vec<u128>>),
    MaxBytes(oneshot::Sender<io::Result<u64>>),
    SyncAhead,
}

impl Work {
    /// `bytes` is the size of the disk before this work.
    fn access(&self, bytes: u64) -> Access {
        match self {
            Self::Request(DiskOp::Read { offset, length }, _) => {
                Access::Read(pages_around(*offset, *length as usize))
            }
            Self::Request(DiskOp::Write { offset, data }, _) => {
                Access::Write(pages_around(*offset, data.len()))
            }
            Self::Request(DiskOp::Flush, _) => Access::Flush,
            Self::Request(
                DiskOp::Discard { offset, length } | DiskOp::WriteZeroes { offset, length, .. },
                _,
            ) => Access::Write(pages_around(*offset, *length as usize)),
            Self::Request(DiskOp::Grow { .. }, _) => {
                Access::Write(pages_around(bytes, 0).start..u64::MAX)
            }
            Self::MaxBytes(_) | Self::SyncAhead => Access::Read(0..0),
            Self::Read(range, _)
            | Self::Peek(range, _)
            | Self::Hash(range, _)
            | Self::Survey(range, _) => {
                Access::Read(pages_around(range.start, (range.end - range.start) as usize))
            }
        }
    }
}

pub struct Pool(Arc<Common>);

struct Common {
    path: PathBuf,
    store: Arc<dyn Store>,
    writer: Arc<WriterLock>,
    delay: Duration,
    index: Arc<Index>,
    health: Monitor,
    state: Mutex<State>,
    wake: Condvar,
}

struct State {
    queue: Queue<Work>,
    bytes: u64,
    /// How many requests are being retried.
    failing: usize,
    /// How many requests a thread is carrying out or retrying.
    running: usize,
    /// When a request last completed, or the first began after a time with none.
    progress_at: Instant,
    closed: bool,
}

impl Pool {
    pub fn start(
        path: &Path,
        store: Arc<dyn Store>,
        writer: Arc<WriterLock>,
        delay: Duration,
    ) -> io::Result<Self> {
        let bytes = store.bytes()?;
        let pool = Self(Arc::new(Common {
            path: path.into(),
            store,
            writer,
            delay,
            index: Arc::default(),
            health: Monitor::default(),
            state: Mutex::new(State {
                queue: Queue::new(),
                bytes,
                failing: 0,
                running: 0,
                progress_at: Instant::now(),
                closed: false,
            }),
            wake: Condvar::new(),
        }));
        for _ in 0..THREADS {
            let common = pool.0.clone();
            std::thread::Builder::new().name("disk".into()).spawn(move || common.serve())?;
        }
        Ok(pool)
    }

    pub fn index(&self) -> Arc<Index> {
        self.0.index.clone()
    }

    pub fn health(&self) -> watch::Receiver<Health> {
        self.0.health.watch()
    }

    /// The disk's size, once all that was submitted is done.
    pub fn bytes(&self) -> u64 {
        self.0.state.lock().unwrap().bytes
    }

    pub fn submit(&self, work: Work) {
        self.0.submit(work);
    }

    pub fn stalled_for(&self) -> Option<Duration> {
        let state = self.0.state.lock().unwrap();
        (state.running > 0).then(|| state.progress_at.elapsed())
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        let mut state = self.0.state.lock().unwrap();
        state.closed = true;
        self.0.wake.notify_all();
    }
}

impl Common {
    fn submit(&self, work: Work) {
        let mut state = self.state.lock().unwrap();
        let access = work.access(state.bytes);
        if let Work::Request(DiskOp::Grow { bytes }, _) = work {
            state.bytes = state.bytes.max(bytes);
        }
        if state.queue.is_empty() {
            self.writer.set_busy(true);
        }
        state.queue.push(access, work);
        drop(state);
        self.wake.notify_one();
    }

    fn serve(&self) {
        if !self.delay.is_zero() {
            // Without this the delay is only less exact.
            let _ = rustix::thread::set_current_timer_slack(NonZeroU64::new(1));
        }
        while let Some((ticket, work)) = self.next() {
            let delay = if let Work::Peek(..) = work { Duration::ZERO } else { self.delay };
            match work {
                Work::Request(op, answer) => {
                    let Some(result) = self.persist(|| self.perform(&op)) else { return };
                    self.stop_running();
                    wait_exactly(delay);
                    if matches!(op, DiskOp::Write { .. }) && self.store.wants_sync() {
                        self.submit(Work::SyncAhead);
                    }
                    self.finish(ticket);
                    let _ = answer.send(result);
                }
                Work::SyncAhead => {
                    self.store.sync_ahead();
                    self.stop_running();
                    self.finish(ticket);
                }
                Work::Read(range, answer) | Work::Peek(range, answer) => {
                    let data = self.store.read(range.start, (range.end - range.start) as usize);
                    self.stop_running();
                    wait_exactly(delay);
                    self.finish(ticket);
                    let _ = answer.send(data);
                }
                Work::Survey(range, answer) => {
                    let hashes = pieces(range, HASHED_BLOCKS_A_FRAME * BLOCK_BYTES)
                        .map(|run| self.survey(run))
                        .collect();
                    self.stop_running();
                    self.finish(ticket);
                    let _ = answer.send(hashes);
                }
                Work::MaxBytes(answer) => {
                    let bytes = self.store.max_bytes();
                    self.stop_running();
                    self.finish(ticket);
                    let _ = answer.send(bytes);
                }
                Work::Hash(range, answer) => {
                    let hashes = pieces(range, BLOCK_BYTES).map_while(|block| {
                        let hash = (!answer.is_closed()).then(|| self.hash(block));
                        self.state.lock().unwrap().progress_at = Instant::now();
                        hash
                    });
                    let hashes = hashes.collect();
                    self.stop_running();
                    self.finish(ticket);
                    let _ = answer.send(hashes);
                }
            }
        }
    }

    fn next(&self) -> Option<(Ticket, Work)> {
        let idle = |state: &mut State| !state.closed && !state.queue.has_ready();
        let mut state = self.wake.wait_while(self.state.lock().unwrap(), idle).unwrap();
        if state.closed {
            return None;
        }
        let next = state.queue.start();
        if state.running == 0 {
            state.progress_at = Instant::now();
        }
        state.running += 1;
        // One finished request can unblock many: each thread that takes one wakes another.
        if state.queue.has_ready() {
            self.wake.notify_one();
        }
        next
    }

    fn stop_running(&self) {
        let mut state = self.state.lock().unwrap();
        state.running -= 1;
        state.progress_at = Instant::now();
    }

    fn finish(&self, ticket: Ticket) {
        let mut state = self.state.lock().unwrap();
        state.queue.finish(ticket);
        if state.queue.is_empty() {
            self.writer.set_busy(false);
        }
    }

    fn perform(&self, op: &DiskOp) -> io::Result<DiskResult> {
        let bytes = match *op {
            DiskOp::Read { offset, length } => {
                return self.store.read(offset, length as usize).map(DiskResult::Data);
            }
            DiskOp::Write { offset, ref data } => offset..offset + data.len() as u64,
            DiskOp::Discard { offset, length } | DiskOp::WriteZeroes { offset, length, .. } => {
                offset..offset + length
            }
            DiskOp::Flush | DiskOp::Grow { .. } => 0..0,
        };
        let hash = || match op {
            DiskOp::Write { offset, data }
                if offset.is_multiple_of(BLOCK_BYTES) && data.len() as u64 == BLOCK_BYTES =>
            {
                Some(XxHash3_128::oneshot(data))
            }
            _ => None,
        };
        self.index.writing(bytes, hash, || self.change(op)).map(|()| DiskResult::Done)
    }

    fn change(&self, op: &DiskOp) -> io::Result<()> {
        let store = &self.store;
        match *op {
            DiskOp::Read { .. } => Ok(()),
            DiskOp::Write { offset, ref data } => store.write(offset, data),
            DiskOp::Flush => store.flush(),
            DiskOp::Discard { length: 0, .. } | DiskOp::WriteZeroes { length: 0, .. } => Ok(()),
            // A discarded range reads as zeros, or the copies of a mirror would differ.
            DiskOp::Discard { offset, length }
            | DiskOp::WriteZeroes { offset, length, unmap: true } => {
                store.clear(offset..offset + length, Clear::Unmap)
            }
            DiskOp::WriteZeroes { offset, length, unmap: false } => {
                store.clear(offset..offset + length, Clear::Zero)
            }
            DiskOp::Grow { bytes } => store.extend(bytes).and_then(|()| store.flush()),
        }
    }

    fn hash(&self, block: Range<u64>) -> io::Result<u128> {
        let number = block.start / BLOCK_BYTES;
        if let Some(hash) = self.index.hash(number) {
            return Ok(hash);
        }
        // A short last block would have another hash once the disk has grown.
        let is_whole = block.end - block.start == BLOCK_BYTES;
        let hash = read_unless_hole(&*self.store, block)?.map(|data| XxHash3_128::oneshot(&data));
        self.index.learn(number, hash.filter(|_| is_whole).unwrap_or(UNKNOWN_HASH));
        Ok(hash.unwrap_or(*HOLE_HASH))
    }

    /// A hash of the hashes of a run's blocks, if each is in the index or a hole.
    fn survey(&self, run: Range<u64>) -> u128 {
        let is_hole = self.store.is_hole(run.clone());
        let hash = |block: Range<u64>| {
            let hole = || (is_hole || self.store.is_hole(block.clone())).then_some(*HOLE_HASH);
            self.index.hash(block.start / BLOCK_BYTES).or_else(hole).map(u128::to_le_bytes)
        };
        let hashes: Option<Vec<_>> = pieces(run, BLOCK_BYTES).map(hash).collect();
        hashes.map_or(UNKNOWN_HASH, |hashes| XxHash3_128::oneshot(hashes.as_flattened()))
    }

    /// Repeats `attempt` until it works. `None` if the disk is dropped first.
    fn persist<T>(&self, attempt: impl Fn() -> io::Result<T>) -> Option<T> {
        let cause = match attempt() {
            Ok(value) => return Some(value),
            Err(cause) => cause,
        };
        self.begin_failing(&cause);
        let mut pause = FIRST_RETRY;
        loop {
            std::thread::sleep(pause);
            pause = LONGEST_RETRY.min(pause * 2);
            if self.state.lock().unwrap().closed {
                return None;
            }
            if let Ok(value) = attempt() {
                self.end_failing();
                return Some(value);
            }
        }
    }

    fn begin_failing(&self, cause: &io::Error) {
        let kind = FailureKind::from(cause);
        let cure = match kind {
            FailureKind::Full => "you free some space",
            FailureKind::Other => "the storage works again",
        };
        let path = self.path.display();
        let mut state = self.state.lock().unwrap();
        state.failing += 1;
        self.health
            .fail(kind, format!("the disk {path} is failing: {cause}; requests wait until {cure}"));
    }

    fn end_failing(&self) {
        let mut state = self.state.lock().unwrap();
        state.failing -= 1;
        if state.failing == 0 {
            self.health.recover();
        }
    }
}

fn pieces(range: Range<u64>, bytes: u64) -> impl Iterator<Item = Range<u64>> {
    range.clone().step_by(bytes as usize).map(move |start| start..range.end.min(start + bytes))
}

fn wait_exactly(delay: Duration) {
    let started = Instant::now();
    std::thread::sleep(delay.saturating_sub(WAKE_UP_TIME));
    while started.elapsed() < delay {
        std::hint::spin_loop();
    }
}
