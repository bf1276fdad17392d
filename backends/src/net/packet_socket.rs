//! Unix sockets that keep message boundaries, between replicas and the user-mode network.
//!
//! A message is one frame, as on a tap, or a [bundle](super::bundle). A replica that is
//! killed never leaves half of one.

use std::os::fd::OwnedFd;
use std::os::unix::fs::{FileTypeExt, PermissionsExt};
use std::path::Path;
use std::{fs, io};

use bytes::Bytes;
use rustix::net::{
    AddressFamily, RecvFlags, SendFlags, SocketAddrUnix, SocketFlags, SocketType, sockopt,
};

const FLAGS: SocketFlags = SocketFlags::NONBLOCK.union(SocketFlags::CLOEXEC);
/// Asked for; the kernel may grant less.
const SEND_BUFFER_BYTES: usize = 1 << 20;
const BACKLOG: i32 = 64;

/// Listens where only this user can connect. Replaces a socket that a dead process left behind.
pub fn listen(path: &Path) -> io::Result<OwnedFd> {
    let is_socket = fs::symlink_metadata(path).is_ok_and(|file| file.file_type().is_socket());
    if is_socket
        && connect(path).is_err_and(|cause| cause.kind() == io::ErrorKind::ConnectionRefused)
    {
        fs::remove_file(path)?;
    }
    let socket = new()?;
    rustix::net::bind(&socket, &SocketAddrUnix::new(path)?)?;
    // Nobody can connect until it listens.
    fs::set_permissions(path, fs::Permissions::from_mode(0o600))?;
    rustix::net::listen(&socket, BACKLOG)?;
    Ok(socket)
}

pub fn accept(listener: &OwnedFd) -> io::Result<OwnedFd> {
    enlarge(rustix::net::accept_with(listener, FLAGS)?)
}

pub fn connect(path: &Path) -> io::Result<OwnedFd> {
    let socket = new()?;
    rustix::net::connect(&socket, &SocketAddrUnix::new(path)?)?;
    enlarge(socket)
}

pub fn send(socket: &OwnedFd, frame: &[u8]) -> io::Result<usize> {
    Ok(rustix::net::send(socket, frame, SendFlags::NOSIGNAL)?)
}

/// The end of the connection is an error, since nobody sends an empty frame.
pub fn recv(socket: &OwnedFd) -> io::Result<Option<Bytes>> {
    super::read_message(|buffer| match rustix::net::recv(socket, buffer, RecvFlags::empty())? {
        (_, 0) => Err(io::ErrorKind::ConnectionReset.into()),
        (_, length) => Ok(length),
    })
}

fn new() -> io::Result<OwnedFd> {
    Ok(rustix::net::socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, FLAGS, None)?)
}

fn enlarge(socket: OwnedFd) -> io::Result<OwnedFd> {
    sockopt::set_socket_send_buffer_size(&socket, SEND_BUFFER_BYTES)?;
    Ok(socket)
}
