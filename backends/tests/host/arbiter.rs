//! What every arbiter must do, and the folder arbiter doing it.

use std::collections::BTreeMap;
use std::fs;

use tokio::task::JoinSet;
use understudy_backends::arbiter::{Arbiter, Error};

use crate::support::record;

pub async fn swaps_only_what_is_expected(arbiter: &Arbiter) {
    assert_eq!(arbiter.read().await.unwrap(), None);
    assert_eq!(arbiter.swap(Some(0), &record(1, 1)).await.unwrap(), None);
    let first = Some(record(1, 1));
    assert_eq!(arbiter.swap(None, &record(1, 1)).await.unwrap(), first);
    // A swap whose answer was lost is simply made again.
    assert_eq!(arbiter.swap(None, &record(1, 1)).await.unwrap(), first);
    assert_eq!(arbiter.swap(None, &record(7, 2)).await.unwrap(), first);
    assert_eq!(arbiter.swap(Some(2), &record(3, 2)).await.unwrap(), first);
    assert_eq!(arbiter.swap(Some(1), &record(2, 2)).await.unwrap(), Some(record(2, 2)));
    assert_eq!(arbiter.swap(Some(1), &record(2, 3)).await.unwrap(), Some(record(2, 2)));
    assert_eq!(arbiter.read().await.unwrap(), Some(record(2, 2)));
}

pub async fn each_generation_has_one_winner(rivals: Vec<Arbiter>, generations: u64) {
    let mut races = JoinSet::new();
    for (id, arbiter) in (0..).zip(rivals) {
        races.spawn(async move {
            let (mut seen, mut known) = (Vec::new(), None);
            while known < Some(generations) {
                let next = record(known.map_or(1, |generation| generation + 1), id);
                let stored = arbiter.swap(known, &next).await.unwrap().unwrap();
                assert!(stored.generation >= next.generation);
                known = Some(stored.generation);
                seen.push(stored);
            }
            seen
        });
    }
    let mut winners = BTreeMap::new();
    for seen in races.join_all().await.concat() {
        assert_eq!(*winners.entry(seen.generation).or_insert(seen.primary.id), seen.primary.id);
    }
    assert_eq!(winners.keys().last(), Some(&generations));
}

fn open(folder: &tempfile::TempDir, machine: &str) -> Arbiter {
    Arbiter::open(folder.path().to_str().unwrap(), machine).unwrap()
}

#[tokio::test]
async fn a_folder_keeps_a_record_for_each_machine() {
    let folder = tempfile::tempdir().unwrap();
    swaps_only_what_is_expected(&open(&folder, "one")).await;
    swaps_only_what_is_expected(&open(&folder, "two")).await;
}

#[tokio::test]
async fn rivals_in_a_folder_agree_and_leave_few_files() {
    let folder = tempfile::tempdir().unwrap();
    each_generation_has_one_winner((0..4).map(|_| open(&folder, "vm")).collect(), 80).await;
    assert!(fs::read_dir(folder.path().join("vm")).unwrap().count() < 60);
}

#[tokio::test]
async fn a_lost_folder_or_a_bad_record_is_never_taken_for_no_record() {
    let folder = tempfile::tempdir().unwrap();
    let arbiter = open(&folder, "vm");
    arbiter.swap(None, &record(1, 1)).await.unwrap();

    let (here, away) = (folder.path().join("vm"), folder.path().join("away"));
    fs::rename(&here, &away).unwrap();
    assert!(arbiter.read().await.unwrap_err().is_transient());
    assert!(arbiter.swap(None, &record(1, 2)).await.unwrap_err().is_transient());
    fs::rename(&away, &here).unwrap();
    assert_eq!(arbiter.read().await.unwrap(), Some(record(1, 1)));

    let file = here.join("0000000001.json");
    fs::write(&file, r#"{"version": 1, "rec"#).unwrap();
    assert!(matches!(arbiter.swap(None, &record(1, 2)).await, Err(Error::Damaged { .. })));
    fs::write(&file, r#"{"version": 9, "shape": "unknown"}"#).unwrap();
    assert!(matches!(arbiter.read().await, Err(Error::Newer { version: 9, .. })));
}

#[test]
fn bad_locations_and_names_are_refused() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().to_str().unwrap();
    assert!(matches!(Arbiter::open(&format!("{path}/unmounted"), "vm"), Err(Error::BadFolder(..))));
    for name in ["", "..", "a/b", "a\nb"] {
        assert!(matches!(Arbiter::open(path, name), Err(Error::BadName(_))), "{name}");
    }
    for location in
        ["", "etcd://", "etcd://host", "etcd://host:1,", "etcd://u@host:1", "zk://host:1"]
    {
        assert!(matches!(Arbiter::open(location, "vm"), Err(Error::BadLocation(_))), "{location}");
    }
    assert_eq!(fs::read_dir(path).unwrap().count(), 0);
}
