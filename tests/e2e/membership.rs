//! At most one replica is live, whoever pauses, returns or is told to go.

use guests::Workload;
use rustix::process::Signal;

use crate::harness::{BuiltIn, LONG_TIMEOUT, Process, Scene, signal};

/// For tests of silence. It is long enough that a busy host does not reach it.
const TIMEOUT: &str = "--timeout 2s";

fn endless(scene: &Scene) -> String {
    BuiltIn::new(scene, Workload::Cpu, 1 << 50, 1).flags()
}

/// A protected primary that writes to `disk.img` for a while, and its backup.
fn writing_pair(scene: &Scene, flags: &str, backup_flags: &str) -> (BuiltIn, Process, Process) {
    let guest = BuiltIn::new(scene, Workload::Write, 400, 1);
    let disk = "--disk disk.img --disk-delay 3ms --wait 3m";
    let (primary, address) = scene.primary("primary", &format!("{} {disk} {flags}", guest.flags()));
    let backup = scene.backup("backup", &address, backup_flags);
    primary.wait_console("write 20/");
    (guest, primary, backup)
}

fn stops_saying(process: &Process, why: &str) {
    assert_eq!(process.wait().code(), Some(1));
    assert!(process.messages().contains(why), "it did not say: {why}");
}

#[test]
fn a_primary_that_wakes_after_a_takeover_stops() {
    let scene = Scene::new();
    let (primary, address) = scene.primary("primary", &format!("{} {TIMEOUT}", endless(&scene)));
    let backup = scene.backup("backup", &address, "");
    primary.wait_event("protected", 1);
    primary.signal(Signal::STOP);
    backup.wait_event("takeover", 1);
    primary.signal(Signal::CONT);
    stops_saying(&primary, "another replica took over");
    assert!(
        primary.events("unprotected").iter().all(|e| e["reason"] == "no backup has joined yet")
    );
    assert_eq!(backup.status()["role"], "primary");
}

#[test]
fn a_paused_primary_is_fenced_before_its_shared_disk_is_written() {
    let scene = Scene::new();
    let (guest, primary, backup) = writing_pair(&scene, TIMEOUT, "");
    primary.signal(Signal::STOP);
    backup.wait_event("takeover", 1);
    assert!(primary.has_ended(), "the old primary could still wake and write");
    backup.finish();
    guest.check_report(&backup.console());
    guest.check_disk(&scene.path("disk.img"));
}

#[test]
fn a_failed_fence_blocks_the_takeover_until_it_works() {
    let scene = Scene::new();
    let fence = "--fence 'test -e power-switch && kill -9 $UNDERSTUDY_FENCE_PID'";
    let (guest, primary, backup) = writing_pair(&scene, TIMEOUT, fence);
    primary.signal(Signal::STOP);
    assert_eq!(backup.wait_event("backend_failing", 1)["backend"], "the fence");
    assert_eq!(backup.status()["role"], "taking_over");
    assert!(backup.events("takeover").is_empty() && backup.console().is_empty());

    std::fs::write(scene.path("power-switch"), "").unwrap();
    backup.finish();
    assert!(primary.has_ended());
    guest.check_disk(&scene.path("disk.img"));
}

#[test]
fn a_stuck_backup_is_dropped_and_never_goes_live() {
    let scene = Scene::new();
    let (_, primary, backup) = writing_pair(&scene, TIMEOUT, "");
    backup.signal(Signal::STOP);
    primary.wait_event("unprotected", 1);
    primary.signal(Signal::KILL);
    primary.wait();
    backup.signal(Signal::CONT);
    stops_saying(&backup, "start it again to join as a backup");
    assert!(backup.events("takeover").is_empty() && backup.console().is_empty());
}

#[test]
fn without_its_arbiter_a_pair_runs_and_a_lone_replica_waits() {
    let scene = Scene::new();
    let (guest, primary, backup) = writing_pair(&scene, LONG_TIMEOUT, "");
    std::fs::rename(scene.path("arbiter"), scene.path("away")).unwrap();
    let requests = || primary.status()["statistics"]["disk_requests"].as_u64().unwrap();
    let before = requests();
    primary.wait_for("more writes", || (requests() > before + 5).then_some(()));

    backup.signal(Signal::KILL);
    assert_eq!(primary.wait_event("backend_failing", 1)["backend"], "the arbiter");
    let held = (requests(), primary.console());
    std::thread::sleep(std::time::Duration::from_millis(300));
    assert_eq!((requests(), primary.console()), held);
    assert!(primary.events("unprotected").is_empty());

    std::fs::rename(scene.path("away"), scene.path("arbiter")).unwrap();
    primary.wait_event("unprotected", 1);
    primary.finish();
    guest.check_console(&primary.console());
}

#[test]
fn a_restarted_primary_joins_its_successor() {
    let scene = Scene::new();
    let flags = format!("{} {LONG_TIMEOUT}", endless(&scene));
    let (first, address) = scene.primary("first", &flags);
    let backup = scene.backup("backup", &address, "");
    first.wait_event("protected", 1);
    first.signal(Signal::KILL);
    backup.wait_event("takeover", 1);

    let (again, _) = scene.primary("again", &flags);
    assert_eq!(backup.wait_event("protected", 1)["backup_pid"], again.pid());
    assert!(again.events("started").is_empty());
    backup.signal(Signal::KILL);
    again.wait_event("takeover", 1);
    assert_eq!(again.status()["takeovers"], 2);
}

#[test]
fn a_restarted_primary_that_cannot_reach_its_successor_refuses() {
    let scene = Scene::new();
    let flags = format!("{} {LONG_TIMEOUT}", endless(&scene));
    let (first, address) = scene.primary("first", &flags);
    let unlisted = scene.start("backup", &format!("backup --primary {address}"));
    first.wait_event("protected", 1);
    first.signal(Signal::KILL);
    unlisted.wait_event("takeover", 1);

    let (again, _) = scene.primary("again", &flags);
    stops_saying(&again, "--recover");
    assert!(again.events("started").is_empty());
}

#[test]
fn with_two_backups_two_hosts_may_be_lost_at_once() {
    let scene = Scene::new();
    let guest = BuiltIn::new(&scene, Workload::Write, 300, 2);
    let flags =
        format!("--disk disk.img --disk-delay 2ms --volatile-cache --backups 2 {LONG_TIMEOUT}");
    let pair = scene.start("pair", &format!("pair {} {flags} --no-respawn", guest.flags()));
    pair.wait_console("write 30/");
    let second = pair.wait_event("protected", 2);
    for pid in ["backup_pid", "primary_pid"] {
        signal(second[pid].as_u64().unwrap() as u32, Signal::STOP);
    }
    for pid in ["backup_pid", "primary_pid"] {
        signal(second[pid].as_u64().unwrap() as u32, Signal::KILL);
    }
    pair.finish_in_agreement();
    assert_eq!(pair.events("takeover").len(), 1);
    guest.check_console(&pair.console());
    guest.check_disk(&scene.path("disk.img"));
}

#[test]
fn a_switchover_leaves_no_request_uncertain() {
    for by_signal in [false, true] {
        let scene = Scene::new();
        let (guest, primary, backup) = writing_pair(&scene, LONG_TIMEOUT, "");
        let addresses = format!("{} {}", primary.address(), backup.address());
        let console = scene.start("console", &format!("console {addresses}"));
        console.wait_console("write 20/");
        if by_signal {
            primary.signal(Signal::TERM);
        } else {
            primary.ask("switchover");
        }
        primary.leave();
        let takeover = backup.wait_event("takeover", 1);
        assert_eq!((&takeover["planned"], &takeover["uncertain"]), (&true.into(), &0.into()));

        backup.finish();
        assert_eq!(console.wait().code(), Some(0));
        assert_eq!(guest.check_console(&console.console()).retries, 0);
        guest.check_disk(&scene.path("disk.img"));
    }
}

#[test]
fn a_console_does_not_take_a_restarted_machine_for_the_one_that_it_followed() {
    let (scene, flags) = (Scene::new(), "--workload read --rounds 100 --disk-delay 300ms --wait 0");
    let (first, address) = scene.primary("first", flags);
    let console = scene.start("console", &format!("console {address} --patience 3m"));
    console.wait_console("read 5/");
    first.signal(Signal::KILL);
    first.wait();
    let line = format!("primary --listen {address} {} {flags}", scene.arbiter());
    let _second = scene.start("second", &line);
    stops_saying(&console, "runs a new machine");
}
