//! Hosts that share no storage, with etcd as their arbiter, on a network that fails.
//!
//! The client reaches both hosts throughout, and the switch gives both its requests. If two
//! replicas were ever live, their counts and their disks would part.

use std::time::Duration;

use crate::harness::{Counter, Host, Lan, Linux, Replica, Scene, Service, Switch, Tool, poll};

/// Long enough that a busy host does not reach it.
const TIMEOUT: Duration = Duration::from_secs(2);

/// Returns the server, and the flags of a primary that uses it.
fn start_etcd(host: &Host) -> (Tool, String) {
    let (address, url) = (&host.address, format!("http://{}:2379", host.address));
    let urls = format!("--listen-client-urls {url} --advertise-client-urls {url}");
    let log = "--logger zap --log-outputs local/etcd.log";
    let etcd = host.spawn("etcd", &format!("--data-dir local/data {urls} {log}"));
    let health = format!("--silent --fail --noproxy * --max-time 5 {url}/health");
    poll(|| host.spawn("curl", &health).finish()).expect("etcd never answered");
    (etcd, format!("--memory 128M --timeout {TIMEOUT:?} --arbiter etcd://{address}:2379"))
}

/// Waits for one of two replicas to stop, and returns the other with the loser's host.
#[track_caller]
fn one_survives<'a>(primary: Replica<'a>, backup: Replica<'a>) -> (Replica<'a>, Host<'a>) {
    let has_ended = |replica: &Replica| replica.process.has_ended();
    poll(|| (has_ended(&primary) || has_ended(&backup)).then_some(())).expect("both still run");
    let (winner, loser, why) = if has_ended(&primary) {
        backup.process.wait_event("takeover", 1);
        let count = |event| primary.process.events(event).len();
        assert!(count("backup_lost") < count("protected"), "the primary went on alone too");
        (backup, primary, &["another replica took over"][..])
    } else {
        assert!(backup.process.events("takeover").is_empty());
        (primary, backup, &["went on without this backup", "this backup was dropped"][..])
    };
    assert_eq!(loser.process.wait().code(), Some(1));
    let messages = loser.process.messages();
    let last = messages.lines().last().unwrap();
    assert!(why.iter().any(|why| last.contains(why)) && last.contains("start it again"), "{last}");
    [&winner.host, &loser.host].into_iter().for_each(Host::ignore_nobody);
    (winner, loser.host)
}

/// Nothing reaches the client from a replica that waits for the arbiter.
#[track_caller]
fn waits_for_the_arbiter(replica: &Replica, counter: &Counter) {
    let waits = || replica.process.status()["failing"].to_string().contains("arbiter");
    replica.process.wait_for("a failing arbiter", || waits().then_some(()));
    let count = counter.count();
    std::thread::sleep(Duration::from_millis(500));
    assert_eq!(counter.count(), count);
}

#[test]
fn one_replica_survives_each_partition() {
    let scene = Scene::new();
    let Some(lan) = Lan::new(&scene, Switch::Flooding, &["etcd", "curl"]) else { return };
    let Some(linux) = Linux::small(&scene) else { return };
    let (client, arbiter) = (lan.host("client"), lan.host("etcd"));
    let (_etcd, flags) = start_etcd(&arbiter);
    let service = Service::new(&lan, &format!("{} --volatile-cache", Service::MIRROR));
    let hosts = ["a", "b"].map(|name| lan.server(name));
    let (mut primary, mut backup) = service.boot(hosts, &linux, Service::DURABLE, &flags);
    let counter = service.counter(&client);

    for (primary_is_deaf, backup_is_deaf) in [(true, true), (true, false), (false, true)] {
        counter.advance();
        if primary_is_deaf {
            primary.host.ignore(&backup.host);
        }
        if backup_is_deaf {
            backup.host.ignore(&primary.host);
        }
        let (winner, host) = one_survives(primary, backup);
        counter.advance();
        backup = service.join(host, &winner);
        primary = winner;
    }

    // A primary that reaches only the client cannot know that it has lost, and must stay silent.
    counter.advance();
    primary.host.ignore(&arbiter);
    primary.host.ignore(&backup.host);
    backup.process.wait_event("takeover", 1);
    counter.advance();
    let requests = || primary.process.status()["statistics"]["disk_requests"].clone();
    let before = requests();
    counter.advance();
    assert_eq!(requests(), before);
    primary.host.ignore_nobody();
    let (primary, host) = one_survives(primary, backup);
    let backup = service.join(host, &primary);
    service.check_durable(counter, &primary, &backup);
}

#[test]
fn without_etcd_a_pair_runs_and_a_lone_replica_waits() {
    let scene = Scene::new();
    let Some(lan) = Lan::new(&scene, Switch::Flooding, &["etcd", "curl"]) else { return };
    let Some(linux) = Linux::small(&scene) else { return };
    let (client, arbiter) = (lan.host("client"), lan.host("etcd"));
    let (etcd, flags) = start_etcd(&arbiter);
    let service = Service::new(&lan, &format!("{} --volatile-cache", Service::MIRROR));
    let hosts = ["a", "b"].map(|name| lan.server(name));
    let (a, b) = service.boot(hosts, &linux, Service::DURABLE, &flags);
    let counter = service.counter(&client);

    drop(etcd);
    std::thread::sleep(TIMEOUT);
    counter.advance();
    a.kill_host();
    waits_for_the_arbiter(&b, &counter);
    assert!(b.process.events("takeover").is_empty());
    let _etcd = start_etcd(&arbiter);
    b.process.wait_event("takeover", 1);
    counter.advance();

    // Now the primary is the lone one, and etcd is silent instead of dead.
    let a = service.join(lan.server("a"), &b);
    b.host.ignore(&arbiter);
    a.kill_host();
    waits_for_the_arbiter(&b, &counter);
    assert!(b.process.events("backup_lost").is_empty());
    b.host.ignore_nobody();
    counter.advance();

    let a = service.join(lan.server("a"), &b);
    service.check_durable(counter, &b, &a);
    scene.tool("cmp", "a/root.img b/root.img");
}
