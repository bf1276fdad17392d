//! A seeded simulator and a model checker for the replication state machines.
//!
//! A [`World`] holds real `replication::Replica`s, each inside a small runtime with a small guest,
//! and everything around them: links, an arbiter, a shared disk, and a checker that sees only what
//! a client or the disk would. It changes by one [`Event`] at a time. [`simulate`] picks the events
//! from a seed, with real timeouts; [`Exploration`] has stateright try every order of a few.

#![forbid(unsafe_code)]

mod checker;
mod environment;
mod guest;
mod model;
mod network;
mod runtime;
mod seeded;
mod weather;
mod world;

pub use checker::{Tally, Violation};
pub use model::{Budget, Exploration};
pub use runtime::Mode;
pub use seeded::simulate;
pub use world::{Event, World};

/// One process's life as a replica. A replica that joins again is a new node.
pub type NodeId = usize;
