//! Fencing processes that the tests start.

use std::fs;
use std::io::{BufRead, BufReader};
use std::process::Stdio;
use std::time::Duration;

use proto::cluster::ProcessIdentity;
use rustix::process::{Pid, Signal, kill_process};
use understudy_backends::disk::Durability;
use understudy_backends::fence::{Error, identity, is_gone, is_local, kill_local, run_command};

use crate::disk::{image, open};
use crate::support::{Owned, PATIENCE, is_rerun, member, rerun};

#[tokio::test]
async fn a_stopped_primary_is_killed_and_its_disk_is_free_at_once() {
    if is_rerun() {
        let disk = open(std::env::var("DISK").unwrap().as_ref(), Durability::Shared, false);
        disk.acquire_writer(PATIENCE).await.unwrap();
        eprintln!("{}", serde_json::to_string(&identity()).unwrap());
        return tokio::time::sleep(PATIENCE).await;
    }
    let (_folder, path) = image(512);
    let child = rerun(&[]).env("DISK", &path).stdout(Stdio::null()).stderr(Stdio::piped()).spawn();
    let mut child = Owned(child.unwrap());
    let line = BufReader::new(child.0.stderr.as_mut().unwrap()).lines().next().unwrap().unwrap();
    let primary: ProcessIdentity = serde_json::from_str(&line).unwrap();
    kill_process(Pid::from_child(&child.0), Signal::STOP).unwrap();
    let disk = open(&path, Durability::Shared, false);

    let earlier_holder_of_the_pid =
        ProcessIdentity { started: primary.started - 1, ..primary.clone() };
    assert_eq!(is_gone(&earlier_holder_of_the_pid), Some(true));
    kill_local(&earlier_holder_of_the_pid).await.unwrap();
    let elsewhere = ProcessIdentity { boot: "other/boot/and-host".into(), ..primary.clone() };
    assert_eq!((is_local(&elsewhere), is_gone(&elsewhere)), (false, None));
    assert!(matches!(kill_local(&elsewhere).await, Err(Error::NotLocal { .. })));
    assert_eq!((is_local(&primary), is_gone(&primary)), (true, Some(false)));
    disk.acquire_writer(Duration::ZERO).await.unwrap_err();

    // It stays a zombie until it is waited for.
    kill_local(&primary).await.unwrap();
    assert_eq!(is_gone(&primary), Some(true));
    disk.acquire_writer(Duration::ZERO).await.unwrap();
    child.0.wait().unwrap();
    assert_eq!(is_gone(&primary), Some(true));
    kill_local(&primary).await.unwrap();
}

#[tokio::test]
async fn a_replica_does_not_fence_itself() {
    assert!(matches!(kill_local(&identity()).await, Err(Error::OwnProcess)));
}

#[tokio::test]
async fn the_command_gets_its_victim_as_data_and_its_failure_is_quoted() {
    let mut victim = member(255);
    (victim.process.host, victim.process.pid) = ("it's a host".into(), 42);
    victim.address = Some("alpha:7700".into());
    run_command("true", &victim, PATIENCE).await.unwrap();
    let command = "echo noise >&2; echo $UNDERSTUDY_FENCE_HOST, $UNDERSTUDY_FENCE_PID, \
                   $UNDERSTUDY_FENCE_ADDRESS >&2; exit 3";
    let error = run_command(command, &victim, PATIENCE).await.unwrap_err().to_string();
    assert!(error.contains("(exit status: 3: it's a host, 42, alpha:7700)"), "{error}");
}

#[tokio::test]
async fn a_command_that_is_given_up_on_dies_with_its_children() {
    let victim = member(1);
    let outcome = run_command("sleep 100", &victim, Duration::from_millis(10)).await;
    assert!(matches!(outcome, Err(Error::TimedOut(_))));

    // The pipe has a writer for as long as the command's child lives.
    let folder = tempfile::tempdir().unwrap();
    let pipe = folder.path().join("pipe");
    rustix::fs::mkfifoat(rustix::fs::CWD, &pipe, 0o600.into()).unwrap();
    let command = format!("sleep 100 > '{}' & wait", pipe.display());
    let mut reader = tokio::select! {
        outcome = run_command(&command, &victim, PATIENCE) => panic!("{outcome:?}"),
        opened = tokio::task::spawn_blocking(|| fs::File::open(pipe)) => opened.unwrap().unwrap(),
    };
    let drained =
        tokio::task::spawn_blocking(move || std::io::copy(&mut reader, &mut std::io::sink()));
    tokio::time::timeout(PATIENCE, drained).await.unwrap().unwrap().unwrap();
}
