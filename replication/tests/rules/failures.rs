//! Failure detection, the takeover, and the arbiter's absence.

use understudy_replication::ReleaseRule::{Received, Reproduced};
use understudy_replication::{Action, ArbiterRequest, Config, Outcome, Reason, Replica, Role};

use crate::cluster::{Cluster, STEP, TestAction, first_record, id, member};

fn is_milestone(action: &&TestAction) -> bool {
    !matches!(action, Action::Send { .. } | Action::Close(_) | Action::Execute(..))
}

#[test]
fn a_takeover_drains_swaps_fences_and_then_releases_what_it_kept() {
    let mut cluster = Cluster::new(Received, 1);
    let entry = cluster.call(0, |primary, now| {
        primary.append(now, 7, 1, vec![7]);
        primary.poll_action()
    });
    let Some(Action::Send { message, .. }) = entry else { panic!("no entry was sent") };
    cluster.kill(0);
    cluster.call(1, |backup, now| backup.handle_message(now, id(0), message)).unwrap();
    cluster.wait(cluster.config.timeout - STEP);
    assert_eq!(cluster.role(1), Role::Backup);
    cluster.wait(STEP);

    let milestones: Vec<_> = cluster.nodes[1].log.iter().filter(is_milestone).collect();
    let [
        Action::PrimaryLost(Reason::Silent),
        Action::Drain,
        Action::Arbiter(ArbiterRequest::Swap { .. }),
        Action::Fence(fenced),
        Action::Drain,
        Action::GoLive { planned: false },
        Action::Unprotected { .. },
        Action::Release(outputs),
        Action::Arbiter(ArbiterRequest::Swap { .. }),
    ] = milestones[..]
    else {
        panic!("{milestones:#?}");
    };
    assert_eq!((&fenced[..], &outputs[..]), (&[member(0)][..], &[7][..]));
    assert_eq!((cluster.record.primary, cluster.record.unfenced), (member(1), vec![]));
}

#[test]
fn a_failed_fence_blocks_the_takeover_and_the_next_winner_fences_both() {
    let mut cluster = Cluster::new(Received, 2);
    cluster.fence_fails = true;
    cluster.kill(0);
    cluster.wait(cluster.config.timeout * 6);
    assert_eq!([cluster.role(1), cluster.role(2)], [Role::TakingOver, Role::Backup]);

    cluster.kill(1);
    cluster.wait(cluster.config.timeout * 2);
    assert!(cluster.saw(2, &Action::Fence(vec![member(0), member(1)])));
    assert_eq!(cluster.role(2), Role::TakingOver);
    cluster.fence_fails = false;
    cluster.wait(cluster.config.retry);
    assert_eq!(cluster.role(2), Role::Primary);
}

#[test]
fn a_first_primary_fences_whoever_its_record_names() {
    let mut record = first_record();
    record.unfenced.push(member(9));
    let mut primary = Replica::primary(Config::default(), member(0), record);
    primary.append(STEP, 7, 1, vec![7]);
    assert_eq!(primary.poll_action(), Some(Action::Fence(vec![member(9)])));
    assert_eq!(primary.poll_action(), None);
    primary.fenced(STEP, true);
    assert_eq!(primary.poll_action(), Some(Action::Release(vec![7])));
}

#[test]
fn with_no_arbiter_a_pair_runs_and_a_lone_primary_holds_its_outputs() {
    let mut cluster = Cluster::new(Received, 1);
    cluster.arbiter_is_down = true;
    cluster.wait(cluster.config.timeout * 4);
    cluster.append(0, 1, 1);
    cluster.kill(1);
    cluster.append(0, 2, 1);
    cluster.wait(cluster.config.timeout * 4);
    let gone = Action::Gone { member: member(1), reason: Reason::Silent };
    assert_eq!((cluster.released(0), cluster.saw(0, &gone)), (vec![1], false));
    assert!(cluster.throttles());

    cluster.arbiter_is_down = false;
    cluster.wait(cluster.config.retry);
    assert_eq!((cluster.released(0), cluster.saw(0, &gone)), (vec![1, 2], true));
    assert!(cluster.saw(0, &Action::Unprotected { reason: Reason::Silent }));
}

#[test]
fn a_stuck_primary_does_not_race_its_backup() {
    let mut cluster = Cluster::new(Received, 1);
    cluster.nodes[0].is_stuck = true;
    // The backup is slow to drain, so a primary that raced would win.
    cluster.nodes[1].is_busy = true;
    cluster.wait(cluster.config.stuck + cluster.config.timeout);
    assert!(cluster.saw(1, &Action::PrimaryLost(Reason::Stuck)));
    cluster.nodes[1].is_busy = false;
    cluster.wait(cluster.config.retry * 2);
    assert_eq!(
        [cluster.role(0), cluster.role(1)],
        [Role::Finished(Outcome::Deposed), Role::Primary]
    );
}

#[test]
fn a_backup_is_dropped_if_its_counter_stands_or_it_never_executes() {
    for counter_stands in [true, false] {
        let mut cluster = Cluster::new(Received, 1);
        cluster.nodes[1].is_stuck = counter_stands;
        cluster.nodes[1].is_busy = true;
        if !counter_stands {
            cluster.append(0, 7, 1);
        }
        cluster.wait(cluster.config.stuck + cluster.config.timeout);
        assert_eq!(cluster.role(1), Role::Finished(Outcome::Dropped(Reason::Stuck)));
    }
}

#[test]
fn a_pause_of_both_replicas_is_no_failure() {
    let mut cluster = Cluster::new(Received, 1);
    cluster.wait(cluster.config.timeout);
    cluster.now += cluster.config.stuck * 100;
    cluster.wait(cluster.config.timeout * 2);
    assert_eq!([cluster.role(0), cluster.role(1)], [Role::Primary, Role::Backup]);
}

#[test]
fn a_primary_that_wakes_after_a_takeover_releases_nothing_and_stops() {
    let mut cluster = Cluster::new(Received, 1);
    cluster.kill(0);
    cluster.wait(cluster.config.timeout * 2);
    cluster.nodes[0].is_dead = false;
    cluster.append(0, 7, 1);
    cluster.wait(cluster.config.timeout);
    assert_eq!(cluster.role(0), Role::Finished(Outcome::Deposed));
    assert!(cluster.released(0).is_empty());
}

#[test]
fn a_diverged_backup_is_dropped_and_may_join_again() {
    let mut cluster = Cluster::new(Received, 1);
    cluster.call(1, Replica::diverged);
    assert_eq!(cluster.nodes[1].log.last(), Some(&Action::Finish(Outcome::Diverged)));
    assert!(Outcome::Diverged.may_rejoin());
    assert!(cluster.saw(0, &Action::Unprotected { reason: Reason::Diverged }));
}

#[test]
fn the_other_backup_resumes_whichever_of_them_had_more() {
    for (rule, starved) in [(Received, 1), (Received, 2), (Reproduced, 1), (Reproduced, 2)] {
        let mut cluster = Cluster::new(rule, 2);
        cluster.kill(starved);
        cluster.append(0, 7, 1);
        cluster.kill(0);
        cluster.nodes[starved].is_dead = false;
        cluster.call(1, |backup, now| backup.link_lost(now, id(0)));
        cluster.append(1, 8, 1);
        assert!(cluster.released(1).is_empty());

        cluster.call(2, |backup, now| backup.link_lost(now, id(0)));
        let expected = if starved == 1 { vec![8] } else { vec![7, 8] };
        let executed = cluster.nodes[2].log.iter().filter_map(|action| match action {
            Action::Execute(_, value) => Some(*value),
            _ => None,
        });
        assert_eq!(executed.collect::<Vec<_>>(), expected);
        assert_eq!(cluster.released(1), expected);
        assert!(cluster.saw(1, &Action::Protected { backup: member(2) }));
    }
}
