//! Small things that a replica asks of its host.

use std::num::NonZeroU64;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use epoch::Ram;
use rustix::rand::{GetRandomFlags, getrandom};
use rustix::time::{ClockId, clock_gettime};

use crate::Error;

pub(crate) fn fill_random(mut bytes: &mut [u8]) -> Result<(), Error> {
    while !bytes.is_empty() {
        match getrandom(&mut *bytes, GetRandomFlags::empty()) {
            Ok(filled) => bytes = &mut bytes[filled..],
            Err(rustix::io::Errno::INTR) => {}
            Err(error) => return Err(Error::failure(format!("the host has no entropy: {error}"))),
        }
    }
    Ok(())
}

pub(crate) fn random_u64() -> Result<u64, Error> {
    let mut bytes = [0; 8];
    fill_random(&mut bytes)?;
    Ok(u64::from_le_bytes(bytes))
}

pub(crate) fn unix_nanos() -> u64 {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_nanos() as u64
}

/// Lets this thread wake on time. Linux would otherwise add up to 50 µs to every guest timer.
pub(crate) fn sharpen_timers() {
    // A host that refuses only makes timers a little later.
    let _ = rustix::thread::set_current_timer_slack(NonZeroU64::new(1000));
}

/// Makes the allocator keep the buffers of bulk I/O for reuse. It would otherwise hand them back to
/// the kernel, and the next transfer would take a fault on each of their pages.
pub(crate) fn keep_freed_buffers() {
    /// More than one flush of a mirror frees.
    const KEPT_BYTES: i32 = 80 << 20;
    // SAFETY: these calls only set limits, under the allocator's own lock.
    unsafe {
        libc::mallopt(libc::M_MMAP_THRESHOLD, transport::MAX_FRAME_BYTES as i32);
        libc::mallopt(libc::M_TRIM_THRESHOLD, KEPT_BYTES);
    }
}

/// Processor time of all threads of this process.
pub(crate) fn cpu_time() -> Duration {
    Duration::try_from(clock_gettime(ClockId::ProcessCPUTime)).unwrap_or_default()
}

fn kibibytes(line: &str, field: &str) -> Option<u64> {
    let value = line.strip_prefix(field)?.trim().strip_suffix("kB")?;
    Some(value.trim().parse::<u64>().ok()? << 10)
}

/// The most memory that this process has had, and how much of the guest's the host now backs.
pub(crate) fn memory_use(ram: &Ram) -> (u64, u64) {
    let read = |path| std::fs::read_to_string(path).unwrap_or_default();
    let peak = read("/proc/self/status").lines().find_map(|line| kibibytes(line, "VmHWM:"));
    if let Some(written) = ram.written_bytes_if_shared() {
        return (peak.unwrap_or_default(), written);
    }
    let maps = read("/proc/self/smaps");
    let holds_ram = |line: &str| {
        let (start, end) = line.split(' ').next()?.split_once('-')?;
        let [start, end] = [start, end].map(|hex| u64::from_str_radix(hex, 16).ok());
        Some((start?..end?).contains(&(ram.host_base() as u64)))
    };
    let mut rest = maps.lines().skip_while(|line| holds_ram(line) != Some(true));
    (peak.unwrap_or_default(), rest.find_map(|line| kibibytes(line, "Rss:")).unwrap_or_default())
}

pub(crate) fn map_ram(spec: &proto::spec::MachineSpec) -> Result<Ram, Error> {
    Ram::for_machine(spec).map_err(|error| {
        let size = spec.memory_bytes >> 20;
        Error::failure(format!(
            "cannot map {size} MiB for the guest: {error}; give a smaller --memory"
        ))
    })
}

/// Runs file work or heavy copying away from the I/O thread.
pub(crate) async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> T + Send + 'static,
) -> Result<T, Error> {
    tokio::task::spawn_blocking(work).await.map_err(Error::failure)
}
