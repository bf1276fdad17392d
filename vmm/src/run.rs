//! A replica's life: starts or joins a machine, runs it, and joins again where that is the cure.

use std::time::Duration;

use proto::cluster::Membership;
use tracing::info;

use crate::config::{DEFAULT_TIMEOUT, Launch, Role, Source, Start};
use crate::context::{LocalConfig, ProcessContext};
use crate::driver::{Driver, Exit, Nets, Parts};
use crate::join::{self, JoinError, Progress};
use crate::launch::{self, Prepared};
use crate::offline::PendingRestore;
use crate::start::{Claim, Starter, Step};
use crate::storage::Storage;
use crate::vcpu::{self, Duty};
use crate::{Config, Controls, Error, Outcome, claim, host};

/// How long a backup looks for its primary, which may still be starting.
const BACKUP_PATIENCE: Duration = Duration::from_secs(30);
/// How long a restarted primary looks for a successor, which may still be taking over.
const SUCCESSOR_PATIENCE: Duration = Duration::from_secs(3);
/// Lets a successor on this host open the tap that its outvoted primary has closed.
const SUCCESSOR_HEAD_START: Duration = Duration::from_millis(200);
/// The pause before `--keep-trying` decides again.
const RETRY_PAUSE: Duration = Duration::from_secs(1);
/// A backup that keeps being turned out waits longer each time, since every join costs its primary.
const FIRST_REJOIN_DELAY: Duration = Duration::from_millis(50);
const MAX_REJOIN_DELAY: Duration = Duration::from_secs(30);

/// Runs one replica until it ends, on the caller's tokio runtime.
pub async fn run(config: Config, controls: Controls) -> Result<Outcome, Error> {
    crate::host::keep_freed_buffers();
    let role = config.role.clone();
    let mut context = ProcessContext::open(config, controls)?;
    let outcome = match role {
        Role::Alone(launch) => alone(&mut context, launch).await,
        Role::Primary { launch, start } => primary(&mut context, &launch, &start).await,
        Role::Backup { primary } => backup(&mut context, primary).await,
    };
    context.close().await;
    outcome
}

async fn backup(context: &mut ProcessContext, primary: Vec<String>) -> Result<Outcome, Error> {
    launch::check_new_recording(&context.local.config)?;
    context.local.announce();
    join_as_backup(context, primary).await
}

async fn join_as_backup(
    context: &mut ProcessContext,
    primary: Vec<String>,
) -> Result<Outcome, Error> {
    let progress = Progress::of_backup();
    let outcome = follow(context, primary, BACKUP_PATIENCE, &progress).await;
    let again = if progress.has_accepted() { " to join again" } else { "" };
    outcome.map_err(|error| match error {
        JoinError::Absent(why) => Error::failure(format!("found no primary{again}: {why}")),
        JoinError::Refused(error) => error,
    })
}

async fn alone(context: &mut ProcessContext, launch: Launch) -> Result<Outcome, Error> {
    let config = context.local.config.clone();
    let prepared = host::blocking(move || launch::prepare(&config, &launch)).await??;
    let record = Membership {
        generation: 1,
        primary: context.local.member()?,
        backups: Vec::new(),
        unfenced: Vec::new(),
        ended: false,
    };
    let (parts, choice) = assemble(context, prepared, &record).await?;
    let start = Start::default();
    context.local.announce();
    lead(context, parts, choice, record, &start).await
}

/// Starts the machine or joins it, whichever `node::start::decide_start` says.
async fn primary(
    context: &mut ProcessContext,
    launch: &Launch,
    start: &Start,
) -> Result<Outcome, Error> {
    let mut starter = Starter::new(&context.local, start)?;
    let mut has_announced = false;
    let mut announce = |context: &ProcessContext| {
        if !std::mem::replace(&mut has_announced, true) {
            context.local.announce();
        }
    };
    loop {
        let step = if start.keep_trying {
            let waiting = starter.progress(Vec::new());
            let next = waiting.serve_during(context, async |local| starter.next_step(local).await);
            let Some(step) = next.await else { return Ok(Outcome::Left) };
            step
        } else {
            starter.next_step(&context.local).await
        };
        match step.or_else(|obstacle| starter.wait_out(&context.local, obstacle))? {
            Step::Wait => {
                announce(context);
                let pause = async |_: &_| tokio::time::sleep(RETRY_PAUSE).await;
                if starter.progress(Vec::new()).serve_during(context, pause).await.is_none() {
                    return Ok(Outcome::Left);
                }
            }
            Step::Join { record, progress } => {
                let local = &context.local;
                announce(context);
                let mut addresses = Vec::new();
                join::learn(&mut addresses, claim::addresses(&record), local);
                match follow(context, addresses, SUCCESSOR_PATIENCE, &progress).await {
                    Ok(outcome) => return Ok(outcome),
                    Err(JoinError::Refused(error)) => return Err(error),
                    Err(JoinError::Absent(why)) => starter.found_no_primary(record, why, &progress),
                }
            }
            Step::Start { run, storage, claim } => {
                let Claim { arbiter, expected, record, sidecars } = *claim;
                let pending = PendingRestore::find(&context.local.config);
                let prepared =
                    prepare(&context.local, launch, pending.as_ref(), run, storage).await?;
                let (mut parts, choice) = assemble(context, prepared, &record).await?;
                parts.storage.claim_copies(&arbiter.name, run, sidecars).await?;
                if arbiter.claim(expected, &record).await? {
                    parts.storage.stamp_copies(&record).await?;
                    pending.into_iter().for_each(PendingRestore::remove);
                    parts.arbiter = Some(arbiter);
                    announce(context);
                    return lead(context, parts, choice, record, start).await;
                }
                starter.lost_claim = true;
                // `assemble` began this recording, of a guest that will never run.
                context
                    .local
                    .config
                    .record
                    .iter()
                    .for_each(|path| drop(std::fs::remove_file(path)));
            }
        }
    }
}

/// Resumes the snapshot that `understudy restore` has left, if that still suits the disks.
async fn prepare(
    local: &LocalConfig,
    launch: &Launch,
    pending: Option<&PendingRestore>,
    run: u64,
    storage: Storage,
) -> Result<Prepared, Error> {
    let from = async |launch: Launch| {
        let (config, storage) = (local.config.clone(), storage.clone());
        host::blocking(move || launch::prepare_on(&config, &launch, run, storage)).await?
    };
    if let Some(PendingRestore { snapshot, .. }) = pending {
        let path = snapshot.display();
        match from(Launch { source: Source::Snapshot(snapshot.clone()), ..launch.clone() }).await {
            Ok(prepared) => {
                local.events.notice(format!("resuming the snapshot {path}"));
                return Ok(prepared);
            }
            Err(error) => local.events.notice(format!("booting afresh, not from {path}: {error}")),
        }
    }
    from(launch.clone()).await
}

/// Builds a new machine for the primary of `record`, with its guest held. Also returns what the
/// user should know about its engine.
async fn assemble(
    context: &ProcessContext,
    prepared: Prepared,
    record: &Membership,
) -> Result<(Parts, Option<String>), Error> {
    let Prepared { blueprint, plan, storage, choice, source } = prepared;
    let (config, me) = (&context.local.config, record.primary.clone());
    let (description, image, ram) =
        (blueprint.description.clone(), blueprint.image.clone(), blueprint.ram.clone());
    let nets = Nets::open(&config.nets, &description.spec.nics, false)?;
    let (recording, events) = (config.record.clone(), context.local.events.clone());
    let vcpu =
        vcpu::spawn(blueprint, plan, me.id, Duty::Lead, recording, &storage.configs, events).await;
    let vcpu = vcpu.map_err(|error| match error {
        Error::Input(cause) => launch::blame(&source, cause),
        failure => failure,
    })?;
    storage.become_writer().await?;
    let timeout = config.timeout.unwrap_or(DEFAULT_TIMEOUT);
    Ok((Parts { description, image, ram, me, arbiter: None, timeout, storage, nets, vcpu }, choice))
}

/// Runs a new machine as its first primary.
async fn lead(
    context: &mut ProcessContext,
    parts: Parts,
    choice: Option<String>,
    record: Membership,
    start: &Start,
) -> Result<Outcome, Error> {
    let warnings = parts.storage.mark_unmirrored_copies().await?;
    choice.into_iter().chain(warnings).for_each(|line| context.local.events.notice(line));
    match Driver::primary(context, parts, record, start).await? {
        Exit::Done(outcome) => Ok(outcome),
        // This primary was outvoted, and its state is rebuilt from its successor's.
        Exit::Rejoin { why, members } => {
            context.local.events.notice(format!("{why}; joining again"));
            let mut addresses = Vec::new();
            join::learn(&mut addresses, members, &context.local);
            tokio::time::sleep(SUCCESSOR_HEAD_START).await;
            join_as_backup(context, addresses).await
        }
    }
}

/// Joins the machine and runs as its backup, as often as the node asks for a new join.
async fn follow(
    context: &mut ProcessContext,
    mut addresses: Vec<String>,
    mut patience: Duration,
    progress: &Progress,
) -> Result<Outcome, JoinError> {
    let mut delay = Duration::ZERO;
    loop {
        let joining = async |local: &_| {
            tokio::time::sleep(delay).await;
            join::join(local, addresses.clone(), patience, progress).await
        };
        let Some(joined) = progress.serve_during(context, joining).await else {
            return Ok(Outcome::Left);
        };
        let (parts, upstream) = joined?;
        let joined_at = std::time::Instant::now();
        match Driver::joiner(context, parts, upstream).await? {
            Exit::Done(outcome) => return Ok(outcome),
            Exit::Rejoin { why, members } => {
                context.local.events.notice(format!("{why}; joining again"));
                join::learn(&mut addresses, members, &context.local);
            }
        }
        let settled = joined_at.elapsed() > delay + Duration::from_secs(1);
        delay = (if settled { delay / 2 } else { delay * 2 })
            .clamp(FIRST_REJOIN_DELAY, MAX_REJOIN_DELAY);
        patience = BACKUP_PATIENCE;
        info!(?delay, "waiting to join again");
    }
}
