//! Checkpoint and hybrid modes lose as little as lockstep does.

use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::mpsc;

use fastrand::Rng;
use guests::Workload;

use crate::harness::{BuiltIn, LONG_TIMEOUT, Linux, Scene, seeds, sleep_up_to};

fn linux_survives(flags: &str) {
    for seed in seeds(1) {
        let (scene, mut random) = (Scene::new(), Rng::with_seed(seed));
        let Some(linux) = Linux::small(&scene) else { return };
        let disk = "--disk root.img --volatile-cache --disk-delay 2ms";
        let pair =
            scene.start("pair", &format!("pair {} {disk} {flags} {LONG_TIMEOUT}", linux.shell()));
        pair.wait_event("started", 1);
        sleep_up_to(&mut random, 500);
        pair.kill_primary();
        pair.wait_console("root@guest");
        pair.wait_protected();
        pair.type_keys("echo; write-files 40; check-files 40\n");
        pair.wait_console(&format!("wrote {}\n", random.u64(1..20)));
        pair.kill_primary();
        pair.wait_console("checked 40");
        pair.wait_protected();
        pair.type_keys("poweroff\n");
        pair.finish_in_agreement();
        Linux::check_written(&scene, "root.img", &pair.console(), 40);
    }
}

#[test]
fn linux_survives_in_checkpoint_mode() {
    linux_survives("--mode checkpoint");
}

#[test]
fn linux_survives_in_hybrid_mode() {
    linux_survives("--mode hybrid");
}

#[test]
fn linux_survives_in_verified_lockstep() {
    linux_survives("--verified");
}

#[test]
fn a_second_backup_follows_the_winner_in_every_mode() {
    for mode in ["--mode lockstep", "--mode hybrid", "--mode checkpoint", "--verified"] {
        let scene = Scene::new();
        let guest = BuiltIn::new(&scene, Workload::Write, 300, 3);
        let flags = format!("--disk disk.img --disk-delay 2ms --backups 2 --no-respawn {mode}");
        let pair = scene.start("pair", &format!("pair {} {flags} {LONG_TIMEOUT}", guest.flags()));
        pair.wait_console("write 30/");
        pair.kill_primary();
        // With no respawn, this is the other backup, and it had no state copy.
        assert_eq!(pair.wait_protected()["join_ms"], 0.0, "{mode}");
        pair.kill_primary();
        pair.finish_in_agreement();
        guest.check_console(&pair.console());
        guest.check_disk(&scene.path("disk.img"));
    }
}

/// Passes on one connection. Returns its address, and the way to cut the caller's half alone.
fn relay(to: String) -> (SocketAddr, mpsc::Receiver<TcpStream>) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let (address, (accepted, callers)) = (listener.local_addr().unwrap(), mpsc::channel());
    std::thread::spawn(move || {
        let (caller, callee) = (listener.accept().unwrap().0, TcpStream::connect(to).unwrap());
        accepted.send(caller.try_clone().unwrap()).unwrap();
        std::thread::scope(|scope| {
            scope.spawn(|| std::io::copy(&mut &caller, &mut &callee));
            drop(std::io::copy(&mut &callee, &mut &caller));
            drop(std::io::copy(&mut &callee, &mut std::io::sink()));
        });
    });
    (address, callers)
}

/// The older backup never suspects the first primary, so it replays nothing before it follows.
#[test]
fn a_hybrid_backup_stays_whole_under_a_successor_that_joined_between_checkpoints() {
    let scene = Scene::new();
    let Some(linux) = Linux::small(&scene) else { return };
    let flags = format!("--mode hybrid --memory 128M --disk root.img,mode=mirror {LONG_TIMEOUT}");
    let (first, address) = scene.primary("first", &format!("{} {flags}", linux.shell()));
    let older = scene.backup("older", &address, "--disk older.img");
    first.wait_event("protected", 1);
    first.wait_console("root@guest");
    first
        .type_keys("echo; i=0; while [ ! -e /tmp/stop ]; do i=$((i+1)); seq 99 >/tmp/$i; done &\n");

    let (through, callers) = relay(address);
    let newer = scene.backup("newer", &through.to_string(), "--disk newer.img");
    first.wait_event("protected", 2);
    callers.recv().unwrap().shutdown(Shutdown::Both).unwrap();
    newer.wait_event("protected", 1);
    newer.type_keys("sleep 1; touch /tmp/stop; wait; echo; cat /tmp/[0-9]* | sort -u | wc -l\n");
    newer.wait_console("\n99\n");
    newer.ask("switchover");
    older.type_keys("echo; cat /tmp/[0-9]* | sort -u | wc -l; poweroff\n");
    older.finish();
    assert!(older.console().contains("\n99\n") && older.events("diverged").is_empty());
}
