//! A protected Linux guest with Redis, on the hosts of a [`Lan`].

use std::cell::Cell;
use std::net::TcpStream;
use std::time::Duration;

use rustix::process::Signal;

use super::{BINARY, Counter, GUEST, Host, Lan, Linux, Process, poll};

const PORT: u16 = 7700;
const CONNECT_TIMEOUT: Duration = Duration::from_secs(1);

/// Starts the replicas of one machine.
pub struct Service {
    /// What every replica is given.
    flags: String,
    started: Cell<usize>,
}

/// A replica's process, and the host that it runs on.
pub struct Replica<'a> {
    pub process: Process,
    pub host: Host<'a>,
}

impl Service {
    /// A command line for the small guest, whose Redis flushes the disk before every reply.
    pub const DURABLE: &str = "guest.start=\"redis-server --protected-mode no \
                                       --appendonly yes --appendfsync always\"";
    /// One whose Redis leaves the disk alone.
    pub const VOLATILE: &str = "guest.start=\"redis-server --protected-mode no\"";
    /// Each host has its own copy of the disk.
    pub const MIRROR: &str = "--disk local/root.img,mode=mirror";

    pub fn new(lan: &Lan, flags: &str) -> Self {
        assert!(lan.scene.run("keygen key").status.success());
        let flags = format!("--key key --stop-timeout 3m {} {flags}", lan.net());
        Self { flags, started: Cell::new(0) }
    }

    fn start<'a>(&self, host: Host<'a>, binary: &str, line: &str) -> Replica<'a> {
        let name = format!("{}-{}", host.name, self.started.replace(self.started.get() + 1));
        let line = format!("{line} --listen {}:{PORT} {}", host.address, self.flags);
        Replica { process: host.start(&name, binary, &line), host }
    }

    /// Boots the guest on `first`, protected by `second` from its first instruction.
    pub fn boot<'a>(
        &self,
        [first, second]: [Host<'a>; 2],
        linux: &Linux,
        cmdline: &str,
        flags: &str,
    ) -> (Replica<'a>, Replica<'a>) {
        if self.flags.contains(Self::MIRROR) {
            first.tool("mv", "root.img local");
        }
        let guest = format!("{} --cmdline 'guest.ip={GUEST}/24 {cmdline}'", linux.flags());
        let primary = self.start(first, BINARY, &format!("primary {guest} --wait 3m {flags}"));
        let backup = self.join(second, &primary);
        (primary, backup)
    }

    /// Starts a backup, and waits until it is able to take over.
    #[track_caller]
    pub fn join<'a>(&self, host: Host<'a>, primary: &Replica) -> Replica<'a> {
        self.join_with(BINARY, host, primary)
    }

    #[track_caller]
    pub fn join_with<'a>(&self, binary: &str, host: Host<'a>, primary: &Replica) -> Replica<'a> {
        let before = primary.process.events("protected").len();
        let line = format!("backup --primary {}", primary.process.address());
        let backup = self.start(host, binary, &line);
        let is_protected = || primary.process.events("protected").len() > before;
        backup.process.wait_for("protection", || is_protected().then_some(()));
        backup
    }

    /// Connects to Redis, as soon as it listens.
    pub fn counter(&self, client: &Host) -> Counter {
        let address = format!("{GUEST}:6379").parse().unwrap();
        let connect = || poll(|| TcpStream::connect_timeout(&address, CONNECT_TIMEOUT).ok());
        Counter::start(client.inside(connect).expect("Redis never listened"))
    }

    /// Ends a machine that ran [`Self::DURABLE`]. Each copy of its disk must be clean, and hold
    /// every write that the client was told of, once.
    #[track_caller]
    pub fn check_durable(&self, counter: Counter, primary: &Replica, backup: &Replica) {
        let count = counter.finish();
        primary.stop_with(backup);
        let is_mirrored = self.flags.contains(Self::MIRROR);
        let disk = if is_mirrored { "local/root.img" } else { "root.img" };
        for host in [&primary.host, &backup.host] {
            host.tool("e2fsck", &format!("-fn {disk}"));
            let read = format!("-R 'cat /root/appendonlydir/appendonly.aof.1.incr.aof' {disk}");
            let journal = host.tool("debugfs", &read);
            let found = journal.matches("INCR").count();
            assert!(journal == Counter::journal(count), "{}: {found} of {count}", host.name);
        }
    }
}

impl<'a> Replica<'a> {
    /// `kill -9`. The host lives on, and resets the process's connections.
    pub fn kill(self) -> Host<'a> {
        self.process.signal(Signal::KILL);
        self.process.wait();
        self.host
    }

    /// The host dies without a word. Returns its name, for booting it again.
    pub fn kill_host(self) -> &'static str {
        self.host.unplug();
        self.kill().name
    }

    /// Powers the guest off. Its backup must have agreed with it to the end.
    #[track_caller]
    pub fn stop_with(&self, backup: &Self) {
        self.process.ask("stop");
        let [ours, theirs] = [self, backup].map(|replica| replica.process.finish());
        assert!(backup.process.events("diverged").is_empty());
        assert_eq!(ours["reason"], "the guest powered off");
        assert_eq!(ours["statistics"]["digest"], theirs["statistics"]["digest"]);
    }
}
