//! Model 1 never changes. Every number here is what release 73d61d9 computes.

use proto::io::Input;
use proto::spec::BootImage;
use twox_hash::XxHash3_64;

use crate::images::{bzimage, elf, image, spec};
use crate::puppet::*;

/// A machine in which every device has left its initial state, and that has rebooted once.
fn used_rig() -> Rig {
    let mut rig = Rig::new();
    rig.run(|bus| bus.io_write(0x601, &[1]));
    rig.machine.deliver(&Input::Clock { nanos: 5_000_000_000 }).unwrap();
    start_every_device(&mut rig);
    rig.run(|bus| {
        write32(bus, LAPIC + 0x320, 0x2_0030);
        write32(bus, LAPIC + 0x380, 1000);
        bus.io_write(0x70, &[2, 0x30]);
        bus.io_write(0x3f8, b"x\x01");
        // What model 2 has at these ports must stay absent.
        for port in [0x21, 0x40, 0x61, 0x92, 0x505, 0x511, 0xcf9, 0xcfc] {
            let mut byte = [0];
            bus.io_write(port, &[7]);
            bus.io_read(port, &mut byte);
            assert_eq!(byte, [0xff], "port {port:#x}");
        }
    });
    let inputs = [
        Input::Console { offset: 0, bytes: "keys".into() },
        Input::Packet { nic: 0, frame: vec![9; 60].into() },
        Input::PowerButton,
    ];
    inputs.iter().for_each(|input| rig.machine.deliver(input).unwrap());
    rig.halt(true);
    rig
}

#[test]
fn the_boot_bytes_are_those_of_the_release() {
    let (initramfs, cmdline) = (Some(vec![7; 5000].into()), "quiet".into());
    let image = BootImage { initramfs, cmdline, ..image(bzimage(&elf(b"code"))) };
    let rig = Rig::boot(spec(), image).unwrap();
    let hash = |start, length| XxHash3_64::oneshot(&rig.peek(start, length));
    assert_eq!(rig.machine.ram().pages(), 16384);
    assert_eq!(
        [hash(0xe_0000, 0x2_0000), hash(0, 64 << 20)],
        [0xb4a3_4d69_043e_29d4, 0x6dd3_eb19_e169_a740],
        "ACPI, and all memory"
    );
}

#[test]
fn the_saved_state_and_the_digest_are_those_of_the_release() {
    let mut rig = used_rig();
    let stored = rig.machine.save_bytes().unwrap();
    assert_eq!(
        (stored.len(), XxHash3_64::oneshot(&stored), rig.machine.digest()),
        (970, 0x42ac_502d_872e_4af9, 0xc5d5_4e32_15fa_b06e)
    );
}

#[test]
fn the_state_digests_and_their_order_are_those_of_the_release() {
    let digests = used_rig().machine.state_digests().unwrap();
    let text: String = digests.iter().map(|(name, hash)| format!("{name}={hash:x};")).collect();
    assert_eq!(
        (digests.len(), XxHash3_64::oneshot(text.as_bytes())),
        (40, 0x0c2c_64bd_cb2a_96f5),
        "{text}"
    );
}
