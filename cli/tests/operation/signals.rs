//! However a machine is told to end, or is killed, it leaves no process and no folder.

use rustix::process::Signal;

use crate::support::{ENDLESS, PATIENT, Place, eventually, is_gone, pid};

#[test]
fn a_signal_stops_run_in_good_order() {
    for signal in [Signal::TERM, Signal::INT] {
        let place = Place::new();
        let mut machine = place.start(&format!("run {ENDLESS} --net user"));
        machine.signal(signal);
        machine.ends_well();
    }
}

#[test]
fn a_second_signal_stops_waiting_for_the_guest() {
    let place = Place::new();
    let mut machine = place.start(&format!("pair {PATIENT} {ENDLESS} --stop-timeout 1h"));
    machine.signal(Signal::TERM);
    eventually("an answer", || place.read("messages").contains("another signal").then_some(()));
    machine.signal(Signal::TERM);
    machine.ends_well();
}

#[test]
fn sigterm_stops_a_pair_with_no_takeover() {
    let place = Place::new();
    let mut machine = place.start(&format!("pair {PATIENT} {ENDLESS}"));
    let protected = machine.event("protected", 1);
    machine.signal(Signal::TERM);
    machine.ends_well();
    assert!(place.events("takeover").is_empty());
    assert!(is_gone(pid(&protected["primary_pid"])) && is_gone(pid(&protected["backup_pid"])));
}

#[test]
fn a_pair_that_is_killed_takes_its_replicas_and_its_folder_along() {
    let place = Place::new();
    let mut machine = place.start(&format!("pair {PATIENT} {ENDLESS}"));
    let protected = machine.event("protected", 1);
    assert_eq!(place.list("tmp").len(), 1);
    machine.signal(Signal::KILL);
    for replica in ["primary_pid", "backup_pid"] {
        eventually(replica, || is_gone(pid(&protected[replica])).then_some(()));
    }
    eventually("the folder to go", || place.list("tmp").is_empty().then_some(()));
}

#[test]
fn sigterm_to_a_protected_primary_hands_over() {
    let (first, second) = (Place::new(), Place::new());
    let line = format!("primary --listen 127.0.0.1:0 --wait 0 {PATIENT} --arbiter . --disk disk");
    let job = guests::Job { workload: guests::Workload::Read, rounds: 1, seed: 1 };
    job.prepare_disk(&first.path("disk")).unwrap();
    let mut primary = first.start(&format!("{line} {ENDLESS}"));
    let address = primary.event("listening", 1)["address"].as_str().unwrap().to_owned();
    let mut backup =
        second.spawn(second.machine(&format!("backup --primary {address} --disk-delay 20ms")));
    primary.event("protected", 1);
    primary.signal(Signal::TERM);
    assert!(primary.wait().success() && first.events("exit").is_empty());
    assert_eq!(first.all_events().pop().unwrap()["event"], "replica_exit");
    assert_eq!(backup.event("takeover", 1)["planned"], true);
    second.succeed("stop --api-socket api --stop-timeout 0");
    backup.ends_well();
}
