//! Replicas run under the seccomp filter, and a fence command does not.

use rustix::process::Signal;

use crate::rig::process_field;
use crate::support::{ENDLESS, PATIENT, Place, eventually, is_gone, pid, send};

/// Counted against this process, since a container may have filters of its own.
fn is_confined(thread: u32) -> bool {
    let filters = |pid| ["Seccomp", "Seccomp_filters"].map(|name| process_field(pid, name));
    filters(thread) != filters(std::process::id())
}

fn threads(pid: u32) -> Vec<u32> {
    let entries = std::fs::read_dir(format!("/proc/{pid}/task")).unwrap();
    entries.map(|entry| entry.unwrap().file_name().to_str().unwrap().parse().unwrap()).collect()
}

#[test]
fn every_thread_of_each_replica_is_confined_unless_the_user_says_no() {
    for (flag, confined) in [("", true), ("--no-seccomp", false)] {
        let place = Place::new();
        let mut pair = place.start(&format!("pair {PATIENT} {ENDLESS} {flag}"));
        let protected = pair.event("protected", 1);
        for replica in ["primary_pid", "backup_pid"] {
            let threads = threads(pid(&protected[replica]));
            assert!(threads.len() > 1);
            for thread in threads {
                assert!(is_confined(thread) == confined || is_gone(thread), "{replica} {flag}");
            }
        }
    }
}

#[test]
fn a_fence_command_runs_unconfined_and_its_failure_is_reported() {
    const FENCE: &str = "test -e tried || { touch tried; echo not yet >&2; exit 3; }; \
        echo $UNDERSTUDY_FENCE_PID $PPID > fenced";
    let place = Place::new();
    let mut command = place.machine(&format!("pair {PATIENT} {ENDLESS} --no-respawn"));
    command.args(["--fence", FENCE]);
    let mut pair = place.launch(command);
    let protected = pair.event("protected", 1);
    send(pid(&protected["primary_pid"]), Signal::KILL);
    pair.event("takeover", 1);
    assert!(pair.event("backend_failing", 1)["error"].as_str().unwrap().contains("not yet"));

    let fenced: Vec<u32> = place.read("fenced").split_whitespace().flat_map(str::parse).collect();
    let [victim, helper] = fenced[..] else { panic!("{fenced:?}") };
    assert_eq!(victim, pid(&protected["primary_pid"]));
    assert!(!is_confined(helper) && is_confined(pid(&protected["backup_pid"])));
    drop(pair);
    eventually("the end of the helper", || is_gone(helper).then_some(()));
}

#[test]
fn a_fence_command_does_not_outlive_its_replica() {
    let place = Place::new();
    let mut command = place.machine(&format!("pair {PATIENT} {ENDLESS} --no-respawn"));
    command.args(["--fence", "echo $$ > fence; sleep 600"]);
    let mut pair = place.launch(command);
    send(pid(&pair.event("protected", 1)["primary_pid"]), Signal::KILL);
    let fence = eventually("the fence", || place.read("fence").trim().parse().ok());
    drop(pair);
    eventually("the end of the fence", || is_gone(fence).then_some(()));
}
