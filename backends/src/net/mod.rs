//! The host's side of a guest's network card: a [`Port`] to a tap device or to the user-mode
//! network, [`Nat`].

mod announce;
mod bundle;
mod nat;
mod packet_socket;
mod port;
mod tap;

use std::io;
use std::path::PathBuf;

use bytes::Bytes;
use rustix::buffer::{SpareCapacity, spare_capacity};

pub use self::announce::announcement;
pub use self::nat::{Forward, Nat};
pub use self::port::{MAX_HELD_FRAMES, Port};
pub use self::tap::turn_offloads_off;
pub use crate::Health;

/// A bare Ethernet header. Shorter frames are dropped in both directions, as are too long ones.
const MIN_FRAME_BYTES: usize = 14;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(
        "there is no tap named {0}; create it with `sudo ip tuntap add {0} mode tap user $USER` \
         and `sudo ip link set {0} up`"
    )]
    TapMissing(String),
    #[error("{0} is not a single-queue tap; make one with `sudo ip tuntap add NAME mode tap`")]
    NotATap(String),
    #[error("another process has the tap {0} open; stop it, or give this replica its own tap")]
    TapBusy(String),
    #[error(
        "the tap {0} belongs to another user; create it with `sudo ip tuntap add {0} mode tap \
         user $USER`"
    )]
    TapDenied(String),
    #[error("the tap {0} is down; bring it up with `sudo ip link set {0} up`")]
    TapDown(String),
    #[error("cannot use the tap {0}: {1}; check it with `ip link show {0}`")]
    Tap(String, io::Error),
    #[error("cannot open /dev/net/tun: {0}; run `sudo modprobe tun`, and make that file mode 0666")]
    NoTun(io::Error),
    #[error("cannot reach the user-mode network at {0}: {1}; check that its process is running")]
    NatUnreachable(PathBuf, io::Error),
    #[error(
        "cannot start the user-mode network at {0}: {1}; choose a short path that is not in use"
    )]
    NatSocket(PathBuf, io::Error),
    #[error("cannot forward from 127.0.0.1:{0}: {1}; choose a free host port above 1023")]
    Forward(u16, io::Error),
}

/// The MTU of a tap, which need not be free.
pub fn tap_mtu(name: &str) -> Result<u16, Error> {
    tap::Tap::find(name)?.mtu()
}

/// `None` for a message that is dropped.
fn read_message(
    read: impl FnOnce(SpareCapacity<u8>) -> io::Result<usize>,
) -> io::Result<Option<Bytes>> {
    const MAX_BYTES: usize = bundle::MAX_BUNDLE_BYTES;
    // One byte more, to tell a message that was cut short.
    let mut message = Vec::with_capacity(MAX_BYTES + 1);
    read(spare_capacity(&mut message))?;
    let is_in_bounds = (MIN_FRAME_BYTES..=MAX_BYTES).contains(&message.len());
    Ok(is_in_bounds.then(|| message.into_boxed_slice().into()))
}
