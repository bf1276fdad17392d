//! The channel between replicas: framing, batching and authentication.
//!
//! A connection opens with a short preamble in the clear. With a [`Key`], TLS 1.3 follows, in
//! which each end proves that it holds that key. Without one, both ends must be processes of one
//! user on one host. After that, each direction is a sequence of postcard frames, in the
//! [`Version`] of the protocol that the preambles agreed on.

#![forbid(unsafe_code)]

mod connection;
mod error;
mod frame;
mod handshake;
mod key;
mod listener;
mod owner;
mod socket;
mod tls;

pub use connection::{Connection, connect, connect_with};
pub use error::{Error, Refusal};
pub use frame::{MAX_FRAME_BYTES, MAX_QUEUED_BYTES, Reader, Writer};
pub use key::{Key, KeyError};
pub use listener::{Listener, MAX_HANDSHAKES};
pub use proto::codec::{Version, Versioned};
