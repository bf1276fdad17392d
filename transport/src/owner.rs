//! Finds which user holds the other end of a loopback connection, from the kernel's socket table.

use std::fs::File;
use std::io::{self, BufRead, BufReader};
use std::net::{IpAddr, Ipv4Addr, SocketAddr};

use tokio::net::TcpStream;
use tokio::sync::Semaphore;

const TABLES: [&str; 2] = ["/proc/net/tcp", "/proc/net/tcp6"];
/// A table is not read atomically, and may skip a row while other sockets come and go.
const ATTEMPTS: usize = 3;

/// A search outlives a handshake that is displaced, so searches need a limit of their own.
static SEARCHES: Semaphore = Semaphore::const_new(2);

pub(crate) async fn is_same_user(stream: &TcpStream) -> io::Result<bool> {
    let (ours, theirs) = (canonical(stream.local_addr()?), canonical(stream.peer_addr()?));
    // The kernel walks its whole hash table for this, which takes milliseconds.
    let permit = SEARCHES.acquire().await;
    let search = move || {
        let _permit = permit;
        find_owner(theirs, ours)
    };
    let owner = tokio::task::spawn_blocking(search).await??;
    Ok(owner == rustix::process::geteuid().as_raw())
}

/// Whether a client comes from the address that the kernel picks for it. The user-mode network
/// picks another for what it relays from a guest, which must not pass for the user who runs it.
pub(crate) fn has_usual_source(local: SocketAddr, peer: SocketAddr) -> bool {
    let source = peer.ip().to_canonical();
    source == Ipv4Addr::LOCALHOST || source == local.ip().to_canonical()
}

fn find_owner(local: SocketAddr, remote: SocketAddr) -> io::Result<u32> {
    for table in TABLES.iter().cycle().take(ATTEMPTS * TABLES.len()) {
        // A kernel without IPv6 has no second table.
        let Ok(file) = File::open(table) else { continue };
        for row in BufReader::new(file).lines() {
            if let Some(owner) = owner_in_row(&row?, local, remote) {
                return Ok(owner);
            }
        }
    }
    Err(io::Error::other("its socket is not open in /proc/net/tcp"))
}

fn owner_in_row(row: &str, local: SocketAddr, remote: SocketAddr) -> Option<u32> {
    let mut fields = row.split_ascii_whitespace();
    if parse_address(fields.nth(1)?)? != local || parse_address(fields.next()?)? != remote {
        return None;
    }
    let (uid, inode) = (fields.nth(4)?, fields.nth(1)?);
    // A socket that its process has closed has no inode, and is listed as root's.
    if inode == "0" { None } else { uid.parse().ok() }
}

/// An address is printed as 32-bit words in the host's byte order.
fn parse_address(field: &str) -> Option<SocketAddr> {
    let (words, port) = field.split_once(':')?;
    let mut octets = Vec::new();
    for start in (0..words.len()).step_by(8) {
        octets.extend(u32::from_str_radix(words.get(start..start + 8)?, 16).ok()?.to_ne_bytes());
    }
    let ip = match <[u8; 4]>::try_from(&octets[..]) {
        Ok(short) => IpAddr::from(short),
        Err(_) => IpAddr::from(<[u8; 16]>::try_from(&octets[..]).ok()?),
    };
    Some(canonical(SocketAddr::new(ip, u16::from_str_radix(port, 16).ok()?)))
}

fn canonical(address: SocketAddr) -> SocketAddr {
    SocketAddr::new(address.ip().to_canonical(), address.port())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn owner(local: &str, remote: &str, uid_timeout_inode: &str) -> Option<u32> {
        let row = format!(" 3: {local}:1F90 {remote}:0050 01 0:0 00:0 0 {uid_timeout_inode} 1");
        owner_in_row(&row, ([127, 0, 0, 1], 8080).into(), ([127, 0, 0, 2], 80).into())
    }

    #[test]
    fn only_the_open_socket_with_both_addresses_counts() {
        assert_eq!(owner("0100007F", "0200007F", "1000 0 4711"), Some(1000));
        assert_eq!(owner("0200007F", "0100007F", "1000 0 4711"), None);
        assert_eq!(owner("0100007F", "0200007F", "0 0 0"), None);
    }

    #[test]
    fn an_ipv6_socket_may_hold_an_ipv4_connection() {
        let mapped = |word| format!("0000000000000000FFFF0000{word}");
        assert_eq!(owner(&mapped("0100007F"), &mapped("0200007F"), "7 0 4711"), Some(7));
    }
}
