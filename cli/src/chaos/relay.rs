//! A loopback relay in front of a replica, so that its links can be cut without root.

use std::cell::RefCell;
use std::io;
use std::net::Ipv4Addr;
use std::rc::Rc;
use std::time::Duration;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::tcp::{OwnedReadHalf, OwnedWriteHalf};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;
use tokio::task::JoinSet;

const BUFFER_BYTES: usize = 64 << 10;
const MAX_LINKS: usize = 64;
const ACCEPT_RETRY: Duration = Duration::from_millis(10);

/// What one end of a link receives.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Flow {
    Open,
    /// Nothing, not even the end of the stream. As with TCP, it all arrives once the link heals.
    Silent,
    Reset,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Cut {
    /// The replica behind the relay: only a primary's links are cut.
    pub to_primary: Flow,
    /// Whoever dialled it.
    pub to_peer: Flow,
}

const WHOLE: Cut = Cut { to_primary: Flow::Open, to_peer: Flow::Open };

#[derive(Default)]
struct Shared {
    target: Option<String>,
    links: Vec<watch::Sender<Cut>>,
}

/// Stops when dropped.
pub struct Relay {
    pub address: String,
    shared: Rc<RefCell<Shared>>,
    _task: JoinSet<()>,
}

impl Relay {
    pub async fn open() -> io::Result<Self> {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await?;
        let address = listener.local_addr()?.to_string();
        let (shared, mut task) = (Rc::<RefCell<Shared>>::default(), JoinSet::new());
        task.spawn_local(accept(listener, shared.clone()));
        Ok(Self { address, shared, _task: task })
    }

    /// Where new connections go. With no target they are closed.
    pub fn aim(&self, target: Option<String>) {
        self.shared.borrow_mut().target = target;
    }

    /// Cuts the links that are open now, but for one that `spare` picks.
    pub fn cut(&self, cut: Cut, spare: Option<usize>) {
        let links = &mut self.shared.borrow_mut().links;
        links.retain(|link| !link.is_closed());
        for (index, link) in links.iter().enumerate() {
            if spare.is_none_or(|pick| pick % links.len() != index) {
                link.send_replace(cut);
            }
        }
    }

    /// A link that was reset at one end is now reset at the other too.
    pub fn heal(&self) {
        for link in &self.shared.borrow().links {
            link.send_modify(|cut| {
                let broken = cut.to_primary == Flow::Reset || cut.to_peer == Flow::Reset;
                *cut = if broken {
                    Cut { to_primary: Flow::Reset, to_peer: Flow::Reset }
                } else {
                    WHOLE
                };
            });
        }
    }
}

async fn accept(listener: TcpListener, shared: Rc<RefCell<Shared>>) {
    let mut tasks = JoinSet::new();
    loop {
        let Ok((peer, _)) = listener.accept().await else {
            tokio::time::sleep(ACCEPT_RETRY).await;
            continue;
        };
        while tasks.try_join_next().is_some() {}
        let mut shared = shared.borrow_mut();
        shared.links.retain(|link| !link.is_closed());
        if let Some(target) = shared.target.clone().filter(|_| tasks.len() < MAX_LINKS) {
            let (link, state) = watch::channel(WHOLE);
            shared.links.push(link);
            tasks.spawn_local(carry(peer, target, state));
        }
    }
}

async fn carry(peer: TcpStream, target: String, mut state: watch::Receiver<Cut>) -> io::Result<()> {
    let primary = TcpStream::connect(target).await?;
    peer.set_nodelay(true)?;
    primary.set_nodelay(true)?;
    let (mut from_peer, mut to_peer) = peer.into_split();
    let (mut from_primary, mut to_primary) = primary.into_split();
    let inward = pump(&mut from_peer, &mut to_primary, state.clone(), |cut| cut.to_primary);
    let outward = pump(&mut from_primary, &mut to_peer, state.clone(), |cut| cut.to_peer);
    let is_reset = |cut: &Cut| cut.to_primary == Flow::Reset || cut.to_peer == Flow::Reset;
    tokio::select! {
        _ = async { tokio::join!(inward, outward) } => return Ok(()),
        _ = state.wait_for(is_reset) => {}
    }
    let reset = async |from: OwnedReadHalf, to, flow: fn(&Cut) -> Flow| {
        let stream = from.reunite(to).map_err(io::Error::other)?;
        drop(state.clone().wait_for(|cut| flow(cut) == Flow::Reset).await);
        // Closing a socket that may not linger sends RST.
        io::Result::Ok(rustix::net::sockopt::set_socket_linger(&stream, Some(Duration::ZERO))?)
    };
    let (first, second) = tokio::join!(
        reset(from_primary, to_primary, |cut| cut.to_primary),
        reset(from_peer, to_peer, |cut| cut.to_peer)
    );
    first.and(second)
}

/// Copies one direction, up to and including its end.
async fn pump(
    from: &mut OwnedReadHalf,
    to: &mut OwnedWriteHalf,
    mut state: watch::Receiver<Cut>,
    flow: fn(&Cut) -> Flow,
) {
    let mut buffer = vec![0; BUFFER_BYTES];
    loop {
        let count = from.read(&mut buffer).await.unwrap_or(0);
        drop(state.wait_for(|cut| flow(cut) == Flow::Open).await);
        if count == 0 || to.write_all(&buffer[..count]).await.is_err() {
            return drop(to.shutdown().await);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    async fn pass(from: &mut TcpStream, to: &mut TcpStream) {
        from.write_u8(7).await.unwrap();
        assert_eq!(to.read_u8().await.unwrap(), 7);
    }

    async fn is_silent(stream: &mut TcpStream) -> bool {
        tokio::time::timeout(Duration::from_millis(50), stream.read_u8()).await.is_err()
    }

    #[tokio::test]
    async fn each_end_of_a_link_gets_its_own_cut() {
        let test = async {
            let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await.unwrap();
            let relay = Relay::open().await.unwrap();
            relay.aim(Some(listener.local_addr().unwrap().to_string()));
            let mut peer = TcpStream::connect(&relay.address).await.unwrap();
            let mut primary = listener.accept().await.unwrap().0;

            relay.cut(Cut { to_primary: Flow::Open, to_peer: Flow::Silent }, None);
            primary.write_u8(1).await.unwrap();
            pass(&mut peer, &mut primary).await;
            assert!(is_silent(&mut peer).await);
            relay.heal();
            assert_eq!(peer.read_u8().await.unwrap(), 1);

            relay.cut(Cut { to_primary: Flow::Reset, to_peer: Flow::Silent }, None);
            assert_eq!(primary.read_u8().await.unwrap_err().kind(), io::ErrorKind::ConnectionReset);
            assert!(is_silent(&mut peer).await);
            relay.heal();
            assert_eq!(peer.read_u8().await.unwrap_err().kind(), io::ErrorKind::ConnectionReset);
        };
        tokio::task::LocalSet::new().run_until(test).await;
    }
}
