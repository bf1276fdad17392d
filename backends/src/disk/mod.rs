//! A guest's disk: a raw or qcow2 image, in a file or on a block device.
//!
//! A request never fails. While the storage does, the request is held and retried, and
//! [`Disk::health`] says so.

mod cached;
mod contents;
mod error;
mod host_file;
mod host_use;
mod image;
mod index;
mod locks;
mod memory;
mod pool;
mod qcow2;
mod queue;
mod refresh;
mod shared;
mod sidecar;
mod store;
mod variables;
mod writer;

use std::io;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use bytes::Bytes;
use proto::io::{DiskOp, DiskResult, MAX_DISK_TRANSFER};
pub use proto::settings::DiskFormat as Format;
use proto::spec::SECTOR_BYTES;
use proto::wire::SURVEYED_BLOCKS_A_FRAME;
use tokio::sync::{oneshot, watch};

pub use self::contents::Contents;
pub use self::error::{Error, Problem};
use self::image::Image;
pub use self::image::{create, replace};
use self::locks::Locks;
use self::memory::Memory;
use self::pool::{Pool, Work};
pub use self::qcow2::Flaw;
pub use self::refresh::remove_index;
pub use self::sidecar::SidecarFile;
use self::store::Store;
pub use self::variables::VariablesFile;
use self::writer::Writer;
pub use crate::Health;

/// The unit in which mirrors are compared. A disk's last block may be shorter.
pub const BLOCK_BYTES: u64 = 1 << 20;
/// No disk grows beyond this, which is far below where its locks lie.
pub const MAX_GROWN_BYTES: u64 = 1 << 50;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Durability {
    /// A write completes once the storage has it, and this host caches nothing.
    #[default]
    Shared,
    /// A write completes into the page cache, and is durable after a flush.
    Cached,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Options {
    pub readonly: bool,
    /// By default the name decides, and a raw image that looks like a container is refused.
    pub format: Option<Format>,
    /// Open the backing files and the external data file that a qcow2 image names.
    pub backing: bool,
    /// Another replica may be writing the image, so only its header can be checked.
    pub written_elsewhere: bool,
    pub durability: Durability,
    /// Added to each request's latency, to stand in for slower storage.
    pub delay: Duration,
    /// The same for all replicas of one machine, and different for every other machine.
    pub machine: u64,
    /// Models a host whose cache dies with this process: what is not synced stays in our memory.
    pub volatile_cache: bool,
}

pub fn is_zeros(data: &[u8]) -> bool {
    const ZEROS: [u8; 4096] = [0; 4096];
    data.chunks(ZEROS.len()).all(|chunk| chunk == &ZEROS[..chunk.len()])
}

/// Cheap to clone. Dropping the last clone abandons the requests that have not yet succeeded.
#[derive(Clone)]
pub struct Disk(Arc<Inner>);

struct Inner {
    path: PathBuf,
    real_path: PathBuf,
    format: Format,
    readonly: bool,
    had_fellow: bool,
    store: Arc<dyn Store>,
    pool: Pool,
    writer: Writer,
    is_closing: AtomicBool,
}

impl Disk {
    /// Checks the image and claims it for the machine. Writes nothing to it.
    pub fn open(path: impl AsRef<Path>, options: Options) -> Result<Self, Error> {
        let path = path.as_ref();
        let open = || {
            let Image { store, format, locks, other_locks } = Image::open(path, &options)?;
            Self::start(path, store.into(), format, Some(locks), other_locks, options)
        };
        open().map_err(|problem| Error { path: path.into(), problem })
    }

    /// A read-only disk with these contents, in whole sectors. `name` stands for its path.
    pub fn in_memory(name: &str, contents: Bytes) -> Result<Self, Error> {
        let options = Options { readonly: true, ..Options::default() };
        Self::start(name.as_ref(), Arc::new(Memory(contents)), Format::Raw, None, vec![], options)
            .map_err(|problem| Error { path: name.into(), problem })
    }

    fn start(
        path: &Path,
        store: Arc<dyn Store>,
        format: Format,
        locks: Option<Locks>,
        other_locks: Vec<Locks>,
        Options { readonly, machine, delay, .. }: Options,
    ) -> Result<Self, Problem> {
        let had_fellow = locks.as_ref().map_or(Ok(false), |locks| locks.has_fellow(machine));
        let had_fellow = had_fellow.map_err(Problem::Lock)?;
        let writer = Writer::start(locks, other_locks, store.clone())?;
        let pool = Pool::start(path, store.clone(), writer.lock(), delay)?;
        let (real_path, path) = (path.canonicalize().unwrap_or(path.into()), path.into());
        Ok(Self(Arc::new(Inner {
            path,
            real_path,
            format,
            readonly,
            had_fellow,
            store,
            pool,
            writer,
            is_closing: AtomicBool::new(false),
        })))
    }

    pub fn format(&self) -> Format {
        self.0.format
    }

    pub fn path(&self) -> &Path {
        &self.0.path
    }

    /// The path with every link followed, as it was when the disk was opened.
    pub fn real_path(&self) -> &Path {
        &self.0.real_path
    }

    /// The size that the guest sees. A [`DiskOp::Grow`] counts from when it is submitted.
    pub fn bytes(&self) -> u64 {
        self.0.pool.bytes()
    }

    /// Whether another replica of the machine had this very file open for writing when this one
    /// opened it. A block device's locks do not reach other hosts.
    pub fn had_fellow(&self) -> bool {
        self.0.had_fellow
    }

    pub fn blocks(&self) -> u64 {
        self.bytes().div_ceil(BLOCK_BYTES)
    }

    pub fn health(&self) -> watch::Receiver<Health> {
        self.0.pool.health()
    }

    /// How long the storage has been at work on some request without completing any. `None` while
    /// it has none. Time spent in the queue or in the simulated delay does not count.
    pub fn stalled_for(&self) -> Option<Duration> {
        self.0.pool.stalled_for()
    }

    /// Becomes the disk's writer, once no other replica is. Starts whether or not the future is
    /// polled, and cancels a release that is still waiting.
    ///
    /// The kernel keeps a dead process's lock until its last system call has returned, so success
    /// also means that a former primary on this host has no write in flight.
    pub fn acquire_writer(
        &self,
        timeout: Duration,
    ) -> impl Future<Output = Result<(), Error>> + Send + use<> {
        let answered = (!self.0.readonly).then(|| self.0.writer.acquire(timeout));
        let path = self.0.path.clone();
        async move {
            let Some(answered) = answered else { return Ok(()) };
            let outcome = answered.await.unwrap_or(Err(Problem::Released));
            outcome.map_err(|problem| Error { path, problem })
        }
    }

    /// Lets another replica become the writer, as soon as every submitted request has completed.
    /// Starts whether or not the future is polled, and fails an acquisition that is still waiting.
    /// The future resolves once the lock is free, or a later call has cancelled the release.
    pub fn release_writer(&self) -> impl Future<Output = ()> + Send + use<> {
        let answered = self.0.writer.release();
        async { answered.await.unwrap_or_default() }
    }

    /// Whether `op` is in whole sectors, inside the disk, not too long, and allowed on it.
    pub fn accepts(&self, op: &DiskOp) -> bool {
        const TRANSFER: u64 = MAX_DISK_TRANSFER as u64;
        let (offset, length, longest) = match *op {
            DiskOp::Read { offset, length } => (offset, u64::from(length), TRANSFER),
            DiskOp::Flush => return true,
            _ if self.0.readonly => return false,
            DiskOp::Write { offset, ref data } => (offset, data.len() as u64, TRANSFER),
            DiskOp::Discard { offset, length } | DiskOp::WriteZeroes { offset, length, .. } => {
                (offset, length, u64::MAX)
            }
            DiskOp::Grow { bytes } => {
                return bytes.is_multiple_of(SECTOR_BYTES) && bytes <= MAX_GROWN_BYTES;
            }
        };
        (offset | length).is_multiple_of(SECTOR_BYTES)
            && length <= longest
            && offset.checked_add(length).is_some_and(|end| end <= self.bytes())
    }

    /// Whether a [`DiskOp::Grow`] to `bytes` can succeed. One that cannot is retried for ever.
    pub fn check_growth(
        &self,
        bytes: u64,
    ) -> impl Future<Output = Result<(), Error>> + Send + use<> {
        let (disk, (answer, answered)) = (self.clone(), oneshot::channel());
        self.0.pool.submit(Work::MaxBytes(answer));
        async move {
            let limit = disk.clone().outlast(answered).await.map(|max| max.min(MAX_GROWN_BYTES));
            let problem = match limit {
                Err(cause) => cause.into(),
                _ if disk.0.readonly => Problem::GrowsReadOnly,
                _ if bytes < disk.bytes() => Problem::Shrinks(disk.bytes()),
                _ if !bytes.is_multiple_of(SECTOR_BYTES) => Problem::GrowsRagged,
                Ok(limit) if bytes > limit => Problem::GrowsTooFar(limit),
                Ok(_) => return Ok(()),
            };
            Err(Error { path: disk.path().into(), problem })
        }
    }

    /// Starts a request, whether or not the future is ever polled. Requests that overlap take
    /// effect in the order of these calls, and a flush covers every write submitted before it.
    ///
    /// The result is `Uncertain` only for a request that was abandoned, or that the disk does not
    /// [accept](Self::accepts). The caller bounds how many are outstanding.
    pub fn submit(&self, op: DiskOp) -> impl Future<Output = DiskResult> + Send + use<> {
        let (answer, answered) = oneshot::channel();
        if self.accepts(&op) {
            self.0.pool.submit(Work::Request(op, answer));
        }
        async { answered.await.unwrap_or(DiskResult::Uncertain) }
    }

    /// As [`Self::submit`] for a read, but it is not retried.
    pub fn try_read(
        &self,
        offset: u64,
        length: u32,
    ) -> impl Future<Output = Option<Bytes>> + Send + use<> {
        let (answer, answered) = oneshot::channel();
        if self.accepts(&DiskOp::Read { offset, length }) {
            self.0.pool.submit(Work::Read(offset..offset + u64::from(length), answer));
        }
        async { answered.await.ok()?.ok() }
    }

    /// The XXH3-128 of each of `count` blocks from `first`, or of as many as the disk has.
    /// It is ordered like a read of them all, but is not retried.
    pub fn hash_blocks(
        &self,
        first: u64,
        count: u64,
    ) -> impl Future<Output = Vec<io::Result<u128>>> + Send + use<> {
        let (answer, answered) = oneshot::channel();
        self.0.pool.submit(Work::Hash(self.span(first, count), answer));
        self.clone().outlast(answered)
    }

    /// Answers a [`Mirror::Survey`](proto::wire::Mirror::Survey). It is ordered like a read.
    pub fn survey(&self, first: u64) -> impl Future<Output = Vec<u128>> + Send + use<> {
        let (answer, answered) = oneshot::channel();
        self.0.pool.submit(Work::Survey(self.span(first, SURVEYED_BLOCKS_A_FRAME), answer));
        self.clone().outlast(answered)
    }

    /// True only if the block is known to be zeros. It asks on the caller's thread, in no order with requests.
    pub fn is_hole(&self, block: u64) -> bool {
        self.0.store.is_hole(self.span(block, 1))
    }

    /// One block's bytes. It is ordered like a read, but is not retried.
    pub fn read_block(&self, block: u64) -> impl Future<Output = io::Result<Bytes>> + Send + use<> {
        let (answer, answered) = oneshot::channel();
        self.0.pool.submit(Work::Peek(self.span(block, 1), answer));
        self.clone().outlast(answered)
    }

    /// Reads each block in turn, on the caller's thread and in no order with requests. A block of
    /// zeros comes as `None`, and is not read if it is a hole.
    pub fn scan(&self) -> impl Iterator<Item = Result<Option<Bytes>, Error>> {
        (0..self.blocks()).map(|block| {
            match store::read_unless_hole(&*self.0.store, self.span(block, 1)) {
                Ok(data) => Ok(data.filter(|data| !is_zeros(data))),
                Err(cause) => Err(Error { path: self.path().into(), problem: cause.into() }),
            }
        })
    }

    /// Whether the guest would read only zeros. It [scans](Self::scan).
    pub fn is_blank(&self) -> Result<bool, Error> {
        Ok(self.scan().find_map(Result::transpose).transpose()?.is_none())
    }

    /// Whether the guest would read the same from both, whatever their formats. It scans.
    pub fn equals(&self, other: &Self) -> Result<bool, Error> {
        for (ours, theirs) in self.scan().zip(other.scan()) {
            if ours? != theirs? {
                return Ok(false);
            }
        }
        Ok(self.bytes() == other.bytes())
    }

    /// Whether the guest's writes go to an external data file, and not to [`Self::path`].
    pub fn has_data_file(&self) -> bool {
        self.0.store.has_data_file()
    }

    fn span(&self, first: u64, count: u64) -> Range<u64> {
        let offset = |block: u64| block.saturating_mul(BLOCK_BYTES).min(self.bytes());
        offset(first)..offset(first.saturating_add(count))
    }

    async fn outlast<T>(self, answered: oneshot::Receiver<T>) -> T {
        answered.await.expect("nothing is abandoned while a clone of the disk lives")
    }
}
