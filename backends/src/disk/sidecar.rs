//! The file beside a mirrored disk that says which copy it is, and of which disk.
//!
//! The arbiter lists current copies by id, so an id must not travel with `cp` or `rsync`, nor pass
//! to another file that takes the disk's name. The sidecar therefore also describes the very file
//! that it was made for. Overwriting a disk in place keeps its inode and is not noticed.

use std::fs::{self, File};
use std::io::{self, Seek, SeekFrom};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::UNIX_EPOCH;

use proto::sidecar::{Found, Sidecar};
use serde::{Deserialize, Serialize};
use twox_hash::XxHash3_64;

use super::{Error, Problem};
use crate::host;

const VERSION: u32 = 1;
const SUFFIX: &str = "understudy";
const MAX_BYTES: usize = 4096;

/// The place of a disk's sidecar. It stays bound to the file that had the disk's name when it was
/// located, so a file that replaces the disk later never inherits what is written here.
#[derive(Clone, Debug)]
pub struct SidecarFile {
    disk: PathBuf,
    path: PathBuf,
    file: Fingerprint,
}

#[derive(Serialize, Deserialize)]
struct Stored {
    version: u32,
    #[serde(flatten)]
    sidecar: Sidecar,
    file: Fingerprint,
}

/// Leaves out the device number, which can change with a reboot.
#[derive(Clone, Debug, Serialize, Deserialize)]
struct Fingerprint {
    host: Option<u64>,
    bytes: u64,
    inode: Option<u64>,
    /// Seconds and nanoseconds. Inode numbers are used again at once; times of birth are not.
    born: Option<(u64, u32)>,
}

impl Fingerprint {
    /// A qcow2 file grows as it is written, and any disk grows in a resize. None shrinks.
    fn may_have_become(&self, now: &Self) -> bool {
        (self.host, self.inode, self.born) == (now.host, now.inode, now.born)
            && self.bytes <= now.bytes
    }
}

impl SidecarFile {
    pub fn locate(disk: &Path) -> Result<Self, Error> {
        let locate = || {
            let path = lasting_path(disk)?.with_added_extension(SUFFIX);
            Ok(Self { disk: disk.into(), path, file: fingerprint(disk)? })
        };
        locate().map_err(|problem| Error { path: disk.into(), problem })
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn read(&self) -> Result<Found, Error> {
        Ok(match load(&self.path).map_err(|problem| self.error(problem))? {
            None => Found::Nothing,
            Some(stored) if stored.file.may_have_become(&self.file) => Found::Own(stored.sidecar),
            Some(stored) => Found::Foreign(stored.sidecar),
        })
    }

    /// Replaces the sidecar atomically and durably. Call it with the disk open, whose lock keeps
    /// other machines out.
    pub fn write(&self, sidecar: &Sidecar) -> Result<(), Error> {
        let stored = Stored { version: VERSION, sidecar: sidecar.clone(), file: self.file.clone() };
        store(&self.path, &stored)
            .map_err(|cause| self.error(Problem::SidecarIo(self.path.clone(), cause)))
    }

    fn error(&self, problem: Problem) -> Error {
        Error { path: self.disk.clone(), problem }
    }
}

fn fingerprint(disk: &Path) -> io::Result<Fingerprint> {
    let mut file = File::open(disk)?;
    // A device node is made anew at each boot.
    let metadata = Some(file.metadata()?).filter(fs::Metadata::is_file);
    let born =
        metadata.as_ref().and_then(|file| file.created().ok()?.duration_since(UNIX_EPOCH).ok());
    Ok(Fingerprint {
        host: host::machine_id().map(|id| XxHash3_64::oneshot(id.as_bytes())),
        bytes: file.seek(SeekFrom::End(0))?,
        inode: metadata.map(|file| file.ino()),
        born: born.map(|age| (age.as_secs(), age.subsec_nanos())),
    })
}

/// The path beside which a disk's companions are kept: a file's own, by whatever link it was
/// named, and for a device that of the link.
pub(super) fn lasting_path(disk: &Path) -> Result<PathBuf, Problem> {
    let is_file = disk.is_file();
    let path = if is_file { disk.canonicalize()? } else { std::path::absolute(disk)? };
    if !is_file && path.starts_with("/dev") {
        return Err(Problem::NoPlaceForSidecar);
    }
    Ok(path)
}

fn load(path: &Path) -> Result<Option<Stored>, Problem> {
    let bytes = match host::read_limited(path, MAX_BYTES) {
        Ok(bytes) => bytes,
        Err(cause) if cause.kind() == io::ErrorKind::NotFound => return Ok(None),
        Err(cause) => return Err(Problem::SidecarIo(path.into(), cause)),
    };
    let damaged = |_| Problem::SidecarDamaged(path.into());
    if host::json_version(&bytes).map_err(damaged)? > VERSION {
        return Err(Problem::SidecarNewer(path.into()));
    }
    serde_json::from_slice(&bytes).map(Some).map_err(damaged)
}

fn store(path: &Path, stored: &Stored) -> io::Result<()> {
    host::replace(path, &serde_json::to_vec_pretty(stored)?)
}
