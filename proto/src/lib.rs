//! Messages, inputs, outputs and stored formats.
//!
//! Everything here is plain data, in its newest version. `codec` encodes it in the version that a
//! machine speaks, and `v1` keeps version 1 as it was released. Postcard encodes an enum by the
//! position of its variants, so a new variant goes at the end.

#![forbid(unsafe_code)]

pub mod aligned;
pub mod archive;
pub mod bounded;
pub mod cluster;
pub mod codec;
pub mod io;
pub mod log;
pub mod offload;
pub mod page_set;
pub mod protocol;
pub mod settings;
pub mod sidecar;
pub mod spec;
mod v1;
pub mod wire;
