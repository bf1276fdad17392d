//! Names this process so that no other can be mistaken for it.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::sync::LazyLock;

use proto::cluster::{Locality, ProcessIdentity};
use twox_hash::XxHash3_128;

use crate::host;

/// The position of `starttime` in /proc/PID/stat, among the fields after the command's name.
const START_TIME_FIELD: usize = 19;

static OURS: LazyLock<ProcessIdentity> = LazyLock::new(|| {
    let name = rustix::system::uname().nodename().to_string_lossy().into_owned();
    let started = start_time("self");
    let boot_id = started.and(host::read_line("/proc/sys/kernel/random/boot_id"));
    let namespace =
        |kind| fs::metadata(format!("/proc/self/ns/{kind}")).map_or(0, |file| file.ino());
    let boot = format!(
        "{}/{}.{}/{}",
        boot_id.unwrap_or_default(),
        namespace("pid"),
        namespace("time"),
        host_fingerprint(&name).unwrap_or_default()
    );
    ProcessIdentity { host: name, boot, pid: std::process::id(), started: started.unwrap_or(0) }
});

pub fn identity() -> ProcessIdentity {
    OURS.clone()
}

/// Whether its process id means here what it meant to the process itself.
pub fn is_local(process: &ProcessIdentity) -> bool {
    process.locality(&OURS) == Locality::Here
}

pub(super) fn is_from_earlier_boot(process: &ProcessIdentity) -> bool {
    process.locality(&OURS) == Locality::EarlierBoot
}

pub(super) fn start_time(pid: &str) -> Option<u64> {
    let stat = fs::read(format!("/proc/{pid}/stat")).ok()?;
    // The name is in parentheses, and may itself hold any bytes.
    let fields = stat.rsplit(|&byte| byte == b')').next()?;
    str::from_utf8(fields).ok()?.split_ascii_whitespace().nth(START_TIME_FIELD)?.parse().ok()
}

/// Hosts cloned from one image share their name and often their machine id, and taking a live
/// clone for our own past would skip its fence. So the network cards' addresses count too.
fn host_fingerprint(name: &str) -> Option<String> {
    let interfaces = fs::read_dir("/sys/class/net").ok()?.flatten().map(|entry| entry.path());
    let cards = interfaces.filter(|interface| interface.join("device").exists());
    let mut addresses: Vec<_> =
        cards.filter_map(|card| host::read_line(card.join("address"))).collect();
    if addresses.is_empty() {
        return None;
    }
    addresses.sort();
    let facts = format!("{name} {} {}", host::machine_id()?, addresses.join(" "));
    Some(format!("{:032x}", XxHash3_128::oneshot(facts.as_bytes())))
}
