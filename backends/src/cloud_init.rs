//! Builds the disk from which cloud-init's NoCloud source takes a guest's configuration.
//!
//! The disk depends only on the files' contents: it holds no time and nothing random.

use std::fs::File;
use std::io::{self, Cursor, Read, Write};
use std::path::{Path, PathBuf};

use bytes::Bytes;
use fatfs::{FatType, FileSystem, FormatVolumeOptions, FsOptions};
use twox_hash::XxHash3_64;

use crate::text;

/// For all files together. The disk must fit in one frame of the protocol.
pub const MAX_FILE_BYTES: usize = 1 << 20;
/// Holds the file system's own tables, and the unused end of each file's last cluster.
const SPARE_BYTES: usize = 256 << 10;
const LABEL: [u8; 11] = *b"CIDATA     ";
const VOLUME_ID: u32 = 0xc1da_7a00;

/// cloud-init ignores user data that begins with none of these, in any case of letters.
const KINDS: [&str; 9] = [
    "#cloud-config",
    "#!",
    "#include",
    "#cloud-boothook",
    "#part-handler",
    "## template:",
    "content-type:",
    "mime-version:",
    "from ",
];
const GZIP: &[u8] = b"\x1f\x8b";

/// A network card's address may be new after a cold start, and cloud-init configures it by that.
const DEFAULT_VENDOR_DATA: &str = "#cloud-config\nupdates:\n  network:\n    when: [boot]\n";

#[derive(Debug, thiserror::Error)]
#[error("the cloud-init file {path} {problem}")]
pub struct Error {
    pub path: PathBuf,
    pub problem: Problem,
}

#[derive(Debug, thiserror::Error)]
pub enum Problem {
    #[error("cannot be read: {0}; give --cloud-init a file, or a folder that holds user-data")]
    Unreadable(#[from] io::Error),
    #[error("brings the data to over 1 MiB; let the guest download large files, or use gzip")]
    TooLarge,
    #[error("is not UTF-8 in line {0}; save it as UTF-8")]
    NotUtf8(usize),
    #[error(
        "begins with {0:?}, so cloud-init would ignore it; make its first line `#cloud-config`, \
         or `#!/bin/sh` for a script"
    )]
    UnknownKind(String),
}

/// `path` is the user data, or a folder with `user-data` and optionally `meta-data`,
/// `network-config` and `vendor-data`.
pub fn seed(path: &Path) -> Result<Bytes, Error> {
    let mut room = MAX_FILE_BYTES;
    let mut load = |path: PathBuf, tidy: fn(Vec<u8>) -> Result<Vec<u8>, Problem>| {
        read(&path, &mut room).and_then(tidy).map_err(|problem| Error { path, problem })
    };
    let is_folder = path.is_dir();
    let user_data = load(if is_folder { path.join("user-data") } else { path.into() }, payload)?;
    let mut optional = |name, tidy: fn(Vec<u8>) -> Result<Vec<u8>, Problem>| {
        let file = Some(path.join(name)).filter(|it| is_folder && it.symlink_metadata().is_ok());
        file.map(|file| load(file, tidy)).transpose()
    };
    let meta_data = optional("meta-data", plain_text)?;
    let network_config = optional("network-config", plain_text)?;
    let vendor_data = optional("vendor-data", payload)?.unwrap_or(DEFAULT_VENDOR_DATA.into());

    // New data makes a new instance, so that cloud-init applies it. Spaces at the ends of lines and
    // blank lines, which editors change by themselves, do not.
    let meta_data = meta_data.filter(|text| !text.trim_ascii().is_empty()).unwrap_or_else(|| {
        let files = [&user_data, network_config.as_deref().unwrap_or_default()];
        let lines = files.iter().flat_map(|file| file.split(|&byte| byte == b'\n'));
        let lines: Vec<_> = lines.map(<[u8]>::trim_ascii_end).filter(|it| !it.is_empty()).collect();
        let id = XxHash3_64::oneshot(&lines.join(&b'\n'));
        format!("instance-id: understudy-{id:016x}\n").into()
    });
    let mut files =
        vec![("user-data", user_data), ("meta-data", meta_data), ("vendor-data", vendor_data)];
    files.extend(network_config.map(|text| ("network-config", text)));
    volume(&files).map_err(|cause| Error { path: path.into(), problem: cause.into() })
}

fn read(path: &Path, room: &mut usize) -> Result<Vec<u8>, Problem> {
    let mut bytes = Vec::new();
    File::open(path)?.take(*room as u64 + 1).read_to_end(&mut bytes)?;
    *room = room.checked_sub(bytes.len()).ok_or(Problem::TooLarge)?;
    Ok(bytes)
}

fn plain_text(bytes: Vec<u8>) -> Result<Vec<u8>, Problem> {
    let text = text::decode(&bytes);
    match text.lines().position(|line| line.contains(char::REPLACEMENT_CHARACTER)) {
        Some(index) if str::from_utf8(&bytes).is_err() => Err(Problem::NotUtf8(index + 1)),
        _ => Ok(text.into()),
    }
}

/// User data or vendor data.
fn payload(bytes: Vec<u8>) -> Result<Vec<u8>, Problem> {
    // A script may carry an archive after its last line.
    let is_binary_script = bytes.starts_with(b"#!") && bytes.contains(&0);
    if bytes.starts_with(GZIP) || is_binary_script {
        return Ok(bytes);
    }
    // The kernel runs no script that begins with a blank line.
    let text = plain_text(bytes)?.trim_ascii_start().to_vec();
    let begins = |kind: &&str| {
        text.get(..kind.len()).is_some_and(|it| it.eq_ignore_ascii_case(kind.as_bytes()))
    };
    if text.is_empty() || KINDS.iter().any(begins) {
        return Ok(text);
    }
    let line = String::from_utf8_lossy(&text).chars().take_while(|&c| c != '\n').take(40).collect();
    Err(Problem::UnknownKind(line))
}

fn volume(files: &[(&str, Vec<u8>)]) -> io::Result<Bytes> {
    let bytes = files.iter().map(|(_, data)| data.len()).sum::<usize>() + SPARE_BYTES;
    let mut disk = Cursor::new(vec![0; bytes.next_multiple_of(SPARE_BYTES)]);
    let options = FormatVolumeOptions::new().fat_type(FatType::Fat12);
    fatfs::format_volume(&mut disk, options.volume_id(VOLUME_ID).volume_label(LABEL))?;
    disk.set_position(0);
    let file_system = FileSystem::new(&mut disk, FsOptions::new())?;
    for (name, data) in files {
        let mut file = file_system.root_dir().create_file(name)?;
        file.write_all(data)?;
        file.flush()?;
    }
    file_system.unmount()?;
    Ok(disk.into_inner().into())
}
