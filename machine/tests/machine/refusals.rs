//! Bad input gets one line that names the cause and the cure.

use proto::spec::{BootImage, MachineSpec};
use understudy_machine::check_boot;

use crate::images::{self, PAYLOAD_OFFSET, bzimage, elf, image, patched, spec};

#[track_caller]
fn assert_refused(spec: &MachineSpec, image: &BootImage, expected: &str) {
    let error = check_boot(spec, image).expect_err(expected);
    let line = error.to_string();
    assert!(line.contains(expected), "`{line}` does not say `{expected}`");
    assert!(error.is_bad_input() && line.contains("; ") && !line.contains('\n'), "{line}");
}

#[test]
fn a_file_that_is_no_kernel_for_this_machine_is_named() {
    let elf_with = |offset, bytes: &[u8]| patched(elf(b"code"), offset, bytes);
    let bzimage_with = |offset, bytes: &[u8]| patched(bzimage(&elf(b"code")), offset, bytes);
    for (kernel, expected) in [
        (Vec::new(), "file is empty"),
        (b"#!/bin/sh\n".to_vec(), "no known format"),
        (b"070701000".to_vec(), "cpio archive"),
        (b"\x1f\x8b\x08\0".to_vec(), "compressed file"),
        (patched(vec![0; 64], 0x38, b"ARMd"), "64-bit Arm"),
        (elf_with(18, &[183]), "64-bit Arm"),
        (elf_with(4, &[1]), "32-bit x86"),
        (elf_with(5, &[2]), "big-endian"),
        (elf_with(56, &[0]), "object file"),
        (elf_with(64, &[3]), "ordinary program"),
        (elf_with(24, &[0xff; 8]), "entry point 0xffffffffffffffff"),
        (elf_with(88, &[0, 0x7c, 0]), "loads at 0x7c00"),
        (elf_with(88, &[0xff; 8]), "loads at 0xffffffffffffffff"),
        (elf_with(104, &[0, 0]), "overflows its memory"),
        (elf_with(104, &[0, 0, 0, 4]), "needs 66 MiB but the machine has 64 MiB"),
        (bzimage_with(0x236, &[0]), "32-bit x86"),
        (bzimage_with(0x206, &[7]), "older than 2.12"),
        (bzimage_with(PAYLOAD_OFFSET, b"BZh9"), "packed with bzip2"),
        (bzimage(b"\x1f\x8b\xff\xff\xff\xff"), "4096 MiB to unpack"),
    ] {
        assert_refused(&spec(), &image(kernel), expected);
    }
}

#[test]
fn a_kernel_cut_anywhere_is_truncated() {
    for kernel in [elf(b"code"), bzimage(&elf(b"code"))] {
        for length in 4..kernel.len() {
            assert_refused(&spec(), &image(kernel[..length].to_vec()), "truncated");
        }
    }
}

#[test]
fn a_payload_must_unpack_to_the_size_that_it_gives() {
    let file = elf(&[0x90; 1000]);
    for (tool, payload) in
        images::payloads("a_payload_must_unpack_to_the_size_that_it_gives", &file)
    {
        for size in [0, file.len() - 1, file.len() + 1] {
            let payload = patched(payload.clone(), payload.len() - 4, &(size as u32).to_le_bytes());
            assert_refused(&spec(), &image(bzimage(&payload)), &format!("{tool} payload does not"));
        }
    }
}

#[test]
fn an_xz_payload_cannot_ask_for_a_huge_dictionary() {
    // A stream's header, then a block's that names a dictionary of 3 GiB; each with its CRC.
    let stream = b"\xfd\x37\x7a\x58\x5a\x00\x00\x01\x69\x22\xde\x36";
    let block = b"\x02\x00\x21\x01\x27\x00\x00\x00\xb0\xb0\x72\xeb";
    let payload = [&stream[..], block, &[0; 8], &100_u32.to_le_bytes()].concat();
    assert_refused(&spec(), &image(bzimage(&payload)), "needed memory too big");
}

#[test]
fn an_initramfs_or_a_command_line_must_fit() {
    let good = image(elf(b"code"));
    let initramfs = |bytes| BootImage { initramfs: Some(vec![0; bytes].into()), ..good.clone() };
    let cmdline = |text: &str| BootImage { cmdline: text.into(), ..good.clone() };
    let near_sighted = patched(bzimage(&elf(b"code")), 0x22f, &[0]).into();
    check_boot(&spec(), &initramfs((62 << 20) - 8192)).unwrap();
    for (image, expected) in [
        (initramfs(0), "initramfs is empty"),
        (initramfs((62 << 20) - 8191), "needs 62 MiB but --memory leaves 61 MiB"),
        (BootImage { kernel: near_sighted, ..initramfs(20 << 20) }, "can reach only 13 MiB"),
        (cmdline(&"x".repeat(3000)), "3000 bytes but the kernel has room for 2008"),
        (cmdline("a\0b"), "NUL"),
    ] {
        assert_refused(&spec(), &image, expected);
    }
}

#[test]
fn a_machine_must_be_within_the_limits() {
    type Change = fn(&mut MachineSpec);
    let changes: [(Change, &str); 10] = [
        (|spec| spec.memory_bytes -= 4096, "64M or more"),
        (|spec| spec.memory_bytes = (16 << 30) + 4096, "16G or less"),
        (|spec| spec.memory_bytes += 1, "multiple of 4K"),
        (|spec| spec.epoch_length = 0, "--epoch"),
        (|spec| spec.tsc_khz = 0, "TSC"),
        (|spec| spec.disks = spec.disks.repeat(5), "10 disks"),
        (|spec| spec.nics = spec.nics.repeat(5), "5 interfaces"),
        (|spec| spec.disks[1].bytes = 0, "disk 2 is empty"),
        (|spec| spec.disks[0].bytes = 1000, "disk 1 has 1000 bytes"),
        (|spec| spec.nics[0].mac[0] = 3, "03:00:00:00:00:01 is not a unicast"),
    ];
    for (change, expected) in changes {
        let mut spec = spec();
        change(&mut spec);
        assert_refused(&spec, &image(elf(b"code")), expected);
    }
}
