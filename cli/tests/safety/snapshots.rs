//! Saving a machine, and starting from the file.

use std::fs;
use std::os::unix::fs::{FileExt, PermissionsExt};

use guests::{Job, Report, Workload};

use crate::support::{ENDLESS, PATIENT, Place, eventually, text};

const JOB: Job = Job { workload: Workload::Write, rounds: 40, seed: 3 };
/// Slow enough to be caught in the middle.
const SLOWLY: &str = "--workload write --rounds 40 --seed 3 --disk disk --disk-delay 300ms";

/// The job's disk ends up right, and its console shows what it had not shown before.
fn finish_job(place: &Place, line: &str, disk: &str) -> String {
    let console = text(&place.succeed(line).stdout);
    assert_eq!(Report::parse(&console).unwrap().checksum, JOB.expected().checksum);
    assert!(JOB.check_disk(&place.path(disk)).unwrap());
    console
}

fn await_progress(place: &Place) {
    eventually("progress", || place.read("console").contains("write 2/40").then_some(()));
}

#[test]
fn a_stopped_machine_goes_on_where_it_was_and_only_once() {
    let place = Place::new();
    JOB.prepare_disk(&place.path("disk")).unwrap();
    let mut machine = place.start(&format!("run {SLOWLY}"));
    await_progress(&place);
    place.succeed("snapshot snap --stop --api-socket api");
    machine.ends_well();
    assert!(!place.path("snap.disk0").exists());
    assert_eq!(place.path("snap").metadata().unwrap().permissions().mode() & 0o077, 0);

    let console =
        place.read("console") + &finish_job(&place, "run --restore snap --disk disk", "disk");
    assert_eq!(console.split("report").next(), Some(JOB.expected().progress.as_str()));
    place.refuse("run --restore snap --disk disk", 2, "has changed since");
}

#[test]
fn a_pair_that_runs_on_leaves_a_copy_of_its_disk() {
    let place = Place::new();
    JOB.prepare_disk(&place.path("disk")).unwrap();
    let mut pair = place.start(&format!("pair {PATIENT} {SLOWLY}"));
    await_progress(&place);
    place.write("old.disk0", "an earlier copy");
    for taken in ["disk", "tmp", "old"] {
        place.refuse(&format!("snapshot {taken} --api-socket api"), 2, "exists; remove it");
    }
    assert!(place.read("old.disk0") == "an earlier copy" && !place.path("tmp.disk0").exists());
    place.refuse("snapshot missing/snap --api-socket api", 1, "cannot write the snapshot");
    place.succeed("snapshot snap --api-socket api");
    let shown = place.read("console").len();
    eventually("more progress", || (place.read("console").len() > shown).then_some(()));
    assert_eq!(place.status()["protected"], true);
    place.succeed("stop --api-socket api");
    pair.ends_well();

    place.refuse("run --restore snap", 2, "give each with --disk");
    place.refuse("run --restore snap --disk snap.disk0,bus=blk", 2, "must have the bus");
    fs::copy(place.path("snap.disk0"), place.path("changed")).unwrap();
    let changed = fs::File::options().write(true).open(place.path("changed")).unwrap();
    changed.write_all_at(b"changed", 5 << 20).unwrap();
    place.refuse("run --restore snap --disk changed", 2, "does not match the snapshot");
    finish_job(&place, &format!("pair {PATIENT} --restore snap --disk snap.disk0"), "snap.disk0");
}

#[test]
fn a_file_that_is_not_as_it_was_written_is_refused() {
    let place = Place::new();
    let _machine = place.start(&format!("run {ENDLESS}"));
    place.succeed("snapshot snap --api-socket api");
    let good = fs::read(place.path("snap")).unwrap();
    let flipped = |at: usize| [&good[..at], &[good[at] ^ 2], &good[at + 1..]].concat();
    for (contents, cause) in [
        (Vec::new(), "is not an Understudy snapshot"),
        (flipped(0), "is not an Understudy snapshot"),
        (flipped(8), "has format version"),
        (flipped(15), "is damaged: an item is too long"),
        (flipped(good.len() / 2), "is damaged"),
        (flipped(good.len() - 1), "is damaged: a checksum is wrong"),
        (good[..good.len() / 2].into(), "is cut short"),
        (good[..good.len() - 1].into(), "is cut short"),
        ([&good[..], &[0]].concat(), "bytes follow its end"),
    ] {
        place.write("bad", contents);
        place.refuse("run --restore bad --disk snap.disk0", 2, cause);
    }
    place.refuse("replay snap", 2, "start it with --restore");
}
