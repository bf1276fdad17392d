//! Accepts connections, and keeps strangers from standing in a real peer's way.
//!
//! Handshakes run side by side in a task of their own, each under a time limit. When there are too
//! many, a newcomer displaces the least promising one, so silent connections cannot fill the room.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::io;
use std::net::{IpAddr, SocketAddr, ToSocketAddrs};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use tokio::net::{TcpListener, TcpStream};
use tokio::sync::mpsc;
use tokio::task::{AbortHandle, JoinSet};

use crate::connection::require_loopback_or_key;
use crate::error::Failure;
use crate::{Connection, Error, Key, handshake};

/// The most handshakes under way at once.
pub const MAX_HANDSHAKES: usize = 64;
/// The most authenticated connections that wait for [`Listener::accept`].
const MAX_WAITING: usize = 64;
const REPORTS_PER_WINDOW: u32 = 5;
const REPORT_WINDOW: Duration = Duration::from_secs(10);
/// The pause after a failed accept(2), which usually means that descriptors have run out.
const ACCEPT_PAUSE: Duration = Duration::from_millis(50);

pub struct Listener {
    address: SocketAddr,
    ready: mpsc::Receiver<Connection>,
    reporter: Arc<Mutex<Reporter>>,
    task: AbortHandle,
}

impl Listener {
    /// Listens on `HOST:PORT`. Must be called inside a tokio runtime.
    pub fn bind(address: &str, key: Option<Key>) -> Result<Self, Error> {
        let failed = |cause: io::Error| match cause.kind() {
            io::ErrorKind::InvalidInput => Error::BadAddress(address.into()),
            io::ErrorKind::AddrInUse => Error::PortTaken(address.into()),
            _ => Error::Listen { address: address.into(), cause },
        };
        let candidates: Vec<_> = address.to_socket_addrs().map_err(failed)?.collect();
        require_loopback_or_key(address, &candidates, key.as_ref())?;
        // Only the first: moving on from a taken port would hide the clash.
        let first = candidates.first().ok_or_else(|| Error::BadAddress(address.into()))?;
        let socket = std::net::TcpListener::bind(first).map_err(failed)?;
        crate::socket::avoid_pacing(&socket);
        socket.set_nonblocking(true).map_err(failed)?;
        let socket = TcpListener::from_std(socket).map_err(failed)?;
        let address = socket.local_addr().map_err(failed)?;

        let (admit, ready) = mpsc::channel(MAX_WAITING);
        let reporter = Arc::new(Mutex::new(Reporter::new()));
        let door = Door {
            key,
            admit,
            reporter: reporter.clone(),
            handshakes: JoinSet::new(),
            pending: Vec::new(),
        };
        Ok(Self { address, ready, reporter, task: tokio::spawn(door.run(socket)).abort_handle() })
    }

    pub fn local_addr(&self) -> SocketAddr {
        self.address
    }

    /// Has `report` called with one line for each peer that is turned away, at a limited rate.
    pub fn on_refusal(&self, report: impl FnMut(&str) + Send + 'static) {
        self.reporter.lock().unwrap().report = Box::new(report);
    }

    /// The next peer that has passed the handshake. Cancel-safe.
    pub async fn accept(&mut self) -> Connection {
        match self.ready.recv().await {
            Some(connection) => connection,
            // Only a runtime that is shutting down ends the task before the listener.
            None => std::future::pending().await,
        }
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        self.task.abort();
    }
}

struct Door {
    key: Option<Key>,
    admit: mpsc::Sender<Connection>,
    reporter: Arc<Mutex<Reporter>>,
    handshakes: JoinSet<()>,
    /// Oldest first.
    pending: Vec<Pending>,
}

struct Pending {
    source: IpAddr,
    greeted: Arc<AtomicBool>,
    task: AbortHandle,
}

impl Door {
    async fn run(mut self, socket: TcpListener) {
        loop {
            match socket.accept().await {
                Ok((stream, peer)) => self.start_handshake(stream, peer),
                Err(_) => tokio::time::sleep(ACCEPT_PAUSE).await,
            }
            // Lets the newcomer speak before a burst of later connections can displace it.
            tokio::task::yield_now().await;
        }
    }

    fn start_handshake(&mut self, stream: TcpStream, peer: SocketAddr) {
        while self.handshakes.try_join_next().is_some() {}
        self.pending.retain(|pending| !pending.task.is_finished());
        if self.pending.len() >= MAX_HANDSHAKES {
            self.displace_one();
        }

        let greeted = Arc::new(AtomicBool::new(false));
        let flag = greeted.clone();
        let (key, admit, reporter) = (self.key.clone(), self.admit.clone(), self.reporter.clone());
        let task = self.handshakes.spawn(async move {
            let on_greeting = || flag.store(true, Ordering::Relaxed);
            match handshake::in_time(handshake::server(stream, key.as_ref(), on_greeting)).await {
                // With no room it is closed, and the peer tries again.
                Ok(connection) => drop(admit.try_send(connection)),
                Err(failure) => reporter.lock().unwrap().refused(peer, failure),
            }
        });
        self.pending.push(Pending { source: peer.ip(), greeted, task });
    }

    /// Ends a handshake of the host that has the most: a silent one if possible, and the oldest.
    fn displace_one(&mut self) {
        let mut counts = HashMap::<IpAddr, usize>::new();
        for pending in &self.pending {
            *counts.entry(pending.source).or_default() += 1;
        }
        let promise = |&index: &usize| {
            let Pending { source, greeted, .. } = &self.pending[index];
            (Reverse(counts[source]), greeted.load(Ordering::Relaxed), index)
        };
        if let Some(index) = (0..self.pending.len()).min_by_key(promise) {
            self.pending.remove(index).task.abort();
        }
    }
}

struct Reporter {
    report: Box<dyn FnMut(&str) + Send>,
    window_start: Instant,
    reported: u32,
    omitted: u64,
}

impl Reporter {
    fn new() -> Self {
        Self { report: Box::new(|_| ()), window_start: Instant::now(), reported: 0, omitted: 0 }
    }

    fn refused(&mut self, peer: SocketAddr, failure: Failure) {
        let why = match failure {
            Failure::Refused(why) => why.to_string(),
            Failure::Io(cause) if cause.kind() == io::ErrorKind::TimedOut => {
                "did not finish the handshake in time; check what connects to this port".into()
            }
            // It left by itself, as a check for an open port does.
            Failure::Io(_) => return,
        };
        if self.window_start.elapsed() >= REPORT_WINDOW {
            (self.window_start, self.reported) = (Instant::now(), 0);
        }
        if self.reported == REPORTS_PER_WINDOW {
            self.omitted += 1;
            return;
        }
        self.reported += 1;
        let others = match std::mem::take(&mut self.omitted) {
            0 => String::new(),
            count => format!(" ({count} earlier refusals were not shown)"),
        };
        (self.report)(&format!("refused {peer}, which {why}{others}"));
    }
}
