//! Runs a machine as a replica.

pub mod config;
mod error;
mod event;
mod handle;
mod status;

pub use config::Config;
pub use error::Error;
pub use event::{Event, EventKind};
pub use handle::{ConsolePipes, Controls, Fault, Handle, Outcome};
pub use status::{Delays, Standing, Statistics, Status};
