//! Messages, inputs, outputs and stored formats.
//!
//! Everything here is plain data. Postcard encodes an enum by the position of its variants, so a
//! new variant goes at the end, and any other change needs a new version.

#![forbid(unsafe_code)]

pub mod archive;
pub mod bounded;
pub mod cluster;
pub mod io;
pub mod log;
pub mod protocol;
pub mod settings;
pub mod spec;
pub mod wire;
