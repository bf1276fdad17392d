//! Saves a running machine to a file, and starts one from it.

mod disk_copy;
mod pending;
mod save;

use std::io;
use std::path::Path;

use backends::disk::BLOCK_BYTES;
use bytes::Bytes;
use proto::spec::Model;
use twox_hash::XxHash3_128;

pub(crate) use self::save::{Outcome, Saver, Source};
use crate::Error;
use crate::storage::Storage;
use crate::vcpu::Blueprint;

/// Hashes what the guest reads from a disk of `bytes`. A block of zeros comes as `None`.
fn digest_disk(
    blocks: impl Iterator<Item = io::Result<Option<Bytes>>>,
    bytes: u64,
    model: Model,
) -> io::Result<u128> {
    let (mut hasher, zeros) = (XxHash3_128::new(), vec![0; BLOCK_BYTES as usize]);
    for (offset, block) in (0..).step_by(BLOCK_BYTES as usize).zip(blocks) {
        match (block?, model) {
            // Model 1 hashes every byte. Later ones skip zeros, so that holes cost no time.
            (None, Model::V1) => hasher.write(&zeros[..BLOCK_BYTES.min(bytes - offset) as usize]),
            (None, _) => {}
            (Some(data), _) => {
                if model > Model::V1 {
                    hasher.write(&offset.to_le_bytes());
                }
                hasher.write(&data);
            }
        }
    }
    Ok(hasher.finish_128())
}

fn scan(disk: &backends::disk::Disk) -> impl Iterator<Item = io::Result<Option<Bytes>>> {
    disk.scan().map(|block| block.map_err(io::Error::other))
}

/// Reads a snapshot, and checks that the disks in `storage` hold what its machine's disks held.
pub(crate) fn load(path: &Path, storage: &Storage) -> Result<Blueprint, Error> {
    let (blueprint, digests) = archive::read_snapshot(path)?;
    let (expected, model) = (blueprint.description.file_disks(), blueprint.description.spec.model);
    let path = path.display();
    if storage.configs.len() != expected.len() {
        let (had, given) = (expected.len(), storage.configs.len());
        return Err(Error::input(format!(
            "the machine in {path} has {had} disks, and {given} are given; give each with --disk"
        )));
    }
    for (index, (((config, disk), spec), digest)) in
        storage.files().zip(expected).zip(digests).enumerate()
    {
        let name = disk.path().display();
        if (config.bus, config.readonly) != (spec.bus, spec.readonly) {
            return Err(Error::input(format!(
                "{name} must have the bus and the readonly setting that disk {index} of {path} had"
            )));
        }
        if disk.bytes() != spec.bytes
            || digest_disk(scan(disk), disk.bytes(), model).map_err(Error::input)? != digest
        {
            return Err(Error::input(format!(
                "{name} does not match the snapshot {path}: it is another disk, or has changed \
                 since; give the disk as it was then ({path}.disk{index}, if the machine ran on)"
            )));
        }
    }
    Ok(blueprint.into())
}
