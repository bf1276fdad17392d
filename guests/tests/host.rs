//! The workloads on the host, and the checks by which other tests judge the guest.

use std::fs::{self, OpenOptions};
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::time::Duration;

use tempfile::TempDir;
use understudy_guests::{DISK_BYTES, Job, Workload};

fn job(workload: Workload) -> Job {
    Job { workload, rounds: 45, seed: 7 }
}

fn fresh_disk(job: &Job) -> (TempDir, PathBuf) {
    let folder = TempDir::new().unwrap();
    let path = folder.path().join("disk.img");
    job.prepare_disk(&path).unwrap();
    (folder, path)
}

#[test]
fn every_workload_passes_on_a_file_as_on_the_model() {
    for job in Workload::ALL.map(job) {
        let (_folder, disk) = fresh_disk(&job);
        let report = job.run_on_host(Some(&disk), Duration::ZERO).unwrap();
        assert!(report.ok, "{job:?}");
        assert_eq!(report.checksum, job.expected().checksum, "{job:?}");
        assert!(job.check_disk(&disk).unwrap(), "{job:?}");
    }
}

#[test]
fn the_checksum_depends_on_the_seed_and_on_every_round() {
    for job in Workload::ALL.map(job) {
        let checksum = job.expected().checksum;
        assert_ne!(Job { seed: 8, ..job }.expected().checksum, checksum);
        assert_ne!(Job { rounds: 44, ..job }.expected().checksum, checksum);
    }
}

#[test]
fn progress_ends_at_the_last_round_within_twenty_lines() {
    for rounds in [1, 19, 20, 21, 1000, 300_001] {
        let expected = Job { rounds, ..Job::default() }.expected();
        let last = format!("cpu {rounds}/{rounds} {:016x}\r\n", expected.checksum);
        assert!(expected.progress.ends_with(&last), "{}", expected.progress);
        assert!(expected.progress.lines().count() <= 20);
    }
}

#[test]
fn a_lost_write_fails_the_disk_check() {
    let job = job(Workload::Write);
    let (_folder, disk) = fresh_disk(&job);
    Job { rounds: job.rounds - 1, ..job }.run_on_host(Some(&disk), Duration::ZERO).unwrap();
    assert!(!job.check_disk(&disk).unwrap());
}

#[test]
fn one_wrong_byte_in_each_block_fails_the_read_workload() {
    let job = job(Workload::Read);
    let (_folder, disk) = fresh_disk(&job);
    let mut bytes = fs::read(&disk).unwrap();
    bytes.chunks_mut(8192).for_each(|block| block[5000] ^= 1);
    OpenOptions::new().write(true).open(&disk).unwrap().write_all_at(&bytes, 0).unwrap();
    assert_eq!(bytes.len() as u64, DISK_BYTES);
    assert!(!job.run_on_host(Some(&disk), Duration::ZERO).unwrap().ok);
}

#[test]
fn a_missing_or_short_disk_is_an_error() {
    let job = job(Workload::Read);
    assert!(job.run_on_host(None, Duration::ZERO).is_err());
    let (_folder, disk) = fresh_disk(&job);
    fs::write(&disk, []).unwrap();
    assert!(job.run_on_host(Some(&disk), Duration::ZERO).is_err());
    assert!(!job.check_disk(&disk).unwrap());
}

#[test]
fn the_delay_is_added_to_every_request() {
    let job = job(Workload::Read);
    let (_folder, disk) = fresh_disk(&job);
    let report = job.run_on_host(Some(&disk), Duration::from_millis(1)).unwrap();
    assert!(report.nanos >= job.rounds * 1_000_000);
}

#[test]
fn workloads_are_parsed_from_their_names() {
    for workload in Workload::ALL {
        assert_eq!(workload.to_string().parse(), Ok(workload));
    }
    assert!("dhrystone".parse::<Workload>().is_err());
}
