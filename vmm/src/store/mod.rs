//! Machines in files: snapshots and recordings.

mod archive;
mod recording;
pub(crate) mod snapshot;

pub(crate) use archive::Still;
pub(crate) use recording::Recorder;
pub use recording::{Replayed, replay};
