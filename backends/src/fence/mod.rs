//! Makes sure that a former primary can write no more: by killing it if it is on this host, or by
//! the operator's command if it is not.

mod command;
mod identity;
mod process;

use std::io;
use std::time::Duration;

pub use self::command::run_command;
pub use self::identity::{identity, is_local};
pub use self::process::{is_gone, kill_local};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(
        "process {pid} on {host} is out of this process's reach; fence it with --fence COMMAND"
    )]
    NotLocal { host: String, pid: u32 },
    #[error("a replica cannot fence itself; check that each machine has its own arbiter record")]
    OwnProcess,
    #[error("cannot kill process {0}: {1}; run all replicas as one user, or give --fence COMMAND")]
    Kill(u32, io::Error),
    #[error("cannot run the fence command: {0}; check that `sh` is on the PATH")]
    Spawn(io::Error),
    #[error(
        "the fence command failed ({0}); it must exit with 0 once the old primary cannot write"
    )]
    Failed(String),
    #[error("the fence command took over {0:?} and was killed; check what it is waiting for")]
    TimedOut(Duration),
}
