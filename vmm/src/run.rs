//! A replica's life: starts or joins a machine, runs it, and joins again where that is the cure.

use std::time::Duration;

use proto::cluster::Record;

use crate::claim::{self, Court};
use crate::config::{DEFAULT_TIMEOUT, Launch, Role, Start};
use crate::handle::Command;
use crate::join::{self, JoinError};
use crate::launch::{self, Prepared};
use crate::node::{Departure, Nets, Node, Parts};
use crate::site::{Place, Site};
use crate::storage::{Storage, Use};
use crate::vcpu::{self, Duty};
use crate::{Config, Controls, Error, Outcome, host};

/// How long a backup looks for its primary, which may still be starting.
const BACKUP_PATIENCE: Duration = Duration::from_secs(30);
/// How long a restarted primary looks for a successor, which may still be taking over.
const SUCCESSOR_PATIENCE: Duration = Duration::from_secs(3);
/// A backup that keeps being turned out waits longer each time, since every join costs its primary.
const FIRST_REJOIN_DELAY: Duration = Duration::from_millis(50);
const MAX_REJOIN_DELAY: Duration = Duration::from_secs(30);

/// Runs one replica until it ends, on the caller's tokio runtime.
pub async fn run(config: Config, controls: Controls) -> Result<Outcome, Error> {
    let role = config.role.clone();
    let mut site = Site::open(config, controls)?;
    match role {
        Role::Alone(launch) => {
            let start = Start {
                backups: 0,
                patience: Duration::ZERO,
                expect_console: false,
                recover: false,
            };
            let prepared = prepare(&site.place, &launch).await?;
            lead(&mut site, prepared, None, &start).await
        }
        Role::Primary { launch, start } => primary(&mut site, &launch, &start).await,
        Role::Backup { primary } => {
            launch::check_new_recording(&site.place.config)?;
            site.place.announce();
            follow(&mut site, primary, BACKUP_PATIENCE).await.map_err(|error| match error {
                JoinError::Unreachable(why) => Error::failure(format!("found no primary: {why}")),
                JoinError::Refused(error) => error,
            })
        }
    }
}

async fn prepare(place: &Place, launch: &Launch) -> Result<Prepared, Error> {
    let (config, launch) = (place.config.clone(), launch.clone());
    host::blocking(move || launch::prepare(&config, &launch)).await?
}

async fn primary(site: &mut Site, launch: &Launch, start: &Start) -> Result<Outcome, Error> {
    let court = Court::for_primary(&site.place)?;
    let old = court.read().await?;
    if let Some(record) = old.as_ref().filter(|record| claim::may_be_running(record)) {
        let mut addresses = Vec::new();
        join::learn(&mut addresses, claim::addresses(record), &site.place);
        let last = claim::describe(&record.primary);
        let name = &court.name;
        site.place.events.notice(format!("`{name}` was last run by {last}; looking for it"));
        site.place.announce();
        match follow(site, addresses, SUCCESSOR_PATIENCE).await {
            Ok(outcome) => return Ok(outcome),
            Err(JoinError::Refused(error)) => return Err(error),
            Err(JoinError::Unreachable(_)) if start.recover => {}
            Err(JoinError::Unreachable(why)) => {
                let config = &site.place.config;
                let storage = Storage::open(&config.disks, 0, Use::Primary, config.simulation)?;
                claim::check_copies(record, &storage)?;
                return Err(Error::failure(format!(
                    "the machine `{name}` may still be running, but none of its replicas answers \
                     ({why}); once you are sure that all are down, start it with --recover"
                )));
            }
        }
    }
    let prepared = prepare(&site.place, launch).await?;
    if let Some(record) = &old {
        claim::check_copies(record, &prepared.storage)?;
    }
    lead(site, prepared, Some((court, old)), start).await
}

/// Starts a new machine. `arbitration` holds the record that its own will replace.
async fn lead(
    site: &mut Site,
    prepared: Prepared,
    arbitration: Option<(Court, Option<Record>)>,
    start: &Start,
) -> Result<Outcome, Error> {
    let Prepared { blueprint, plan, mut storage, choice, source } = prepared;
    let place = &site.place;
    let (description, image, ram) =
        (blueprint.description.clone(), blueprint.image.clone(), blueprint.ram.clone());
    let nets = Nets::open(&place.config.nets, &description.spec.nics, false)?;
    let mut me = place.member()?;
    let vcpu = vcpu::spawn(blueprint, plan, me.id, Duty::Lead, place.config.record.clone()).await;
    let vcpu = vcpu.map_err(|error| match error {
        Error::Input(cause) => launch::blame(&source, cause),
        failure => failure,
    })?;
    storage.become_writer().await?;
    let (court, record) = match arbitration {
        Some((court, old)) => {
            me.copies = storage.originate_copies()?;
            let record = court.claim(old.as_ref(), me.clone()).await?;
            (Some(court), record)
        }
        None => {
            let (primary, backups, unfenced) = (me.clone(), Vec::new(), Vec::new());
            (None, Record { generation: 1, primary, backups, unfenced, ended: false })
        }
    };
    place.announce();
    choice
        .into_iter()
        .chain(storage.unmirrored_copies())
        .for_each(|line| place.events.notice(line));
    let timeout = place.config.timeout.unwrap_or(DEFAULT_TIMEOUT);
    let parts = Parts { description, image, ram, me, court, timeout, storage, nets, vcpu };
    match Node::primary(site, parts, record, start).run().await? {
        Departure::Done(outcome) => Ok(outcome),
        Departure::Rejoin { why, .. } => Err(Error::Failure(why)),
    }
}

async fn follow(
    site: &mut Site,
    mut addresses: Vec<String>,
    mut patience: Duration,
) -> Result<Outcome, JoinError> {
    let mut delay = Duration::ZERO;
    let mut has_joined = false;
    loop {
        let joining = async {
            tokio::time::sleep(delay).await;
            join::join(&site.place, addresses.clone(), patience).await
        };
        let (parts, upstream) = tokio::select! {
            joined = joining => match joined {
                // Whoever has been a backup must not go on to start the machine anew.
                Err(JoinError::Unreachable(why)) if has_joined => {
                    return Err(Error::failure(format!("found no primary to join again: {why}")).into());
                }
                joined => joined?,
            },
            () = answer_while_joining(&mut site.commands) => return Ok(Outcome::Left),
        };
        let joined_at = std::time::Instant::now();
        match Node::joiner(site, parts, upstream).run().await? {
            Departure::Done(outcome) => return Ok(outcome),
            Departure::Rejoin { why, members } => {
                site.place.events.notice(format!("{why}; joining again"));
                join::learn(&mut addresses, members, &site.place);
            }
        }
        let settled = joined_at.elapsed() > delay + Duration::from_secs(1);
        delay = (if settled { delay / 2 } else { delay * 2 })
            .clamp(FIRST_REJOIN_DELAY, MAX_REJOIN_DELAY);
        (has_joined, patience) = (true, BACKUP_PATIENCE);
    }
}

/// Returns when the replica is told to end.
async fn answer_while_joining(commands: &mut tokio::sync::mpsc::Receiver<Command>) {
    while let Some(command) = commands.recv().await {
        if matches!(command, Command::Terminate { .. }) {
            return;
        }
        command.refuse(Error::failure("this backup is still receiving the machine's state"));
    }
    std::future::pending().await
}
