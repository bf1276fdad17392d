//! The few system calls that rustix does not wrap. All of this crate's unsafe blocks are here.

use std::io;
use std::ops::Range;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};

use libc::{c_int, c_short};
use tokio::io::unix::AsyncFd;

/// Registers a descriptor with the current tokio runtime.
pub fn register(fd: OwnedFd) -> io::Result<AsyncFd<OwnedFd>> {
    // SAFETY: an `OwnedFd` keeps one descriptor open for all its life, and this crate never
    // replaces the one inside an `AsyncFd`.
    Ok(unsafe { AsyncFd::register(fd) }?)
}

/// Adds the file's next `length` bytes from `offset` to `buffer`, which must have room for them.
/// It saves zeroing them first. Returns how many there were.
pub fn read_into_room(
    file: impl AsFd,
    offset: u64,
    length: usize,
    buffer: &mut Vec<u8>,
) -> io::Result<usize> {
    let room = &mut buffer.spare_capacity_mut()[..length];
    let count =
        rustix::io::retry_on_intr(|| Ok(rustix::io::pread(&file, &mut *room, offset)?.0.len()))?;
    // SAFETY: the call has filled that many bytes after the buffer's end.
    unsafe { buffer.set_len(buffer.len() + count) };
    Ok(count)
}

/// Starts to write the file's dirty pages in `range` to the storage, and does not wait for that.
pub fn start_writeback(file: impl AsFd, range: Range<u64>) -> io::Result<()> {
    let (offset, length) = (range.start as i64, (range.end - range.start) as i64);
    let fd = file.as_fd().as_raw_fd();
    // SAFETY: the call takes no pointer, and the descriptor is open.
    match unsafe { libc::sync_file_range(fd, offset, length, libc::SYNC_FILE_RANGE_WRITE) } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}

#[derive(Clone, Copy)]
pub enum Lock {
    Shared,
    Exclusive,
    Released,
}

/// Sets an open file description's lock on `range`. False if another's lock stands in the way.
pub fn set_lock(file: impl AsFd, lock: Lock, range: Range<i64>) -> io::Result<bool> {
    match lock_command(file, libc::F_OFD_SETLK, lock, range) {
        Ok(_) => Ok(true),
        Err(error) if matches!(error.raw_os_error(), Some(libc::EAGAIN | libc::EACCES)) => {
            Ok(false)
        }
        Err(error) => Err(error),
    }
}

/// Whether any other open file description has a lock in `range`.
pub fn is_locked(file: impl AsFd, range: Range<i64>) -> io::Result<bool> {
    // To the kernel, a length of zero means "to the end".
    if range.is_empty() {
        return Ok(false);
    }
    let found = lock_command(file, libc::F_OFD_GETLK, Lock::Exclusive, range)?;
    Ok(c_int::from(found.l_type) != libc::F_UNLCK)
}

fn lock_command(
    file: impl AsFd,
    command: c_int,
    lock: Lock,
    range: Range<i64>,
) -> io::Result<libc::flock> {
    let kind = match lock {
        Lock::Shared => libc::F_RDLCK,
        Lock::Exclusive => libc::F_WRLCK,
        Lock::Released => libc::F_UNLCK,
    };
    let mut request = libc::flock {
        l_type: kind as c_short,
        l_whence: libc::SEEK_SET as c_short,
        l_start: range.start,
        l_len: range.end - range.start,
        l_pid: 0,
    };
    // SAFETY: the descriptor is open, and both lock commands touch only the one `flock`.
    check(unsafe { libc::fcntl(file.as_fd().as_raw_fd(), command, &raw mut request) })?;
    Ok(request)
}

/// Attaches a descriptor of /dev/net/tun to the tap `name`. With `offloads`, each frame follows an
/// offload header, and the kernel leaves checksums and long TCP segments as they are.
pub fn attach_tap(tun: impl AsFd, name: &str, offloads: bool) -> io::Result<()> {
    const ALL: libc::c_uint =
        libc::TUN_F_CSUM | libc::TUN_F_TSO4 | libc::TUN_F_TSO6 | libc::TUN_F_TSO_ECN;
    let (flag, features) = if offloads { (libc::IFF_VNET_HDR, ALL) } else { (0, 0) };
    flags_command(&tun, libc::TUNSETIFF, name, libc::IFF_TAP | libc::IFF_NO_PI | flag)?;
    // A persistent tap keeps both settings from its last user, such as QEMU.
    let (tun, header_bytes) = (tun.as_fd().as_raw_fd(), proto::offload::HEADER_BYTES as c_int);
    // SAFETY: the descriptor is open, and this command only reads the one `c_int`.
    check(unsafe { libc::ioctl(tun, libc::TUNSETVNETHDRSZ, &raw const header_bytes) })?;
    // SAFETY: the descriptor is open, and this command takes its argument by value.
    check(unsafe { libc::ioctl(tun, libc::TUNSETOFFLOAD, libc::c_ulong::from(features)) })
}

/// The `IFF_` flags of the tap that `tun` is attached to. Fails once that tap has been deleted.
pub fn tap_flags(tun: impl AsFd) -> io::Result<c_int> {
    flags_command(tun, libc::TUNGETIFF, "", 0)
}

/// The `IFF_` flags of the interface `name`, in the network namespace of `socket`.
pub fn interface_flags(socket: impl AsFd, name: &str) -> io::Result<c_int> {
    flags_command(socket, libc::SIOCGIFFLAGS as libc::Ioctl, name, 0)
}

/// The MTU of the interface `name`, in the network namespace of `socket`.
pub fn interface_mtu(socket: impl AsFd, name: &str) -> io::Result<c_int> {
    let answer = interface_command(socket, libc::SIOCGIFMTU as libc::Ioctl, name, 0)?;
    // SAFETY: every byte of the union is initialised, and any bits are a valid `c_int`.
    Ok(unsafe { answer.ifr_ifru.ifru_mtu })
}

fn flags_command(
    fd: impl AsFd,
    command: libc::Ioctl,
    name: &str,
    flags: c_int,
) -> io::Result<c_int> {
    let answer = interface_command(fd, command, name, flags)?;
    // SAFETY: every byte of the union is initialised, and any bits are a valid `c_short`.
    Ok(c_int::from(unsafe { answer.ifr_ifru.ifru_flags }))
}

fn interface_command(
    fd: impl AsFd,
    command: libc::Ioctl,
    name: &str,
    flags: c_int,
) -> io::Result<libc::ifreq> {
    // SAFETY: `ifreq` is plain data, for which all zeroes is a valid value.
    let mut request: libc::ifreq = unsafe { std::mem::zeroed() };
    if name.len() >= request.ifr_name.len() {
        return Err(io::Error::from_raw_os_error(libc::ENODEV));
    }
    for (slot, byte) in request.ifr_name.iter_mut().zip(name.bytes()) {
        *slot = byte as libc::c_char;
    }
    request.ifr_ifru.ifru_flags = flags as c_short;
    // SAFETY: the descriptor is open, and each command used above touches only the one `ifreq`.
    check(unsafe { libc::ioctl(fd.as_fd().as_raw_fd(), command, &raw mut request) })?;
    Ok(request)
}

fn check(result: c_int) -> io::Result<()> {
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
}
