//! A mistake in setting up two hosts gets one line with its cure, and the machine runs on.

use guests::Workload;

use crate::harness::{BINARY, BuiltIn, Host, LONG_TIMEOUT, Lan, Scene, Switch};

#[track_caller]
fn refused(host: &Host, line: &str, words: &[&str]) {
    let process = host.start("refused", BINARY, line);
    let (status, message) = (process.wait(), process.messages());
    assert_eq!((status.code(), message.lines().count()), (Some(2), 1), "{line}: {message}");
    assert!(words.iter().all(|word| message.contains(word)), "{line}: {message}");
}

#[test]
fn each_mistake_between_hosts_is_explained() {
    let scene = Scene::new();
    let Some(lan) = Lan::new(&scene, Switch::Learning, &[]) else { return };
    let (a, b, tapless) = (lan.server("a"), lan.server("b"), lan.host("c"));
    scene.tool(BINARY, "keygen key");
    scene.tool(BINARY, "keygen other-key");
    let guest = BuiltIn::new(&scene, Workload::Read, 1 << 50, 1).flags();
    let machine = format!("{guest} {} {} {LONG_TIMEOUT}", lan.net(), scene.arbiter());
    let at = |host: &Host| format!("{}:7700", host.address);
    let primary = |host| format!("primary {machine} --disk disk.img --listen {}", at(host));
    let backup = format!("backup --primary {}", at(&a));

    refused(&a, &primary(&a), &["not a loopback address", "understudy keygen"]);
    let no_tap = ["no tap named tap0", "ip tuntap add tap0"];
    refused(&tapless, &format!("{} --key key", primary(&tapless)), &no_tap);

    let running = a.start("primary", BINARY, &format!("{} --key key --wait 3m", primary(&a)));
    running.address();
    let second = format!("primary --name second --key key --listen {}", at(&a));
    refused(&a, &second, &["already in use", "another port"]);
    refused(&b, &backup, &["not a loopback address", "understudy keygen"]);
    refused(&b, &format!("{backup} --key other-key"), &["different key", "same file"]);
    let console = format!("console {} --key other-key", at(&a));
    refused(&b, &console, &["different key", "same file"]);
    refused(&b, &format!("{backup} --key key"), &["shared disk", "--fence", "mode=mirror"]);
    let fenced = format!("{backup} --key key --fence true");
    refused(&tapless, &fenced, &no_tap);

    assert!(running.events("protected").is_empty());
    let _backup = b.start("backup", BINARY, &fenced);
    running.wait_event("protected", 1);
}
