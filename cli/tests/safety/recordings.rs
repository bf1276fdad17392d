//! Recording a machine, and replaying it.

use std::fs;
use std::process::Output;

use rustix::process::Signal;
use serde_json::Value;

use crate::support::{PATIENT, Place, eventually, pid, send, text};

/// Records a machine to its end in the file `rec`, and returns its `exit` event.
pub fn record(place: &Place, flags: &str) -> Value {
    place.spawn(place.machine(&format!("run --record rec --engine translator {flags}"))).ends_well()
}

/// Asserts that a replay's last words are those of the machine whose `exit` this is.
pub fn assert_same_end(messages: &str, exit: &Value) {
    let (epoch, figures) = (&exit["epoch"], &exit["statistics"]);
    let (instructions, digest) = (&figures["instructions"], figures["digest"].as_str().unwrap());
    let end =
        format!("epoch {epoch}, instruction {instructions} and digest {digest}, as recorded\n");
    assert!(messages.ends_with(&end), "{messages} lacks {end}");
}

fn replay(place: &Place, file: &str) -> (String, String) {
    let Output { stdout, stderr, .. } = place.succeed(&format!("replay {file}"));
    (text(&stdout), text(&stderr))
}

#[test]
fn every_workload_replays_to_the_same_digest_without_its_disk() {
    for workload in ["cpu", "read", "write", "landing"] {
        let place = Place::new();
        let exit = record(&place, &format!("--workload {workload} --rounds 50 --epoch 1000"));
        let (console, messages) = replay(&place, "rec");
        assert_eq!(console, place.read("console"));
        assert_same_end(&messages, &exit);
    }
}

#[test]
fn a_killed_primary_and_its_successor_both_leave_recordings() {
    let place = Place::new();
    let job = "--workload write --rounds 1G --disk-delay 5ms --engine translator";
    let mut pair = place.start(&format!("pair {PATIENT} {job} --record rec --no-respawn"));
    let primary = pid(&pair.event("protected", 1)["primary_pid"]);
    let length = || place.path("rec").metadata().unwrap().len();
    let started = length();
    eventually("a batch in the recording", || (length() > started).then_some(()));
    send(primary, Signal::KILL);
    pair.event("takeover", 1);
    place.succeed("stop --api-socket api");
    let exit = pair.ends_well();

    let (_, messages) = replay(&place, "rec");
    assert!(messages.contains("stops short") && !messages.contains("epoch 0,"), "{messages}");
    assert_same_end(&replay(&place, "rec.1").1, &exit);
}

#[test]
fn a_cut_recording_replays_as_far_as_it_goes_and_a_damaged_one_is_refused() {
    let place = Place::new();
    record(&place, "--workload write --rounds 100");
    place.refuse("run --record rec", 2, "rec exists");
    place.refuse("run --restore rec", 2, "use `understudy replay`");
    let mut bytes = fs::read(place.path("rec")).unwrap();
    let late = bytes.len() - 400;

    place.write("cut", &bytes[..late]);
    let (console, messages) = replay(&place, "cut");
    assert!(!console.is_empty() && place.read("console").starts_with(&console), "{console}");
    assert!(messages.contains("stops short"), "{messages}");

    *bytes.last_mut().unwrap() ^= 1;
    place.write("damaged", bytes);
    let output = place.command("replay damaged").output().unwrap();
    assert_eq!(output.status.code(), Some(2));
    assert!(text(&output.stderr).contains("is damaged: a checksum is wrong"));
}

#[test]
fn a_replay_names_a_fault_that_the_recorded_machine_had() {
    let place = Place::new();
    let job = "--workload read --rounds 1G --disk-delay 5ms --engine translator";
    let mut machine = place.start(&format!("run {job} --record rec --allow-faults"));
    place.succeed("inject --api-socket api register xmm7 3");
    let epoch = || place.status()["epoch"].as_u64().unwrap();
    let injected = epoch();
    eventually("a later comparison", || (epoch() > injected + 20).then_some(()));
    place.succeed("stop --api-socket api");
    machine.ends_well();
    let output = place.command("replay rec").output().unwrap();
    assert_eq!(output.status.code(), Some(1));
    assert!(text(&output.stderr).contains("SSE registers"), "{output:?}");
}
