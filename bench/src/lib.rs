//! `understudy bench`: measures the real program, by starting it and reading its events.
//!
//! Each suite is a module. `rig` starts their machines, `linux` drives a Linux guest, and `report`
//! prints what they found. No figure is reported from a run whose result was wrong.

#![deny(unsafe_code)]

mod compare;
mod copies;
mod cores;
mod epochs;
mod host;
mod idle;
mod io;
mod join;
mod linux;
mod network;
mod process;
mod program;
mod redis;
mod report;
mod rig;
mod settings;
mod stats;
mod table;
mod watch;

pub use host::{is_emulated, processor};
pub use io::{Io, IoPart};
pub use program::Program;
pub use report::Report;
pub use settings::{
    Compare, Epoch, Join, Network, OwnGuest, Settings, Span, Suite, Sweep, Workload,
};
use vmm::Error;

/// Blocks until the suite has ended.
pub fn run(suite: &Suite, settings: &Settings) -> Result<Report, Error> {
    let measure = || match suite {
        Suite::Epochs(sweep) => epochs::run(sweep, settings),
        Suite::Own(guest, sweep) => epochs::own::run(guest, sweep, settings),
        Suite::Compare(compare) => compare::run(compare, settings),
        Suite::Network(network) => network::run(network, settings),
        Suite::Io(io) => io::run(io, settings),
        Suite::Join(join) => join::run(join, settings),
        Suite::Idle { mode } => idle::run(*mode, settings),
    };
    // On a thread of its own, since copying a disk starts a runtime and the caller may be in one.
    let result = std::thread::scope(|scope| scope.spawn(measure).join());
    result.expect("a panic ends the process").map_err(|error| match error.downcast_ref() {
        Some(Error::Input(_)) => Error::Input(format!("{error:#}")),
        _ => Error::Failure(format!("{error:#}")),
    })
}
