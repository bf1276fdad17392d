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

use proto::cluster::{CopyId, MirrorId};
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64;

use super::{Error, Problem};
use crate::host;

const VERSION: u32 = 1;
const SUFFIX: &str = ".understudy";
const MAX_BYTES: usize = 4096;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Sidecar {
    /// `None` if the sidecar was made for another file.
    pub copy: Option<CopyId>,
    pub mirror: MirrorId,
}

#[derive(Serialize, Deserialize)]
struct Stored {
    version: u32,
    copy: CopyId,
    mirror: MirrorId,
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
    pub fn read(disk: &Path) -> Result<Option<Self>, Error> {
        read(disk).map_err(|problem| Error { path: disk.into(), problem })
    }

    /// For a new primary, whose file becomes the first copy of a new disk unless it is a copy
    /// already. Call this and `claim` with the disk open, whose lock keeps other machines out.
    pub fn originate(disk: &Path) -> Result<(CopyId, MirrorId), Error> {
        originate(disk).map_err(|problem| Error { path: disk.into(), problem })
    }

    /// For a joiner, whose file becomes a copy of `mirror` unless it belongs to another disk.
    pub fn claim(disk: &Path, mirror: MirrorId) -> Result<CopyId, Error> {
        claim(disk, mirror).map_err(|problem| Error { path: disk.into(), problem })
    }
}

fn read(disk: &Path) -> Result<Option<Sidecar>, Problem> {
    let Some(Stored { copy, mirror, file, .. }) = load(&locate(disk)?)? else { return Ok(None) };
    Ok(Some(Sidecar { copy: (file == fingerprint(disk)?).then_some(copy), mirror }))
}

fn claim(disk: &Path, mirror: MirrorId) -> Result<CopyId, Problem> {
    match read(disk)? {
        Some(found) if found.mirror != mirror => Err(Problem::OtherMirror(locate(disk)?)),
        Some(Sidecar { copy: Some(copy), .. }) => Ok(copy),
        _ => create(disk, mirror),
    }
}

fn originate(disk: &Path) -> Result<(CopyId, MirrorId), Problem> {
    if let Some(Sidecar { copy: Some(copy), mirror }) = read(disk)? {
        return Ok((copy, mirror));
    }
    let mirror = MirrorId(host::random());
    Ok((create(disk, mirror)?, mirror))
}

fn create(disk: &Path, mirror: MirrorId) -> Result<CopyId, Problem> {
    let path = locate(disk)?;
    let (copy, file) = (CopyId(host::random()), fingerprint(disk)?);
    let stored = store(&path, &Stored { version: VERSION, copy, mirror, file });
    stored.map(|()| copy).map_err(|cause| Problem::SidecarIo(path, cause))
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
