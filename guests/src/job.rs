//! What the built-in guest is asked to do, and the same work done on the host.

use std::fs::File;
use std::io::{self, Read, Write};
use std::path::Path;
use std::str::FromStr;
use std::time::{Duration, Instant};
use std::{fmt, fs};

use crate::disk::{DISK_BYTES, FileDisk, MemoryDisk};
use crate::{Report, host};

/// In the order of `enum workload` in `workload.h`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Workload {
    /// Calls, branches, strings and structures.
    Cpu,
    /// Random 8 KiB reads.
    Read,
    /// Random 8 KiB writes, with a flush after every 16.
    Write,
    /// The instructions at which an epoch is hardest to end exactly. It enters ring 3.
    Landing,
}

impl Workload {
    pub const ALL: [Self; 4] = [Self::Cpu, Self::Read, Self::Write, Self::Landing];

    pub fn name(self) -> &'static str {
        match self {
            Self::Cpu => "cpu",
            Self::Read => "read",
            Self::Write => "write",
            Self::Landing => "landing",
        }
    }

    pub fn uses_disk(self) -> bool {
        matches!(self, Self::Read | Self::Write)
    }
}

impl fmt::Display for Workload {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("there is no workload named {0:?}; use cpu, read, write or landing")]
pub struct UnknownWorkload(String);

impl FromStr for Workload {
    type Err = UnknownWorkload;

    fn from_str(name: &str) -> Result<Self, Self::Err> {
        let found = Self::ALL.into_iter().find(|workload| workload.name() == name);
        found.ok_or_else(|| UnknownWorkload(name.to_owned()))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Job {
    pub workload: Workload,
    /// For the disk workloads, the number of blocks read or written.
    pub rounds: u64,
    pub seed: u64,
}

/// What a correct run of a job shows, on any engine and through any takeover.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Expected {
    /// All of the console before the report line.
    pub progress: String,
    pub checksum: u64,
}

impl Default for Job {
    /// What the guest runs when its command line is empty.
    fn default() -> Self {
        Self { workload: Workload::Cpu, rounds: 200, seed: 1 }
    }
}

impl Job {
    pub fn cmdline(&self) -> String {
        format!("workload={} rounds={} seed={}", self.workload, self.rounds, self.seed)
    }

    /// Creates or overwrites the disk that the job starts from. Every run of a write job needs it
    /// afresh, or [`Job::check_disk`] could not tell a lost write.
    pub fn prepare_disk(&self, path: &Path) -> io::Result<()> {
        let mut file = File::create(path)?;
        file.write_all(MemoryDisk::new(self.seed).bytes())?;
        file.sync_all()
    }

    /// Whether the disk holds, to the byte, what a whole run of the job leaves on it.
    pub fn check_disk(&self, path: &Path) -> io::Result<bool> {
        if fs::metadata(path)?.len() != DISK_BYTES {
            return Ok(false);
        }
        let mut actual = Vec::new();
        File::open(path)?.take(DISK_BYTES).read_to_end(&mut actual)?;
        let mut model = MemoryDisk::new(self.seed);
        if self.workload == Workload::Write {
            host::run(self, Some(&mut model));
        }
        Ok(actual == model.bytes())
    }

    /// Works the job out on the host, with a disk in memory.
    pub fn expected(&self) -> Expected {
        let outcome = if self.workload.uses_disk() {
            host::run(self, Some(&mut MemoryDisk::new(self.seed)))
        } else {
            host::run(self, None)
        };
        assert!(outcome.ok, "the workload failed its own checks: {}", outcome.console);
        Expected { progress: outcome.console, checksum: outcome.checksum }
    }

    /// Runs the guest's own C code directly on the host. Like the monitor on a shared disk, it
    /// bypasses the host's cache; each request takes `delay` longer. The landing workload has no
    /// privileges here, so it gives the right checksum but no comparable time.
    pub fn run_on_host(&self, disk: Option<&Path>, delay: Duration) -> io::Result<Report> {
        let mut disk = match (self.workload.uses_disk(), disk) {
            (false, _) => None,
            (true, Some(path)) => Some(FileDisk::open(path, delay)?),
            (true, None) => {
                let message = format!("the {} workload needs a disk", self.workload);
                return Err(io::Error::new(io::ErrorKind::InvalidInput, message));
            }
        };
        let started = Instant::now();
        let outcome = host::run(self, disk.as_mut().map(|disk| disk as _));
        let nanos = u64::try_from(started.elapsed().as_nanos()).unwrap_or(u64::MAX);
        match outcome.disk_error {
            Some(error) => Err(error),
            None => Ok(Report { ok: outcome.ok, checksum: outcome.checksum, retries: 0, nanos }),
        }
    }
}
