//! Large reads of a mirror, which each backup makes on its own copy.

use std::os::unix::fs::FileExt;

use rustix::process::Signal;

use crate::harness::{LONG_TIMEOUT, Linux, Scene};

const DATA_BYTES: usize = 8 << 20;

/// The guest reads a mirror into its memory, and then hashes that on the backup. `damage` changes
/// the backup's copy before. Returns the bytes of log that the reading took.
fn log_of_reading(delays: [&str; 2], damage: impl FnOnce(&std::fs::File)) -> Option<usize> {
    let scene = Scene::new();
    let linux = Linux::small(&scene)?;
    let mut data = vec![0; DATA_BYTES];
    fastrand::Rng::with_seed(1).fill(&mut data);
    scene.write("data.img", data);
    let sum = scene.tool("md5sum", "data.img")[..32].to_string();

    let disks = |data, delay| {
        format!("--disk root.img --disk {data},mode=mirror,bus=blk --disk-delay {delay}")
    };
    let flags = format!("{} {} {LONG_TIMEOUT}", linux.shell(), disks("data.img", delays[0]));
    let (primary, address) = scene.primary("primary", &flags);
    let backup = scene.backup("backup", &address, &disks("copy.img", delays[1]));
    primary.wait_event("protected", 1);
    let console = scene.start("console", &format!("console {address}"));
    console.wait_console("root@guest");
    console.type_keys("dd --version; md5sum /dev/null\n");
    console.wait_console("d41d8cd9");
    damage(&std::fs::File::options().write(true).open(scene.path("copy.img")).unwrap());

    let logged = || primary.status()["statistics"]["log_bytes"].as_u64().unwrap() as usize;
    let before = logged();
    console.type_keys("dd if=/dev/vda of=/dev/data bs=512k iflag=direct\n");
    console.wait_console("copied");
    let log = logged() - before;
    primary.signal(Signal::KILL);
    backup.wait_event("takeover", 1);
    console.type_keys("md5sum /dev/data; poweroff\n");
    console.wait_console(&sum);
    backup.finish();
    assert!(backup.events("diverged").is_empty());
    Some(log)
}

#[test]
fn what_a_backup_can_read_itself_stays_off_the_link() {
    let Some(log) = log_of_reading(["100ms", "0ms"], |_| {}) else { return };
    assert!(log < DATA_BYTES / 2, "{log} bytes were logged");
}

#[test]
fn a_backup_is_sent_what_its_copy_has_wrong_or_cannot_read() {
    let damage = |copy: &std::fs::File| {
        copy.write_all_at(b"rot", 1 << 20).unwrap();
        copy.set_len(DATA_BYTES as u64 / 2).unwrap();
    };
    let Some(log) = log_of_reading(["20ms", "0ms"], damage) else { return };
    assert!(log > DATA_BYTES / 2 + (512 << 10), "{log} bytes were logged");
}

#[test]
fn a_backup_whose_copy_is_slow_is_sent_the_data() {
    let Some(log) = log_of_reading(["0ms", "200ms"], |_| {}) else { return };
    assert!(log > DATA_BYTES / 2, "{log} bytes were logged");
}
