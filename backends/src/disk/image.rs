//! Opens a disk image, and refuses whatever is not one.

use std::fs::{self, File, OpenOptions};
use std::io::{self, Seek, SeekFrom};
use std::os::unix::fs::{FileExt, FileTypeExt};
use std::path::Path;

use proto::spec::SECTOR_BYTES;

use super::Problem;

/// The name of each container format, and the offset and bytes of its magic.
const CONTAINERS: [(&str, usize, &[u8]); 9] = [
    ("qcow2", 0, b"QFI\xfb"),
    ("QED", 0, b"QED\0"),
    ("VMDK", 0, b"KDMV"),
    ("VMDK", 0, b"# Disk DescriptorFile"),
    ("VHDX", 0, b"vhdxfile"),
    ("VHD", 0, b"conectix"),
    ("VDI", 64, b"\x7f\x10\xda\xbe"),
    ("Parallels", 0, b"WithoutFreeSpace"),
    ("Parallels", 0, b"WithouFreSpacExt"),
];
const COMPRESSORS: [(&str, &[u8]); 3] =
    [("gzip", b"\x1f\x8b\x08"), ("xz", b"\xfd7zXZ\0"), ("zstd", b"\x28\xb5\x2f\xfd")];

/// The open image and its size. One that is known to be `raw` may begin with anything.
pub fn open(path: &Path, readonly: bool, raw: bool) -> Result<(File, u64), Problem> {
    // Before opening it, since opening a pipe would block.
    let kind = match fs::metadata(path) {
        Err(cause) if cause.kind() == io::ErrorKind::NotFound => return Err(Problem::Missing),
        other => other?.file_type(),
    };
    if kind.is_dir() {
        return Err(Problem::WrongKind("a directory"));
    }
    if !kind.is_file() && !kind.is_block_device() {
        return Err(Problem::WrongKind("a pipe, a socket or a character device"));
    }
    let mut file = match OpenOptions::new().read(true).write(!readonly).open(path) {
        Err(cause) if !readonly && File::open(path).is_ok() => {
            return Err(Problem::NotWritable(cause));
        }
        other => other?,
    };
    // A block device's metadata has no size.
    let bytes = file.seek(SeekFrom::End(0))?;
    let mut head = vec![0; bytes.min(SECTOR_BYTES) as usize];
    file.read_exact_at(&mut head, 0)?;
    check(if raw { &[] } else { &head }, bytes)?;
    Ok((file, bytes))
}

fn check(head: &[u8], bytes: u64) -> Result<(), Problem> {
    let has = |offset: usize, magic| head.get(offset..).is_some_and(|rest| rest.starts_with(magic));
    if let Some((name, ..)) = CONTAINERS.iter().find(|(_, offset, magic)| has(*offset, *magic)) {
        return Err(Problem::NotRaw(name));
    }
    if bytes == 0 {
        return Err(Problem::Empty);
    }
    if bytes.is_multiple_of(SECTOR_BYTES) {
        // A guest may well have written an archive straight to its disk.
        return Ok(());
    }
    match COMPRESSORS.iter().find(|(_, magic)| has(0, magic)) {
        Some((name, _)) => Err(Problem::Compressed(name)),
        None => Err(Problem::Ragged(bytes)),
    }
}
