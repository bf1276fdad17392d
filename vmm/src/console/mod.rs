//! The guest's console, outside the machine.
//!
//! Bytes carry offsets in both directions. A client stays connected to every replica, takes each
//! byte from whichever sends it first, and repeats its keys to a replica that goes live.

mod client;
mod hub;
mod ring;

use std::time::Duration;

pub use client::follow_console;
pub(crate) use client::serve_pipes;
pub(crate) use hub::{Hub, Reach, SessionId};
pub(crate) use ring::Ring;

/// Both ends of a connection speak at least this often.
const HEARTBEAT: Duration = Duration::from_secs(1);
/// A connection that is silent for this long is dropped.
const SILENCE: Duration = Duration::from_secs(10);
