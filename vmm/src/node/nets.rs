//! The machine's network ports on this host.

use std::collections::VecDeque;
use std::os::unix::ffi::OsStrExt;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use backends::Health;
use backends::net::{Port, announcement};
use proto::log::Packet;
use proto::spec::NicSpec;
use proto::wire;
use tokio::task::JoinSet;
use tokio::time::sleep;

use crate::Error;
use crate::config::{NetConfig, NetPort};
use crate::vcpu::{Arrival, Lead, Shared};

/// With this many waiting for the guest, further frames stay in the host's own queue.
const MAX_WAITING_PACKETS: usize = 512;
const FULL_POLL: Duration = Duration::from_millis(1);
/// How many of the frames that reach a backup's port it remembers.
const MAX_OVERHEARD: usize = 256;
/// A frame that came this long before the primary's last word may be missing from its log.
const OVERHEARD_MARGIN: Duration = Duration::from_millis(20);
/// The gaps between announcements, in case one is lost or a switch port is slow to come up.
const ANNOUNCEMENT_GAPS_MS: [u64; 5] = [50, 100, 200, 400, 800];

type Overheard = VecDeque<(Packet, Instant)>;

struct Nic {
    config: NetPort,
    mac: [u8; 6],
    port: Port,
    /// On a backup, the latest frames for the guest. `None` once live.
    overheard: Mutex<Option<Overheard>>,
}

pub(crate) struct Nets {
    nics: Vec<Arc<Nic>>,
    tasks: JoinSet<()>,
}

impl Nic {
    fn overheard(&self) -> MutexGuard<'_, Option<Overheard>> {
        self.overheard.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn is_for_guest(&self, frame: &[u8]) -> bool {
        let (Some(to), Some(from)) = (frame.get(..6), frame.get(6..12)) else { return false };
        (to == self.mac || to[0] & 1 == 1) && from != self.mac
    }

    async fn receive(self: Arc<Self>, nic: u8, shared: Arc<Shared>) {
        loop {
            let packet = Packet { nic, frame: self.port.recv().await };
            match &mut *self.overheard() {
                None => deliver(&shared, packet, Instant::now()),
                Some(overheard) if self.is_for_guest(&packet.frame) => {
                    overheard.drain(..(overheard.len() + 1).saturating_sub(MAX_OVERHEARD));
                    overheard.push_back((packet, Instant::now()));
                }
                Some(_) => {}
            }
            while shared.waiting_packets[usize::from(nic)].load(Relaxed) >= MAX_WAITING_PACKETS {
                sleep(FULL_POLL).await;
            }
            tokio::task::coop::consume_budget().await;
        }
    }

    fn announce(&self) {
        announcement(self.mac).into_iter().for_each(|frame| self.port.send(frame));
    }
}

fn deliver(shared: &Shared, packet: Packet, at: Instant) {
    shared.waiting_packets[usize::from(packet.nic)].fetch_add(1, Relaxed);
    shared.lead(Lead::Arrival(Arrival::Packet { packet, at }));
}

impl Nets {
    /// A backup `beside_primary` may find its tap in the primary's hands, and waits for it.
    pub(crate) fn open(
        configs: &[NetConfig],
        specs: &[NicSpec],
        beside_primary: bool,
    ) -> Result<Self, Error> {
        let open = |(config, spec): (&NetConfig, &NicSpec)| {
            let port = match &config.port {
                NetPort::Tap(name) if beside_primary => {
                    Port::tap(name).or_else(|_| Port::tap_on_takeover(name))
                }
                NetPort::Tap(name) => Port::tap(name),
                NetPort::Socket(path) => Port::socket(path),
            };
            let (config, overheard) = (config.port.clone(), Mutex::new(Some(VecDeque::new())));
            Ok(Arc::new(Nic {
                config,
                mac: spec.mac,
                port: port.map_err(Error::input)?,
                overheard,
            }))
        };
        let nics = configs.iter().zip(specs).map(open).collect::<Result<_, Error>>()?;
        Ok(Self { nics, tasks: JoinSet::new() })
    }

    pub(super) fn listen(&mut self, shared: &Arc<Shared>) {
        for (index, nic) in (0..).zip(&self.nics) {
            self.tasks.spawn(nic.clone().receive(index, shared.clone()));
        }
    }

    /// Tells the network where the guest now is. Frames that reached this host since the last
    /// primary was `heard` go to the guest: a client would take 200 ms to send them again.
    pub(super) fn go_live(&mut self, shared: &Shared, heard: Instant) {
        for nic in &self.nics {
            let overheard = nic.overheard().take().unwrap_or_default();
            let recent = overheard.into_iter().filter(|(_, at)| *at + OVERHEARD_MARGIN >= heard);
            recent.for_each(|(packet, at)| deliver(shared, packet, at));
            nic.announce();
            let nic = nic.clone();
            self.tasks.spawn(async move {
                for gap in ANNOUNCEMENT_GAPS_MS {
                    sleep(Duration::from_millis(gap)).await;
                    nic.announce();
                }
            });
        }
    }

    pub(super) fn send(&self, packet: Packet) {
        if let Some(nic) = self.nics.get(usize::from(packet.nic)) {
            nic.port.send(packet.frame);
        }
    }

    /// Closes the ports, so that a successor on this host can open them.
    pub(super) async fn close(&mut self) {
        self.tasks.shutdown().await;
        self.nics.clear();
    }

    pub(super) fn ports(&self) -> Vec<wire::Port> {
        let port = |nic: &Arc<Nic>| match &nic.config {
            NetPort::Tap(name) => wire::Port::Tap(name.clone()),
            NetPort::Socket(path) => wire::Port::Socket(path.as_os_str().as_bytes().into()),
        };
        self.nics.iter().map(port).collect()
    }

    /// Each port's name and health.
    pub(super) fn health(&self) -> impl Iterator<Item = (String, Health)> {
        self.nics.iter().map(|nic| {
            let name = match &nic.config {
                NetPort::Tap(name) => format!("tap {name}"),
                NetPort::Socket(_) => "the user-mode network".into(),
            };
            (name, nic.port.health().borrow().clone())
        })
    }
}
