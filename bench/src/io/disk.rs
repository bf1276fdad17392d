//! Sequential writes to new space on a disk, and reads of what was written.

use std::path::Path;
use std::process::{Child, Command, Output, Stdio};
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use backends::disk::{self, Format};
use rustix::fs::{Mode, OFlags};
use rustix::io::Errno;

use super::{Io, Sample, Subject};
use crate::rig::{Rig, disk_flag};

/// Each one's file and mode. Release 0.1 has no qcow2, so another build gets only the first two.
const DISKS: [(&str, &str); 4] = [
    ("shared.raw", "shared"),
    ("mirror.raw", "mirror"),
    ("shared.qcow2", "shared"),
    ("mirror.qcow2", "mirror"),
];

pub(super) fn measure(rig: &Rig, io: &Io, program: Option<&Path>) -> Result<Vec<Sample>> {
    let (folder, size) = (rig.folder()?, io.mebibytes);
    let disks = &DISKS[..if program.is_some() { 2 } else { 4 }];
    let mut flags = Vec::new();
    for (name, mode) in disks {
        let path = folder.path().join(name);
        disk::create(&path, Format::of_name(&path), (3 * size) << 20)?;
        let mut flag = disk_flag(&path);
        flag.push(format!(",mode={mode}"));
        flags.push(flag);
    }
    let mut subject = Subject::boot(rig, program, flags)?;
    // The first passes would also time the translation of the guest's code, and the host's first
    // touch of the memory that becomes the guest's cache and a mirror's buffers.
    // The root is the first unit on the bus.
    let device = |unit| format!("/dev/$(ls /sys/class/scsi_disk/*:{unit}/device/block)");
    let dd = |operands| format!("dd bs=1M count={size} status=none {operands}");
    for device in [1, 2].map(device) {
        subject.guest.run(&dd(format!("if=/dev/zero of={device} seek={} conv=fsync", 2 * size)))?;
        subject.guest.run(&dd(format!("if={device} of=/dev/null skip={}", 2 * size)))?;
    }
    for (unit, (name, _)) in (1..).zip(disks) {
        let (name, device) = (name.replace('.', " "), device(unit));
        let write = |at| format!("if=/dev/zero of={device} seek={at} conv=fsync");
        let read = |at| format!("if={device} of=/dev/null skip={at}");
        // The guest's cache of a device ends when it is closed, so each read reaches the disk.
        for (verb, operands) in [
            ("Write", write(0)),
            ("Read", read(0)),
            ("Direct write", write(size) + " oflag=direct"),
            ("Direct read", read(size) + " iflag=direct"),
        ] {
            let command = dd(operands);
            let work = |guest: &mut crate::linux::Guest| guest.run(&command).map(|_| size as f64);
            subject.measure(format!("{verb}, {name}, MiB"), work)?;
        }
    }
    let mut samples = subject.finish()?;
    if program.is_none() {
        samples.extend(on_host(folder.path(), size)?);
    }
    Ok(samples)
}

/// What the storage takes with no machine in the way: as a shared disk, and as both copies of a
/// mirror at once. A file system without direct I/O gets no figures.
fn on_host(folder: &Path, mebibytes: u64) -> Result<Vec<Sample>> {
    let mut samples = Vec::new();
    let flags = OFlags::CREATE | OFlags::WRONLY | OFlags::DIRECT;
    if rustix::fs::open(folder.join("probe"), flags, Mode::RUSR).err() == Some(Errno::INVAL) {
        return Ok(samples);
    }
    for (mode, copies, flags) in [("shared", 1, Some("oflag=direct,dsync")), ("mirror", 2, None)] {
        let start = |copy| {
            let name = format!("host-{mode}-{copy}.raw");
            disk::create(&folder.join(&name), Format::Raw, mebibytes << 20)?;
            let mut dd = Command::new("dd");
            dd.args(["if=/dev/zero", "bs=1M", "conv=notrunc,fsync", "status=none"]);
            dd.args([format!("of={name}"), format!("count={mebibytes}")]).args(flags);
            dd.current_dir(folder).stderr(Stdio::piped()).spawn().context("cannot run dd")
        };
        let began = Instant::now();
        let running = (0..copies).map(start).collect::<Result<Vec<_>>>()?;
        let outputs: Vec<_> = running.into_iter().map(Child::wait_with_output).collect();
        for output in outputs {
            let Output { status, stderr, .. } = output?;
            let why = String::from_utf8_lossy(&stderr);
            ensure!(status.success(), "the host's own write failed: {}", why.trim());
        }
        let per_second = mebibytes as f64 / began.elapsed().as_secs_f64();
        let name = format!("The host's own write, {mode}, MiB");
        samples.push(Sample { name, per_second, cpu_seconds: None });
    }
    Ok(samples)
}
