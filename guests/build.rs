//! Compiles the built-in guest into an ELF file, and its workloads once more for the host.

use std::env;
use std::path::PathBuf;
use std::process::Command;

const WORKLOADS: [&str; 4] = [
    "builtin/workloads/workload.c",
    "builtin/workloads/cpu.c",
    "builtin/workloads/disk.c",
    "builtin/workloads/landing.c",
];

const KERNEL: [&str; 7] = [
    "builtin/kernel/entry.S",
    "builtin/kernel/main.c",
    "builtin/kernel/cpu.c",
    "builtin/kernel/board.c",
    "builtin/kernel/scsi.c",
    "builtin/kernel/detours.c",
    "builtin/kernel/detours.S",
];

/// The host's copy is the yardstick for the guest's, so both get the same code generation, in
/// every profile and whatever a distribution's compiler turns on by default.
const SHARED_FLAGS: [&str; 12] = [
    "-std=gnu11",
    "-O2",
    "-Wall",
    "-Wextra",
    "-Werror",
    "-march=x86-64",
    "-mgeneral-regs-only",
    "-mno-red-zone",
    "-ffreestanding",
    "-fno-stack-protector",
    "-fno-stack-clash-protection",
    "-fcf-protection=none",
];

const KERNEL_FLAGS: [&str; 7] = [
    "-fno-pic",
    "-fno-pie",
    "-fno-asynchronous-unwind-tables",
    "-nostdlib",
    "-static",
    "-Wl,-T,builtin/kernel/link.ld",
    "-Wl,--build-id=none,-z,max-page-size=4096",
];

fn main() {
    println!("cargo::rerun-if-changed=builtin");
    let out = PathBuf::from(env::var_os("OUT_DIR").expect("cargo sets OUT_DIR"));

    let mut host = cc::Build::new();
    host.files(WORKLOADS).opt_level(2).debug(false).flags(SHARED_FLAGS).compile("workloads");

    // Only the compiler's path is taken over: CFLAGS are meant for hosted programs.
    let compiler = host.get_compiler();
    let status = Command::new(compiler.path())
        .args(SHARED_FLAGS)
        .args(KERNEL_FLAGS)
        .args(KERNEL)
        .args(WORKLOADS)
        .arg("-o")
        .arg(out.join("guest.elf"))
        .status()
        .expect("the C compiler that built the workloads can be run again");
    assert!(status.success(), "the built-in guest did not compile; it needs gcc or clang");
}
