//! Disks that work: what opens, who may open it, and in what order requests take effect.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use proto::io::{DiskOp, DiskResult};
use tempfile::TempDir;
use twox_hash::XxHash3_128;
use understudy_backends::disk::{BLOCK_BYTES, Disk, Durability, Options, Problem};

use crate::support::PATIENCE;

pub const DURABILITIES: [Durability; 2] = [Durability::Shared, Durability::Cached];

pub fn image(bytes: u64) -> (TempDir, PathBuf) {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("disk.img");
    File::create(&path).unwrap().set_len(bytes).unwrap();
    (folder, path)
}

pub fn open(path: &Path, durability: Durability, volatile_cache: bool) -> Disk {
    Disk::open(path, Options { durability, volatile_cache, ..Options::default() }).unwrap()
}

pub fn write(offset: u64, length: usize, byte: u8) -> DiskOp {
    DiskOp::Write { offset, data: vec![byte; length].into() }
}

pub fn contents(disk: &Disk) -> Vec<u8> {
    let zeros = || vec![0; BLOCK_BYTES as usize].into();
    let blocks = disk.scan().flat_map(|block| block.unwrap().unwrap_or_else(zeros));
    blocks.take(disk.bytes() as usize).collect()
}

/// Submits overlapping requests without waiting, and expects the results of running them in turn
/// on `model`, which is what the disk holds. Returns what it holds afterwards, all flushed.
pub async fn follows_the_model(disk: &Disk, mut model: Vec<u8>, requests: usize) -> Vec<u8> {
    let (mut rng, mut pending) = (fastrand::Rng::with_seed(model.len() as u64), Vec::new());
    let can_grow = disk.check_growth(disk.bytes() + BLOCK_BYTES).await.is_ok();
    for index in 0..requests {
        if can_grow && index == requests / 2 {
            model.resize(model.len() + 70_656, 0);
            let grown = disk.submit(DiskOp::Grow { bytes: model.len() as u64 });
            pending.push((grown, DiskResult::Done));
        }
        let unit = rng.choice([512, 4096, 4096, 32768]).unwrap();
        let start = rng.usize(..model.len().div_ceil(unit)) * unit;
        let end = model.len().min(start + rng.usize(1..=6) * unit);
        let (offset, length, bytes) = (start as u64, (end - start) as u64, &mut model[start..end]);
        let op = match rng.u8(..16) {
            0 => DiskOp::Flush,
            1 | 2 => DiskOp::Discard { offset, length },
            3 => DiskOp::WriteZeroes { offset, length, unmap: rng.bool() },
            4..10 => write(offset, bytes.len(), rng.u8(..)),
            _ => DiskOp::Read { offset, length: length as u32 },
        };
        let mut expected = DiskResult::Done;
        match &op {
            DiskOp::Read { .. } => expected = DiskResult::Data(bytes.to_vec().into()),
            DiskOp::Write { data, .. } => bytes.copy_from_slice(data),
            DiskOp::Discard { .. } | DiskOp::WriteZeroes { .. } => bytes.fill(0),
            DiskOp::Flush | DiskOp::Grow { .. } => {}
        }
        pending.push((disk.submit(op), expected));
    }
    let flushed = tokio::time::timeout(PATIENCE, disk.submit(DiskOp::Flush)).await;
    assert!(flushed.is_ok(), "{:?}", *disk.health().borrow());
    for (result, expected) in pending.into_iter().rev() {
        assert!(result.await == expected);
    }
    model
}

/// For a raw disk of zeros.
pub async fn behaves_like_one_request_at_a_time(disk: &Disk) {
    let expected = follows_the_model(disk, vec![0; disk.bytes() as usize], 400).await;
    assert!(fs::read(disk.path()).unwrap() == expected);
}

#[tokio::test]
async fn requests_take_effect_in_the_order_of_submission() {
    for durability in DURABILITIES {
        for volatile_cache in [false, true] {
            let (_folder, path) = image(1 << 18);
            behaves_like_one_request_at_a_time(&open(&path, durability, volatile_cache)).await;
        }
    }
}

#[tokio::test]
async fn a_host_that_dies_loses_only_what_it_may() {
    for (durability, unflushed) in [(Durability::Shared, 2), (Durability::Cached, 0)] {
        let (_folder, path) = image(1024);
        let disk = open(&path, durability, true);
        disk.submit(write(0, 512, 1)).await;
        disk.submit(DiskOp::Flush).await;
        disk.submit(write(512, 512, 2)).await;
        drop(disk);
        assert_eq!(fs::read(&path).unwrap(), [[1; 512], [unflushed; 512]].concat());
    }
}

#[tokio::test]
async fn bulk_writes_reach_the_storage_before_any_flush() {
    const MIB: usize = 1 << 20;
    let (_folder, path) = image(16 << 20);
    let disk = open(&path, Durability::Cached, true);
    for offset in (0..16 * MIB).step_by(MIB) {
        disk.submit(write(offset as u64, MIB, 7)).await;
    }
    let started = std::time::Instant::now();
    while fs::read(&path).unwrap().last() != Some(&7) {
        assert!(started.elapsed() < crate::support::PATIENCE, "nothing was synced");
        tokio::time::sleep(std::time::Duration::from_millis(10)).await;
    }
}

#[test]
fn what_is_no_raw_disk_is_refused_and_left_alone() {
    let (folder, path) = image(0);
    let problem = |path: &Path| Disk::open(path, Options::default()).err().unwrap().to_string();
    assert!(problem(&folder.path().join("absent")).contains("does not exist"));
    assert!(problem(folder.path()).contains("is a directory"));
    for (head, length, expected) in [
        (&b""[..], 0, "is empty"),
        (b"", 1000, "not a multiple of 512"),
        (b"QFI\xfb", 196_616, "format=qcow2"),
        (b"KDMV", 65_536, "VMDK"),
        (b"\xfd7zXZ\0", 1001, "xz"),
    ] {
        let mut content = head.to_vec();
        content.resize(length, 0);
        fs::write(&path, &content).unwrap();
        assert!(problem(&path).contains(expected), "{}", problem(&path));
        assert_eq!(fs::read(&path).unwrap(), content);
    }
    assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 1);
}

#[tokio::test]
async fn requests_outside_the_contract_touch_nothing() {
    let (_folder, path) = image(1024);
    let disk = open(&path, Durability::Shared, false);
    for op in [write(1024, 512, 1), write(1, 512, 1), write(0, 100, 1), write(!511, 1024, 1)] {
        assert_eq!(disk.submit(op).await, DiskResult::Uncertain);
    }
    let readonly = Disk::open(&path, Options { readonly: true, ..Options::default() }).unwrap();
    let discard = |length| DiskOp::Discard { offset: 0, length };
    assert_eq!(disk.submit(discard(1536)).await, DiskResult::Uncertain);
    for op in [write(0, 512, 1), discard(512), DiskOp::Grow { bytes: 2048 }] {
        assert_eq!(readonly.submit(op).await, DiskResult::Uncertain);
    }
    assert_eq!(readonly.submit(DiskOp::Flush).await, DiskResult::Done);
    assert_eq!(fs::read(&path).unwrap(), [0; 1024]);
}

#[test]
fn a_disk_belongs_to_one_machine_unless_all_only_read() {
    let (_folder, path) = image(512);
    let open =
        |machine, readonly| Disk::open(&path, Options { machine, readonly, ..Options::default() });
    let in_use = |machine, readonly| matches!(open(machine, readonly), Err(error) if matches!(error.problem, Problem::InUse));
    for ours in [0, 7, u64::MAX] {
        let (primary, backup) = (open(ours, false).unwrap(), open(ours, false).unwrap());
        drop(primary);
        assert!(in_use(ours ^ 1, false) && in_use(ours ^ 8, true));
        drop(backup);
    }
    let _readers = (open(1, true).unwrap(), open(2, true).unwrap());
    assert!(in_use(3, false));
}

#[tokio::test]
async fn the_next_writer_waits_for_the_last_one_to_drain() {
    let (_folder, path) = image(512);
    let delay = Duration::from_millis(40);
    let primary = Disk::open(&path, Options { delay, ..Options::default() }).unwrap();
    let backup = open(&path, Durability::Shared, false);
    primary.acquire_writer(PATIENCE).await.unwrap();
    let refused = backup.acquire_writer(Duration::from_millis(10)).await.unwrap_err();
    assert!(matches!(refused.problem, Problem::WriterBusy));

    let started = Instant::now();
    (1..=3).for_each(|byte| drop(primary.submit(write(0, 512, byte))));
    drop(primary.release_writer());
    backup.acquire_writer(PATIENCE).await.unwrap();
    assert!(started.elapsed() >= 3 * delay);
    assert_eq!(fs::read(&path).unwrap(), [3; 512]);
}

#[tokio::test]
async fn the_last_call_decides_who_holds_the_writers_lock() {
    let (_folder, path) = image(512);
    let delay = Duration::from_millis(40);
    let first = Disk::open(&path, Options { delay, ..Options::default() }).unwrap();
    let second = open(&path, Durability::Shared, false);
    let is_held = async || second.acquire_writer(Duration::ZERO).await.is_err();
    first.acquire_writer(PATIENCE).await.unwrap();
    for round in 0..20 {
        let written = (round == 0).then(|| first.submit(write(0, 512, 1)));
        let (released, acquired) = (first.release_writer(), first.acquire_writer(PATIENCE));
        acquired.await.unwrap();
        released.await;
        if let Some(written) = written {
            written.await;
        }
        assert!(is_held().await);
    }

    let (waiting, given_up) = (second.acquire_writer(PATIENCE), second.release_writer());
    assert!(matches!(waiting.await.unwrap_err().problem, Problem::Released));
    given_up.await;
    first.release_writer().await;
    assert!(!is_held().await);
}

#[tokio::test]
async fn hashes_depend_on_content_and_not_on_holes() {
    for durability in DURABILITIES {
        let (_folder, path) = image(4 * BLOCK_BYTES + 512);
        let disk = open(&path, durability, true);
        drop(disk.submit(write(0, 512, 0)));
        drop(disk.submit(write(3 * BLOCK_BYTES - 512, 512, 9)));
        let hash = async |first, count| -> Vec<_> {
            disk.hash_blocks(first, count).await.into_iter().map(Result::unwrap).collect()
        };
        let hashes = hash(0, u64::MAX).await;

        disk.submit(DiskOp::Flush).await;
        let content = fs::read(&path).unwrap();
        assert_eq!(
            hashes,
            Vec::from_iter(content.chunks(BLOCK_BYTES as usize).map(XxHash3_128::oneshot))
        );
        assert_eq!(hash(2, 2).await, hashes[2..4]);
        assert!(hash(disk.blocks(), 1).await.is_empty());
        assert_eq!(disk.read_block(4).await.unwrap(), content[4 * BLOCK_BYTES as usize..]);
    }
}
