//! Entries, acknowledgements, the gate and the bounds on lag, with nothing failing.

use std::iter;

use proto::protocol::Marks;
use understudy_replication::ReleaseRule::{Received, Reproduced};
use understudy_replication::{Action, Lag, Message, Replica};

use crate::cluster::{Cluster, STEP, id};

#[test]
fn a_lone_primary_releases_at_once_and_keeps_nothing() {
    let mut cluster = Cluster::new(Received, 0);
    cluster.append(0, 7, usize::MAX);
    assert_eq!(cluster.nodes[0].log, [Action::Release(vec![7])]);
    let primary = &cluster.nodes[0].replica;
    assert_eq!((primary.acknowledged(), primary.released()), (1, 1));
    assert_eq!((primary.lag(cluster.now), primary.next_timeout()), (Lag::default(), None));
}

#[test]
fn the_rule_decides_whether_an_output_waits_for_execution() {
    for (rule, while_busy) in [(Received, vec![7]), (Reproduced, vec![])] {
        let mut cluster = Cluster::new(rule, 1);
        cluster.nodes[1].is_busy = true;
        cluster.append(0, 7, 1);
        assert_eq!(cluster.nodes[0].replica.acknowledged(), 1);
        assert_eq!(cluster.released(0), while_busy);
        cluster.nodes[1].is_busy = false;
        cluster.call(1, |_, _| ());
        assert_eq!(cluster.released(0), [7]);
    }
}

#[test]
fn entries_that_arrive_together_share_one_acknowledgement() {
    let mut cluster = Cluster::new(Received, 1);
    let backup = &mut cluster.nodes[1].replica;
    for seq in 1..=3 {
        let entry =
            Message::Entry { seq, marks: Marks { unstable: 0, unreleased: seq }, payload: 0 };
        backup.handle_message(cluster.now, id(0), entry).unwrap();
    }
    let actions: Vec<_> = iter::from_fn(|| backup.poll_action()).collect();
    let ack = Action::Send { to: id(0), message: Message::Ack { received: 3, unexecuted: 3 } };
    assert_eq!(actions, [Action::Execute(1, 0), Action::Execute(2, 0), Action::Execute(3, 0), ack]);
}

#[test]
fn watermarks_reach_the_backups_of_an_idle_primary_with_no_timer() {
    for rule in [Received, Reproduced] {
        let mut cluster = Cluster::new(rule, 2);
        cluster.append(0, 7, 1);
        for backup in [1, 2] {
            assert!(cluster.saw(backup, &Action::Execute(1, 7)));
            assert!(cluster.saw(backup, &Action::Retire(vec![7])));
            assert_eq!(cluster.nodes[backup].replica.held_outputs().count(), 0);
        }
    }
}

#[test]
fn a_backup_does_not_execute_what_another_may_lack() {
    let mut cluster = Cluster::new(Received, 2);
    cluster.kill(2);
    cluster.append(0, 7, 1);
    assert_eq!(cluster.nodes[1].replica.appended(), 1);
    assert!(!cluster.saw(1, &Action::Execute(1, 7)));
    assert!(cluster.released(0).is_empty());
}

#[test]
fn lag_is_bounded_in_bytes_and_in_age() {
    for (bytes, ages) in [(1_001, false), (1, true)] {
        let mut cluster = Cluster::new(Received, 1);
        cluster.nodes[1].is_busy = true;
        cluster.append(0, 7, bytes);
        if ages {
            cluster.wait(cluster.config.lag_age);
            assert!(!cluster.throttles());
            cluster.wait(STEP);
        }
        assert!(cluster.throttles());
        assert_eq!(cluster.nodes[0].replica.lag(cluster.now).bytes, bytes as u64);

        cluster.nodes[1].is_busy = false;
        cluster.wait(cluster.config.ack_delay + STEP);
        assert!(!cluster.throttles());
    }
}

#[test]
fn a_joiner_that_is_behind_slows_the_guest_and_never_stops_it() {
    let mut cluster = Cluster::new(Received, 0);
    let joiner = cluster.attach();
    cluster.nodes[joiner].is_busy = true;
    cluster.append(0, 7, 2_000);
    assert_eq!(cluster.released(0), [7]);
    assert!(!cluster.throttles());

    cluster.call(joiner, Replica::restored);
    let throttled = (0..100).filter(|_| {
        cluster.wait(STEP);
        cluster.throttles()
    });
    assert_eq!(throttled.count(), 50);
    assert!(cluster.record.backups.is_empty());

    cluster.nodes[joiner].is_busy = false;
    cluster.wait(cluster.config.ack_delay + STEP);
    assert_eq!(cluster.nodes[0].replica.ready_backups(), 1);
}
