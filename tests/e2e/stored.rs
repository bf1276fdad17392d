//! Linux in a file: a recording, gdb on its replay, and a snapshot.

use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};

use crate::harness::{BINARY, Linux, Scene, skip, text};

#[test]
fn linux_replays_to_its_digest_with_a_breakpoint_at_its_very_end() {
    let scene = Scene::new();
    let Some(linux) = Linux::small(&scene) else { return };
    let guest = linux.running("write-files 3; grep -w kernel_power_off /proc/kallsyms");
    let machine =
        scene.start("vm", &format!("run {guest} --disk root.img --net user --record rec"));
    let digest = machine.finish()["statistics"]["digest"].as_str().unwrap().to_owned();
    let same_end = format!("digest {digest}, as recorded\n");
    std::fs::remove_file(scene.path("root.img")).unwrap();

    let (console, replayed) = (machine.console(), scene.run("replay rec"));
    assert!(text(&replayed.stderr).ends_with(&same_end), "{}", text(&replayed.stderr));
    assert_eq!(text(&replayed.stdout).replace('\r', ""), console);

    if Command::new("gdb").arg("--version").output().is_err() {
        return skip("its second half needs gdb");
    }
    let address =
        console.lines().find_map(|line| line.strip_suffix(" T kernel_power_off")).unwrap();
    let mut replay = scene.command(BINARY, "replay rec --gdb socket");
    let mut replay = replay.stdout(Stdio::null()).stderr(Stdio::piped()).spawn().unwrap();
    let mut messages = BufReader::new(replay.stderr.take().unwrap()).lines().map(Result::unwrap);
    assert!(messages.next().unwrap().contains("waiting for gdb"));
    let commands = format!("-ex 'break *0x{address}' -ex continue -ex 'x/i $pc' -ex stepi");
    let log = scene.tool("gdb", &format!("-nx -batch -ex 'target remote socket' {commands}"));
    assert!(log.contains("Breakpoint 1, ") && log.contains(&format!("=> 0x{address}:")), "{log}");
    assert!(messages.next().unwrap().ends_with(same_end.trim_end()));
    assert!(replay.wait().unwrap().success());
}

#[test]
fn linux_goes_on_from_a_snapshot_taken_in_the_middle_of_its_writes() {
    const FILES: u64 = 60;
    let scene = Scene::new();
    let Some(linux) = Linux::small(&scene) else { return };
    let guest = linux.running(&format!("write-files {FILES}"));
    let first = scene.start("first", &format!("run {guest} --disk root.img --disk-delay 20ms"));
    first.wait_console("wrote 2\n");
    first.ask("snapshot snap --stop");
    first.finish();

    let second = scene.start("second", "run --engine translator --restore snap --disk root.img");
    second.finish();
    Linux::check_written(&scene, "root.img", &(first.console() + &second.console()), FILES);
}
