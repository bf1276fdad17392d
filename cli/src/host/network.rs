//! Runs a user-mode network for `--net user`.

use std::net::{Ipv4Addr, TcpListener};
use std::path::{Path, PathBuf};
use std::time::Duration;

use backends::net::{Forward, Nat};
use tokio::sync::oneshot;
use tokio::task::JoinSet;
use vmm::Error;

use crate::journal::Journal;

const PORT_RETRY: Duration = Duration::from_millis(20);

/// Stops when dropped.
pub struct UserNetwork {
    socket: PathBuf,
    forwards: Vec<Forward>,
    /// Tells a network on standby to take its forwarded ports.
    live: Option<oneshot::Sender<()>>,
    task: JoinSet<()>,
}

impl UserNetwork {
    pub fn new(socket: PathBuf, forwards: Vec<Forward>) -> Self {
        Self { socket, forwards, live: None, task: JoinSet::new() }
    }

    /// On `standby` it leaves the forwarded ports alone until [`Self::go_live`].
    pub fn start(&mut self, standby: bool) -> Result<(), Error> {
        let deferred = standby && !self.forwards.is_empty();
        let nat = Nat::bind(&self.socket, if deferred { &[] } else { &self.forwards });
        let nat = nat.map_err(|error| Error::Input(error.to_string()))?;
        if !deferred {
            self.task.spawn_local(nat.run());
            return Ok(());
        }
        let (sender, live) = oneshot::channel();
        self.live = Some(sender);
        let (socket, forwards) = (self.socket.clone(), self.forwards.clone());
        self.task.spawn_local(async move {
            tokio::select! {
                () = nat.run() => {}
                _ = async { (live.await, ports_free(&forwards).await) } => {}
            }
            run_with_ports(&socket, &forwards).await;
        });
        Ok(())
    }

    pub fn go_live(&mut self, journal: &Journal) {
        let Some(live) = self.live.take() else { return };
        if let Some(port) = taken_port(&self.forwards) {
            journal.say(format!("port {port} is in use; it is forwarded as soon as it is free"));
        }
        let _ = live.send(());
    }
}

fn taken_port(forwards: &[Forward]) -> Option<u16> {
    forwards
        .iter()
        .map(|forward| forward.host_port)
        .find(|&port| TcpListener::bind((Ipv4Addr::LOCALHOST, port)).is_err())
}

/// An old primary on this host keeps its ports until it has exited.
async fn ports_free(forwards: &[Forward]) {
    while taken_port(forwards).is_some() {
        tokio::time::sleep(PORT_RETRY).await;
    }
}

/// Until this succeeds, the replica reports that its network port fails.
async fn run_with_ports(socket: &Path, forwards: &[Forward]) {
    loop {
        match Nat::bind(socket, forwards) {
            Ok(nat) => return nat.run().await,
            Err(_) => tokio::time::sleep(PORT_RETRY).await,
        }
    }
}
