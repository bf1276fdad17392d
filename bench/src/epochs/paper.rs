//! What Bressoud and Schneider measured: table 1 of "Hypervisor-based Fault-tolerance" (1995).

use guests::Workload::{Cpu, Read, Write};
use proto::settings::Mode;
use proto::settings::Protocol::{Original, Revised};

use crate::rig::Protection;
use crate::settings::Workload;

const EPOCHS: [u64; 4] = [1024, 2048, 4096, 8192];

/// Epoch lengths, each with its normalized performance.
pub fn points(workload: Workload, protection: Protection) -> Vec<(u64, f64)> {
    let (Workload::BuiltIn(workload), Mode::Lockstep) = (workload, protection.mode) else {
        return Vec::new();
    };
    let values = match (workload, protection.protocol) {
        (Cpu, Original) => [22.24, 11.83, 6.50, 3.83],
        (Cpu, Revised) => [11.67, 4.49, 3.21, 2.20],
        (Write, Original) => [1.87, 1.71, 1.67, 1.64],
        (Write, Revised) => [1.70, 1.66, 1.66, 1.64],
        (Read, Original) => [2.32, 2.10, 2.03, 1.98],
        _ => return Vec::new(),
    };
    EPOCHS.into_iter().zip(values).collect()
}
