//! Sends and receives Ethernet frames, and rides out a link that is full, down or gone.
//!
//! Frames normally go straight to the descriptor. A task of the port's own sends those that had
//! to be held, watches the link, and opens it again when it has been lost.

use std::collections::VecDeque;
use std::io;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use bytes::Bytes;
use proto::offload::Header;
use proto::spec::NicSpec;
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::sync::{Notify, watch};
use tokio::task::AbortHandle;

use super::tap::Tap;
use super::{Error, MIN_FRAME_BYTES, bundle, packet_socket, read_message};
use crate::health::{FailureKind, Health, Monitor};

/// The most frames that wait for the link. Later ones are dropped, as by any full queue.
pub const MAX_HELD_FRAMES: usize = 4096;
const MAX_HELD_BYTES: usize = 16 << 20;
/// Ends a discard even if frames keep coming. A tap queues 1000 by default.
const MAX_DISCARDED_FRAMES: usize = 16 << 10;
const CHECK_INTERVAL: Duration = Duration::from_millis(250);
const RETRY_INTERVAL: Duration = Duration::from_millis(20);

/// A tap that has come back may be put on its bridge only a moment later. Held frames wait for that.
const SETTLING_TIME: Duration = Duration::from_millis(100);

type Link = Arc<AsyncFd<OwnedFd>>;

/// Must be opened inside a tokio runtime. For an interface with offloads, each frame that it takes or
/// gives follows an offload header.
pub struct Port {
    common: Arc<Common>,
    keeper: AbortHandle,
}

struct Common {
    endpoint: Endpoint,
    nic: NicSpec,
    /// `None` while it is lost.
    link: watch::Sender<Option<Link>>,
    state: Mutex<State>,
    /// The frames of the last message that have not been taken yet.
    arrived: Mutex<VecDeque<Bytes>>,
    health: Monitor,
    wake_keeper: Notify,
}

#[derive(Default)]
struct State {
    held: VecDeque<Bytes>,
    held_bytes: usize,
    dropped: u64,
    /// The link belongs to another replica for now.
    dormant: bool,
    /// The tap has been down or missing since frames last left.
    was_away: bool,
}

enum Endpoint {
    Tap(Tap),
    Socket(PathBuf),
}

impl Port {
    /// Opens a tap that already exists. One that is down opens, and is reported as failing.
    pub fn tap(name: &str, nic: NicSpec) -> Result<Self, Error> {
        Self::open(Endpoint::Tap(Tap::find(name)?), nic)
    }

    /// For a backup on its primary's host. A tap admits one process, so this port opens it only
    /// when it first sends.
    pub fn tap_on_takeover(name: &str, nic: NicSpec) -> Result<Self, Error> {
        Ok(Self::start(Endpoint::Tap(Tap::find(name)?), nic, None))
    }

    /// Connects to the user-mode network.
    pub fn socket(path: impl AsRef<Path>, nic: NicSpec) -> Result<Self, Error> {
        Self::open(Endpoint::Socket(path.as_ref().into()), nic)
    }

    fn open(endpoint: Endpoint, nic: NicSpec) -> Result<Self, Error> {
        let link = endpoint.open(nic)?;
        Ok(Self::start(endpoint, nic, Some(link)))
    }

    fn start(endpoint: Endpoint, nic: NicSpec, link: Option<Link>) -> Self {
        let common = Arc::new(Common {
            endpoint,
            nic,
            state: Mutex::new(State { dormant: link.is_none(), ..State::default() }),
            arrived: Mutex::default(),
            link: watch::Sender::new(link),
            health: Monitor::default(),
            wake_keeper: Notify::new(),
        });
        Self { keeper: tokio::spawn(common.clone().keep()).abort_handle(), common }
    }

    /// The next frame, however long the link is away. Cancel-safe.
    pub async fn recv(&self) -> Bytes {
        if let Some(frame) = self.common.arrived.lock().unwrap().pop_front() {
            return frame;
        }
        let mut links = self.common.link.subscribe();
        loop {
            let link = links.borrow_and_update().clone();
            let Some(link) = link else {
                let _ = links.changed().await;
                continue;
            };
            let read = |fd: &OwnedFd| self.common.read(fd);
            tokio::select! {
                biased;
                outcome = link.async_io(Interest::READABLE, read) => match outcome {
                    Ok(Some(frame)) => return frame,
                    Ok(None) => {}
                    Err(cause) => self.common.fail(self.common.endpoint.explain(cause)),
                },
                _ = links.changed() => {}
            }
        }
    }

    /// A frame that has already arrived, if there is one. Always asks the kernel.
    pub fn try_recv(&self) -> Option<Bytes> {
        self.common.read(self.common.link()?.get_ref()).ok()?
    }

    /// Sends a frame, or holds it until the link takes it. Never waits.
    pub fn send(&self, frame: Bytes) {
        self.send_all([frame]);
    }

    /// The same for a few frames, which the user-mode network may get as one message.
    pub fn send_all(&self, frames: impl IntoIterator<Item = Bytes>) {
        let state = &mut *self.common.state.lock().unwrap();
        let keeper_has_them = !state.held.is_empty();
        state.dormant = false;
        for frame in frames {
            let is_full = state.held.len() == MAX_HELD_FRAMES || state.held_bytes >= MAX_HELD_BYTES;
            if !self.common.is_in_bounds(&frame) || is_full {
                state.dropped += 1;
                continue;
            }
            state.held_bytes += frame.len();
            state.held.push_back(frame);
        }
        let write = |link: Link| self.common.write_held(link.get_ref(), state).is_ok();
        if !keeper_has_them && !self.common.link().is_some_and(write) {
            self.common.wake_keeper.notify_one();
        }
    }

    /// Throws away the frames that have arrived and not been read.
    pub fn discard_stale(&self) {
        let Some(link) = self.common.link() else { return };
        for _ in 0..MAX_DISCARDED_FRAMES {
            if self.common.read(link.get_ref()).is_err() {
                break;
            }
        }
    }

    pub fn health(&self) -> watch::Receiver<Health> {
        self.common.health.watch()
    }

    /// How many frames wait for the link.
    pub fn held_frames(&self) -> usize {
        self.common.state.lock().unwrap().held.len()
    }

    /// How many frames [`Self::send`] has dropped.
    pub fn dropped_frames(&self) -> u64 {
        self.common.state.lock().unwrap().dropped
    }
}

impl Drop for Port {
    fn drop(&mut self) {
        self.keeper.abort();
    }
}

impl Common {
    fn link(&self) -> Option<Link> {
        self.link.borrow().clone()
    }

    fn is_in_bounds(&self, frame: &[u8]) -> bool {
        (self.nic.header_bytes() + MIN_FRAME_BYTES..=self.nic.max_packet_bytes())
            .contains(&frame.len())
    }

    fn read(&self, fd: &OwnedFd) -> io::Result<Option<Bytes>> {
        let mut arrived = self.arrived.lock().unwrap();
        if arrived.is_empty() {
            match self.endpoint {
                Endpoint::Tap(_) => {
                    arrived.extend(read_message(|buffer| Ok(rustix::io::read(fd, buffer)?))?);
                }
                Endpoint::Socket(_) => {
                    let Some(message) = packet_socket::recv(fd)? else { return Ok(None) };
                    match (bundle::open(&message), self.nic.offloads) {
                        (Some(packets), true) => arrived.extend(packets),
                        (Some(_), false) => {}
                        (None, true) => arrived.push_back(
                            [&Header::default().to_bytes()[..], &message].concat().into(),
                        ),
                        (None, false) => arrived.push_back(message),
                    }
                }
            }
            arrived.retain(|frame| self.is_in_bounds(frame));
        }
        Ok(arrived.pop_front())
    }

    /// Sends held frames until none is left, or the link takes no more.
    fn write_held(
        &self,
        fd: &OwnedFd,
        State { held, held_bytes, .. }: &mut State,
    ) -> io::Result<()> {
        while let Some(frame) = held.front() {
            let count = match self.endpoint {
                Endpoint::Tap(_) => match rustix::io::write(fd, frame) {
                    // The kernel refuses this frame, and holding it would block all later ones.
                    Ok(_) | Err(rustix::io::Errno::INVAL) => 1,
                    Err(errno) => return Err(errno.into()),
                },
                Endpoint::Socket(_) if self.nic.offloads => {
                    let mut message = bundle::start();
                    let added = held.iter().take_while(|frame| bundle::add(&mut message, &[frame]));
                    let count = added.count();
                    packet_socket::send(fd, &message).map(|_| count)?
                }
                Endpoint::Socket(_) => packet_socket::send(fd, frame).map(|_| 1)?,
            };
            *held_bytes -= held.drain(..count).map(|frame| frame.len()).sum::<usize>();
        }
        Ok(())
    }

    fn fail(&self, error: Error) {
        self.state.lock().unwrap().was_away |=
            matches!(error, Error::TapDown(_) | Error::TapMissing(_));
        // A tap that is only down keeps its descriptor.
        if !matches!(error, Error::TapDown(_)) && self.link.send_replace(None).is_some() {
            self.wake_keeper.notify_one();
        }
        self.health.fail(FailureKind::Other, error);
    }

    async fn keep(self: Arc<Self>) {
        while self.state.lock().unwrap().dormant {
            self.wake_keeper.notified().await;
        }
        loop {
            match self.tend().await {
                Ok(()) => {
                    drop(tokio::time::timeout(CHECK_INTERVAL, self.wake_keeper.notified()).await)
                }
                Err(error) => {
                    self.fail(error);
                    tokio::time::sleep(RETRY_INTERVAL).await;
                }
            }
        }
    }

    /// Makes sure that the link is open and up, and sends all that is held.
    async fn tend(&self) -> Result<(), Error> {
        let link = match self.link() {
            Some(link) => link,
            None => {
                let link = self.endpoint.open(self.nic)?;
                self.link.send_replace(Some(link.clone()));
                link
            }
        };
        if let Endpoint::Tap(tap) = &self.endpoint {
            tap.check(link.get_ref())?;
            if std::mem::take(&mut self.state.lock().unwrap().was_away) {
                tokio::time::sleep(SETTLING_TIME).await;
            }
        }
        let send_held = |fd: &OwnedFd| self.write_held(fd, &mut self.state.lock().unwrap());
        let sent = match send_held(link.get_ref()) {
            Err::<(), io::Error>(cause) if cause.kind() == io::ErrorKind::WouldBlock => {
                link.async_io(Interest::WRITABLE, send_held).await
            }
            outcome => outcome,
        };
        sent.map_err(|cause| self.endpoint.explain(cause))?;
        self.health.recover();
        Ok(())
    }
}

impl Endpoint {
    fn open(&self, nic: NicSpec) -> Result<Link, Error> {
        let fd = match self {
            Self::Tap(tap) => tap.open(nic.offloads)?,
            Self::Socket(path) => {
                packet_socket::connect(path).map_err(|cause| self.explain(cause))?
            }
        };
        crate::sys::register(fd).map(Arc::new).map_err(|cause| self.explain(cause))
    }

    fn explain(&self, cause: io::Error) -> Error {
        match self {
            Self::Tap(tap) => tap.explain(cause),
            Self::Socket(path) => Error::NatUnreachable(path.clone(), cause),
        }
    }
}
