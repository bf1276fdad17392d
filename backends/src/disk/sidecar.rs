//! The file beside a mirrored disk that says which copy it is.
//!
//! The arbiter lists current copies by id, so an id must not travel with `cp` or `rsync`, nor pass
//! to another file that takes the disk's name. The sidecar therefore also describes the very file
//! that it was made for, and any other file gets a new id. Overwriting a disk in place keeps its
//! inode and is not noticed: remove the sidecar after doing that.

use std::fs::{self, File};
use std::io::{self, Seek, SeekFrom};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::UNIX_EPOCH;

use proto::cluster::CopyId;
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64;

use super::{Error, Problem};
use crate::host;

const VERSION: u32 = 1;
const SUFFIX: &str = ".understudy";
const MAX_BYTES: usize = 4096;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Sidecar {
    pub id: CopyId,
    pub origin: Origin,
    pub path: PathBuf,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Origin {
    /// The disk had this id already.
    Known,
    /// It had no sidecar.
    New,
    /// Its sidecar was made for another file, so it was given a new id.
    Replaced,
}

#[derive(Serialize, Deserialize)]
struct Stored {
    version: u32,
    copy: CopyId,
    file: Fingerprint,
}

/// Leaves out the device number, which can change with a reboot.
#[derive(PartialEq, Serialize, Deserialize)]
struct Fingerprint {
    host: Option<u64>,
    bytes: u64,
    inode: Option<u64>,
    /// Seconds and nanoseconds. Inode numbers are used again at once; times of birth are not.
    born: Option<(u64, u32)>,
}

impl Sidecar {
    /// Call it with the disk open, whose lock keeps other machines from doing the same.
    pub fn load_or_create(disk: impl AsRef<Path>) -> Result<Self, Error> {
        let disk = disk.as_ref();
        load_or_create(disk).map_err(|problem| Error { path: disk.into(), problem })
    }
}

fn load_or_create(disk: &Path) -> Result<Sidecar, Problem> {
    let file = fingerprint(disk)?;
    let path = locate(disk)?;
    let origin = match load(&path)? {
        Some(stored) if stored.file == file => {
            return Ok(Sidecar { id: stored.copy, origin: Origin::Known, path });
        }
        Some(_) => Origin::Replaced,
        None => Origin::New,
    };
    let id = CopyId(host::random());
    match store(&path, &Stored { version: VERSION, copy: id, file }) {
        Ok(()) => Ok(Sidecar { id, origin, path }),
        Err(cause) => Err(Problem::SidecarIo(path, cause)),
    }
}

fn fingerprint(disk: &Path) -> io::Result<Fingerprint> {
    let mut file = File::open(disk)?;
    // A device node is made anew at each boot.
    let metadata = Some(file.metadata()?).filter(fs::Metadata::is_file);
    let born =
        metadata.as_ref().and_then(|file| file.created().ok()?.duration_since(UNIX_EPOCH).ok());
    Ok(Fingerprint {
        host: host::machine_id().map(|id| xxh3_64(id.as_bytes())),
        bytes: file.seek(SeekFrom::End(0))?,
        inode: metadata.map(|file| file.ino()),
        born: born.map(|age| (age.as_secs(), age.subsec_nanos())),
    })
}

/// Beside the file itself, by whatever link it was named; but beside the link to a device.
fn locate(disk: &Path) -> Result<PathBuf, Problem> {
    let is_file = disk.is_file();
    let path = if is_file { disk.canonicalize()? } else { std::path::absolute(disk)? };
    if !is_file && path.starts_with("/dev") {
        return Err(Problem::NoPlaceForSidecar);
    }
    let mut name = path.into_os_string();
    name.push(SUFFIX);
    Ok(name.into())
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
    let draft = path.with_added_extension(format!("{:016x}", host::random()));
    host::write_draft(&draft, &serde_json::to_vec_pretty(stored)?)?;
    fs::rename(&draft, path)?;
    path.parent().map_or(Ok(()), host::sync_folder)
}
