//! Carries out the node's requests to the disks, the arbiter and the fence.

use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use backends::{FailureKind, Health, fence};
use node::{Backend, DiskConfig, DiskKind, Failure, FenceMethod, NodeEvent, Probe, Ticket};
use proto::cluster::{Member, Membership};
use proto::io::{DiskOp, DiskResult};
use proto::wire::Description;
use replication::ArbiterRequest;
use tracing::{debug, info};

use super::Driver;
use crate::storage::Storage;

const FENCE_TIMEOUT: Duration = Duration::from_secs(60);

pub(super) fn disk_configs(storage: &Storage, description: &Description) -> Vec<DiskConfig> {
    let disks = (0..).zip(&storage.disks).zip(&description.spec.disks);
    let config = |((index, disk), spec): ((u8, &backends::disk::Disk), &proto::spec::DiskSpec)| {
        let kind = match storage.mirror(index) {
            Some(_) => DiskKind::Mirror,
            None if spec.readonly => DiskKind::ReadOnly,
            None => DiskKind::Shared,
        };
        DiskConfig { bytes: disk.bytes(), kind }
    };
    disks.map(config).collect()
}

fn failure(health: &Health) -> Option<Failure> {
    let Health::Failing { kind, error, since } = health else { return None };
    Some(Failure {
        error: error.clone(),
        is_full: *kind == FailureKind::Full,
        lasted: since.elapsed(),
    })
}

impl Driver<'_> {
    pub(super) fn submit(&mut self, ticket: Ticket, disk: u8, op: DiskOp) {
        let disk = &self.parts.storage.disks[usize::from(disk)];
        if let (Ticket::LocalRead { .. }, &DiskOp::Read { offset, length }) = (ticket, &op) {
            let read = disk.try_read(offset, length);
            self.spawn_event(async move {
                let result = read.await.map_or(DiskResult::Uncertain, DiskResult::Data);
                NodeEvent::Disk { ticket, result }
            });
        } else {
            let done = disk.submit(op);
            self.spawn_event(async move { NodeEvent::Disk { ticket, result: done.await } });
        }
    }

    pub(super) fn lock_disks(&mut self) {
        let locked = self.parts.storage.become_writer();
        self.spawn_event(async move {
            let outcome = locked.await.map_err(|error| error.to_string());
            debug!(?outcome, "asked for the disks' locks");
            NodeEvent::DisksLocked(outcome)
        });
    }

    pub(super) fn stamp_copies(&mut self, record: &Membership) {
        let stamped = self.parts.storage.stamp_copies(record);
        self.spawn_event(async {
            NodeEvent::CopiesStamped(stamped.await.map_err(|e| e.to_string()))
        });
    }

    pub(super) fn ask_arbiter(&mut self, request: ArbiterRequest) {
        let arbiter = self.parts.arbiter.as_ref().expect("only a node with an arbiter asks it");
        let (store, started) = (arbiter.store.clone(), Instant::now());
        self.spawn_event(async move {
            let answer = match &request {
                ArbiterRequest::Read => store.read().await,
                ArbiterRequest::Swap { expected, record } => {
                    store.swap(Some(*expected), record).await
                }
            };
            let missing = || "its record of this machine is missing; put it back".to_string();
            let answer = answer.map_err(|e| e.to_string()).and_then(|r| r.ok_or_else(missing));
            let (swap, took) = (matches!(request, ArbiterRequest::Swap { .. }), started.elapsed());
            match &answer {
                Ok(Membership { generation, primary, backups, .. }) => {
                    let (primary, backups) = (primary.to_string(), backups.len());
                    info!(swap, ?took, generation, ?primary, backups, "the arbiter answered");
                }
                Err(error) => info!(swap, ?took, ?error, "the arbiter did not answer"),
            }
            NodeEvent::Arbiter(answer)
        });
    }

    pub(super) fn fence(&mut self, victim: Member, method: FenceMethod) {
        let command = self.context.local.config.fence.clone().unwrap_or_default();
        let helper = self.context.fence_helper.clone();
        self.spawn_event(async move {
            let outcome = match (method, helper) {
                (FenceMethod::Command, Some(helper)) => helper.fence(&victim, FENCE_TIMEOUT).await,
                (FenceMethod::Command, None) => {
                    fence::run_command(&command, &victim, FENCE_TIMEOUT)
                        .await
                        .map_err(|e| e.to_string())
                }
                (FenceMethod::Kill, _) => {
                    fence::kill_local(&victim.process).await.map_err(|e| e.to_string())
                }
            };
            info!(victim = ?victim.to_string(), ?method, ?outcome, "ran the fence");
            NodeEvent::Fenced { victim: victim.id, outcome }
        });
    }

    /// Also the moment for this thread's own routine work.
    pub(super) fn probe(&mut self) {
        self.tally.sample_log(Instant::now(), self.wiring.log_bytes.load(Relaxed));
        let disks = (0..).zip(&self.parts.storage.disks).map(|(index, disk)| Probe {
            backend: Backend::Disk(index),
            failure: failure(&disk.health().borrow()),
            stalled: disk.stalled_for().unwrap_or_default(),
        });
        let ports = (0..).zip(self.parts.nets.health()).map(|(index, health)| Probe {
            backend: Backend::Port(index),
            failure: failure(&health),
            stalled: Duration::ZERO,
        });
        let probes = disks.chain(ports).collect();
        self.handle(NodeEvent::Probed(probes));
        match self.node.join_progress() {
            Some((copied, total)) => _ = self.tally.join.record(copied, total),
            None => self.tally.join = Default::default(),
        }
        self.review_routes();
        self.review_snapshot();
        self.review_health();
    }

    /// What the operator knows a back end by.
    pub(super) fn backend_name(&self, backend: Backend) -> String {
        match backend {
            Backend::Disk(index) => {
                format!("disk {}", self.parts.storage.disks[usize::from(index)].path().display())
            }
            Backend::Port(index) => self.parts.nets.name(index),
            Backend::Arbiter => "the arbiter".into(),
            Backend::Fence => "the fence".into(),
            Backend::Sidecars => "the mirrored disks' sidecars".into(),
        }
    }

    /// The machine's description, with each disk as large as it has grown.
    pub(super) fn description(&self) -> Description {
        let mut description = self.parts.description.clone();
        for (spec, disk) in description.spec.disks.iter_mut().zip(&self.parts.storage.disks) {
            spec.bytes = disk.bytes();
        }
        description
    }
}
