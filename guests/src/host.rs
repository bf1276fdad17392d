//! Calls the host's copy of the workloads. The declarations mirror `builtin/workloads/workload.h`.

use std::{io, slice};

use crate::Job;

pub const BLOCK_BYTES: usize = 8192;
pub const DISK_BLOCKS: u64 = 1024;

#[repr(C, align(4096))]
pub struct Block(pub [u8; BLOCK_BYTES]);

/// Block numbers are below [`DISK_BLOCKS`].
pub trait Disk {
    fn read(&mut self, number: u64, block: &mut Block) -> io::Result<()>;
    fn write(&mut self, number: u64, block: &Block) -> io::Result<()>;
    fn flush(&mut self) -> io::Result<()>;
}

#[derive(Default)]
pub struct Outcome {
    pub ok: bool,
    pub checksum: u64,
    pub console: String,
    pub disk_error: Option<io::Error>,
}

#[repr(C)]
struct RawJob {
    workload: u64,
    rounds: u64,
    seed: u64,
}

struct Context<'a> {
    disk: Option<&'a mut dyn Disk>,
    outcome: Outcome,
}

#[repr(C)]
struct Platform<'a> {
    context: *mut Context<'a>,
    print: unsafe extern "C" fn(&mut Context, *const u8, usize),
    read: extern "C" fn(&mut Context, u64, &mut Block) -> bool,
    write: extern "C" fn(&mut Context, u64, &Block) -> bool,
    flush: extern "C" fn(&mut Context) -> bool,
    detour: extern "C" fn(&mut Context, u64, u64) -> u64,
}

#[expect(improper_ctypes, reason = "C sees the context only as a void pointer")]
unsafe extern "C" {
    fn workload_run(job: &RawJob, platform: &Platform, checksum: &mut u64) -> bool;
    safe fn workload_fill_block(block: &mut Block, seed: u64, number: u64, version: u64);
}

/// A block as it is before any job has written to it.
pub fn fresh_block(seed: u64, number: u64) -> Block {
    let mut block = Block([0; BLOCK_BYTES]);
    workload_fill_block(&mut block, seed, number, 0);
    block
}

pub fn run(job: &Job, disk: Option<&mut dyn Disk>) -> Outcome {
    let job = RawJob { workload: job.workload as u64, rounds: job.rounds, seed: job.seed };
    let mut context = Context { disk, outcome: Outcome::default() };
    let platform = Platform { context: &raw mut context, print, read, write, flush, detour };
    let mut checksum = 0;
    // SAFETY: the workload's number is valid. The C code keeps no pointer and no global state, and
    // calls back one function at a time, with the context and with buffers of its own.
    let ok = unsafe { workload_run(&job, &platform, &mut checksum) };
    Outcome { ok, checksum, ..context.outcome }
}

impl Context<'_> {
    fn request(&mut self, request: impl FnOnce(&mut dyn Disk) -> io::Result<()>) -> bool {
        let Some(disk) = &mut self.disk else { return false };
        self.outcome.disk_error = request(*disk).err();
        self.outcome.disk_error.is_none()
    }
}

/// # Safety
/// `text` points to `length` bytes.
unsafe extern "C" fn print(context: &mut Context, text: *const u8, length: usize) {
    // SAFETY: the caller's promise.
    let text = unsafe { slice::from_raw_parts(text, length) };
    context.outcome.console.push_str(&String::from_utf8_lossy(text));
}

extern "C" fn read(context: &mut Context, number: u64, block: &mut Block) -> bool {
    context.request(|disk| disk.read(number, block))
}

extern "C" fn write(context: &mut Context, number: u64, block: &Block) -> bool {
    context.request(|disk| disk.write(number, block))
}

extern "C" fn flush(context: &mut Context) -> bool {
    context.request(|disk| disk.flush())
}

/// A process cannot take the guest's detours. Each of them must return its value unchanged.
extern "C" fn detour(_: &mut Context, _choice: u64, value: u64) -> u64 {
    value
}
