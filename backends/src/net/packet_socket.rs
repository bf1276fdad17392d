//! Unix sockets that keep message boundaries, between replicas and the user-mode network.
//!
//! One message is one frame, as on a tap. A replica that is killed never leaves half of one.

use std::io;
use std::os::fd::OwnedFd;
use std::path::Path;

use rustix::net::{
    AddressFamily, RecvFlags, SendFlags, SocketAddrUnix, SocketFlags, SocketType, sockopt,
};

const FLAGS: SocketFlags = SocketFlags::NONBLOCK.union(SocketFlags::CLOEXEC);
/// Asked for; the kernel may grant less.
const SEND_BUFFER_BYTES: usize = 1 << 20;

pub fn connect(path: &Path) -> io::Result<OwnedFd> {
    let socket = new()?;
    sockopt::set_socket_send_buffer_size(&socket, SEND_BUFFER_BYTES)?;
    rustix::net::connect(&socket, &SocketAddrUnix::new(path)?)?;
    Ok(socket)
}

pub fn send(socket: &OwnedFd, frame: &[u8]) -> io::Result<usize> {
    Ok(rustix::net::send(socket, frame, SendFlags::NOSIGNAL)?)
}

/// The end of the connection is an error, since nobody sends an empty frame.
pub fn recv(socket: &OwnedFd, buffer: &mut [u8]) -> io::Result<usize> {
    match rustix::net::recv(socket, buffer, RecvFlags::empty())? {
        (0, _) => Err(io::ErrorKind::ConnectionReset.into()),
        (length, _) => Ok(length),
    }
}

fn new() -> io::Result<OwnedFd> {
    Ok(rustix::net::socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, FLAGS, None)?)
}
