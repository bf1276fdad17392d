//! Replicas that each have a folder of their own, and a relay that can stand between two.

use std::io::Write;
use std::path::PathBuf;

use proto::wire::{Frame, Hello, Verdict, Welcome};
use transport::{Key, Listener};

use crate::support::{Machine, PATIENT, Place};

pub fn skip(test: &str, why: &str) {
    std::io::stderr().write_all(format!("SKIPPED: {test}: {why}\n").as_bytes()).unwrap();
}

pub fn block_on<T>(future: impl Future<Output = T>) -> T {
    tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap().block_on(future)
}

/// A line of /proc/PID/status, without its name.
pub fn process_field(pid: u32, name: &str) -> Option<String> {
    let status = std::fs::read_to_string(format!("/proc/{pid}/status")).ok()?;
    status.lines().find_map(|line| Some(line.strip_prefix(name)?.strip_prefix(':')?.trim().into()))
}

/// Two hosts with a key and an arbiter in common.
pub struct Hosts {
    pub first: Place,
    pub second: Place,
    pub key: Key,
    pub key_file: PathBuf,
}

impl Hosts {
    pub fn new() -> Self {
        let (first, second) = (Place::new(), Place::new());
        std::fs::create_dir(first.path("arbiter")).unwrap();
        let key_file = first.path("key");
        Self { key: Key::generate_file(&key_file).unwrap(), key_file, first, second }
    }

    /// Also returns its address. Its guest starts at once.
    pub fn primary(&self, flags: &str) -> (Machine<'_>, String) {
        let arbiter = self.first.path("arbiter");
        let common = format!("--listen 127.0.0.1:0 --key key --arbiter {}", arbiter.display());
        let mut primary =
            self.first.start(&format!("primary {common} --backups 0 {PATIENT} {flags}"));
        let address = primary.event("listening", 1)["address"].as_str().unwrap().into();
        (primary, address)
    }

    pub fn backup_line(&self, address: &str) -> String {
        format!("backup --primary {address} --key {}", self.key_file.display())
    }

    pub fn backup(&self, address: &str, flags: &str) -> Machine<'_> {
        self.second.spawn(self.second.machine(&format!("{} {flags}", self.backup_line(address))))
    }

    pub fn listen(&self) -> (Listener, String) {
        let listener = Listener::bind("127.0.0.1:0", Some(self.key.clone())).unwrap();
        let address = listener.local_addr().to_string();
        (listener, address)
    }

    /// Passes one join on to `primary`, with changes, until either end or `tamper` has had enough.
    pub async fn relay(
        &self,
        listener: &mut Listener,
        primary: &str,
        tamper: &mut impl Tamper,
    ) -> Result<(), transport::Error> {
        let (mut from_backup, mut to_backup) = listener.accept().await.split();
        let (mut from_primary, mut to_primary) =
            transport::connect(primary, Some(&self.key)).await?.split();
        let mut hello = from_backup.recv().await?;
        tamper.hello(&mut hello);
        to_primary.send(&hello).await?;
        let mut welcome = from_primary.recv().await?;
        tamper.welcome(&mut welcome);
        to_backup.send(&welcome).await?;
        to_primary.send(&from_backup.recv::<Verdict>().await?).await?;
        loop {
            tokio::select! {
                frame = from_backup.recv::<Frame>() => to_primary.send(&frame?).await?,
                frame = from_primary.recv() => {
                    let Some(frames) = tamper.frame(frame?) else { return Ok(()) };
                    frames.iter().try_for_each(|frame| to_backup.queue(frame))?;
                    to_backup.flush().await?;
                }
            }
        }
    }
}

pub trait Tamper {
    fn hello(&mut self, _: &mut Hello) {}

    fn welcome(&mut self, _: &mut Welcome) {}

    /// What the backup gets in place of one of the primary's frames. `None` cuts the link.
    fn frame(&mut self, frame: Frame) -> Option<Vec<Frame>> {
        Some(vec![frame])
    }
}
