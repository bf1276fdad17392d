//! The channel between replicas: framing, batching and authentication.
//!
//! A connection opens with a short preamble in the clear. With a [`Key`], TLS 1.3 follows, in
//! which each end proves that it holds that key. Without one, both ends must be processes of one
//! user on one host. After that, each direction is a sequence of postcard frames.

#![forbid(unsafe_code)]

mod connection;
mod error;
mod frame;
mod handshake;
mod key;
mod listener;
mod owner;
mod tls;

pub use connection::{Connection, connect};
pub use error::{Error, Refusal};
pub use frame::{MAX_FRAME_BYTES, MAX_QUEUED_BYTES, Reader, Writer};
pub use key::{Key, KeyError};
pub use listener::{Listener, MAX_HANDSHAKES};

/// Version of all that replicas say to each other. Builds with the same version can be paired.
pub const PROTOCOL_VERSION: u32 = 1;
