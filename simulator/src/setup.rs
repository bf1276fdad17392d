//! What is fixed for one simulation: the mode, the disks, the hosts and the time limits.

use std::time::Duration;

use node::runner::{Cadence, RunnerConfig};
use node::{DiskConfig, DiskKind, Limits, NodeConfig, Strategy};
use proto::settings::Protocol;

use crate::guest::{BLOCK_BYTES, PAGES};
use crate::{NodeId, replica_id};

pub const TICK: Duration = Duration::from_millis(1);
pub const TIMEOUT_TICKS: u32 = 15;
pub const STUCK_TICKS: u32 = 4 * TIMEOUT_TICKS;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Mode {
    Revised,
    /// Lockstep that waits for acknowledgements at every boundary.
    Original,
    /// Lockstep that releases what the backups have reproduced, and repairs them in the stream.
    Verified,
    /// The same, and a majority decides which replica is right.
    Voting,
    Checkpoint,
    Hybrid,
}

impl Mode {
    pub const ALL: [Self; 6] = [
        Self::Revised,
        Self::Original,
        Self::Verified,
        Self::Voting,
        Self::Checkpoint,
        Self::Hybrid,
    ];

    fn strategy(self) -> Strategy {
        match self {
            Self::Revised | Self::Original => Strategy::Lockstep,
            Self::Verified | Self::Voting => Strategy::Verified { fell_back: false },
            Self::Checkpoint => Strategy::Checkpoint,
            Self::Hybrid => Strategy::Hybrid,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Disks {
    /// Each replica has a host of its own, and a fence command.
    Shared,
    /// All replicas run on one host, and fence by killing.
    Local,
    /// Each replica has a host and a copy of its own.
    Mirror,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Setup {
    pub mode: Mode,
    pub disks: Disks,
    /// Whether the guest's driver retries an uncertain request.
    pub driver_retries: bool,
    pub protocol: replication::Config,
    pub fallback_repairs: usize,
    pub is_past_v1: bool,
    /// For the model checker. A leader's runner and its node take turns with nothing between, and
    /// a closed link delivers nothing more.
    pub is_eager: bool,
    /// Print every notice and departure to standard error.
    pub is_traced: bool,
}

impl Setup {
    pub fn new(mode: Mode, disks: Disks) -> Self {
        let protocol = replication::Config {
            stuck: TICK * STUCK_TICKS,
            retry: TICK * 3,
            join_timeout: TICK * (TIMEOUT_TICKS + 5),
            ack_delay: TICK * 2,
            ..replication::Config::new(
                mode.strategy().release_rule(mode == Mode::Voting),
                TICK * TIMEOUT_TICKS,
            )
        };
        Self {
            mode,
            disks,
            driver_retries: true,
            protocol,
            fallback_repairs: 50,
            is_past_v1: true,
            is_eager: false,
            is_traced: false,
        }
    }

    pub fn limits(&self) -> Limits {
        let ticks = |count| TICK * count;
        Limits {
            tick: ticks(5),
            mirror: ticks(25),
            joiner_mirror: ticks(15),
            reader: ticks(4),
            reader_rest: ticks(10),
            hung: ticks(20),
            lost: ticks(15),
            copy: ticks(50),
            drain: ticks(40),
            handover_console: ticks(3),
            stop_console: ticks(10),
            stop: ticks(200),
            hurried_stop: ticks(30),
            power_button: ticks(5),
            retry: ticks(4),
        }
    }

    pub fn node(&self, run: u64, disk_bytes: u64, has_fence_command: bool) -> NodeConfig {
        let kind = if self.disks == Disks::Mirror { DiskKind::Mirror } else { DiskKind::Shared };
        NodeConfig {
            machine: run,
            strategy: self.mode.strategy(),
            memory_bytes: 8 * PAGES as u64,
            disks: vec![DiskConfig { bytes: disk_bytes, kind }],
            block_bytes: BLOCK_BYTES,
            min_local_read: BLOCK_BYTES as u32,
            is_past_v1: self.is_past_v1,
            has_arbiter: true,
            has_fence_command,
            has_power_button: true,
            local_console: None,
            protocol: self.protocol,
            limits: self.limits(),
        }
    }

    pub fn runner(&self, node: NodeId) -> RunnerConfig {
        let ticks = |count: u64| TICK.as_nanos() as u64 * count;
        let cadence = Cadence {
            batch: ticks(4),
            quiet_batch: ticks(6),
            bulk: ticks(1),
            packet_train: ticks(2),
            check: ticks(12),
            idle_check: ticks(30),
            checkpoint: ticks(10),
            hybrid: ticks(12),
            fallback_repairs: self.fallback_repairs,
            fallback_window: ticks(100),
            calm_spell: ticks(15),
            max_calm_spell: ticks(60),
            max_uncertain_age: ticks(30),
        };
        RunnerConfig {
            id: replica_id(node),
            strategy: self.mode.strategy(),
            protocol: if self.mode == Mode::Original {
                Protocol::Original
            } else {
                Protocol::Revised
            },
            epochs_per_reading: 1,
            cadence,
        }
    }
}
