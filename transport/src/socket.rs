//! Opens TCP sockets for links, whose traffic comes in bursts that the guest waits for.

use std::io;
use std::net::SocketAddr;
use std::os::fd::AsFd;

use rustix::net::sockopt::{set_tcp_congestion, tcp_congestion};
use tokio::net::{TcpSocket, TcpStream};

/// Replaces BBR, which spreads each burst over time. Call it on a listener, or before connecting:
/// a connection that began with BBR stays paced.
pub(crate) fn avoid_pacing(socket: impl AsFd) {
    if tcp_congestion(&socket).is_ok_and(|name| name.starts_with("bbr")) {
        // Every kernel has Reno. If this host forbids it, the link is only slower.
        let _ = set_tcp_congestion(&socket, "reno");
    }
}

/// Connects to the first address that answers, or fails as the last one did.
pub(crate) async fn connect(candidates: &[SocketAddr]) -> io::Result<TcpStream> {
    let mut outcome = Err(io::Error::new(io::ErrorKind::InvalidInput, "the name has no address"));
    for &address in candidates {
        outcome = connect_to(address).await;
        if outcome.is_ok() {
            break;
        }
    }
    outcome
}

async fn connect_to(address: SocketAddr) -> io::Result<TcpStream> {
    let socket = if address.is_ipv4() { TcpSocket::new_v4()? } else { TcpSocket::new_v6()? };
    avoid_pacing(&socket);
    socket.connect(address).await
}

#[cfg(test)]
mod tests {
    use std::io::Write;
    use std::net::TcpListener;

    use super::*;

    #[tokio::test]
    async fn a_listener_replaces_bbr_for_its_connections_and_keeps_any_other_choice() {
        for (chosen, expected) in [("bbr", "reno"), ("cubic", "cubic")] {
            let listener = TcpListener::bind("127.0.0.1:0").unwrap();
            if set_tcp_congestion(&listener, chosen).is_err() {
                writeln!(io::stderr(), "SKIPPED: a link with {chosen}: this host lacks it")
                    .unwrap();
                continue;
            }
            avoid_pacing(&listener);
            let client = connect(&[listener.local_addr().unwrap()]).await.unwrap();
            assert_eq!(tcp_congestion(listener.accept().unwrap().0).unwrap(), expected);
            assert_ne!(tcp_congestion(client).unwrap(), "bbr");
        }
    }

    #[tokio::test]
    async fn an_address_that_refuses_is_passed_over() {
        let (closed, open) =
            (TcpSocket::new_v4().unwrap(), TcpListener::bind("127.0.0.1:0").unwrap());
        closed.bind("127.0.0.1:0".parse().unwrap()).unwrap();
        let (closed, open) = (closed.local_addr().unwrap(), open.local_addr().unwrap());
        assert_eq!(connect(&[closed, open, closed]).await.unwrap().peer_addr().unwrap(), open);
        assert_eq!(connect(&[closed]).await.unwrap_err().kind(), io::ErrorKind::ConnectionRefused);
    }
}
