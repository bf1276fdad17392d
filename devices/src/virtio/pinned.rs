//! Machine model 1 never changes. This test hashes all that a guest or a backup can see of a long
//! seeded session: registers, replies, outputs, interrupts and the bytes of the saved state.

use std::hash::Hasher;

use fastrand::Rng;
use proto::io::{DiskOp, DiskResult};
use twox_hash::XxHash3_64;
use vm_memory::{Bytes, GuestAddress};

use super::driver::*;

/// What release 73d61d9 gives.
const SESSION_HASH: u64 = 10_886_185_351_646_868_944;

fn act(driver: &mut Driver, rng: &mut Rng) {
    let small = |rng: &mut Rng| rng.choice([0, 0, 0, 1, 2, 8, 0x10, 0x0c, 0xb0, 0xb2]).unwrap();
    let bytes = rng.choice([0, 16, 24, 512, 1024]).unwrap();
    let (out, room) = if rng.bool() { (vec![0; bytes], 0) } else { (Vec::new(), bytes) };
    match rng.u8(..12) {
        0..4 => {
            let mut cdb = [(); 16].map(|()| small(rng));
            let opcodes = [0x00, 0x08, 0x0a, 0x12, 0x1a, 0x25, 0x2a, 0x35, 0x41, 0x42, 0x93, 0x9e];
            cdb[0] = rng.choice(opcodes).unwrap();
            driver.command(rng.u8(..3), rng.u64(..4), &cdb, &out, room);
        }
        4 | 5 => {
            let queue = rng.choice([BLK, READONLY_BLK]).unwrap();
            driver.request(queue, rng.u32(..15), rng.u64(..120), &out, room);
        }
        6 => drop(driver.offer(rng.choice([RNG, RECEIVE]).unwrap(), &[], &[bytes + 1])),
        7 => drop(driver.offer(TRANSMIT, &[&vec![7; 3 * bytes]], &[])),
        8 => driver.virtio.receive_frame(0, &vec![9; bytes].into(), &driver.memory).unwrap(),
        9 => driver.virtio.receive_entropy(&[3; 40], &driver.memory),
        10 if rng.u8(..8) == 0 => driver.start(rng.usize(..5)),
        10 => driver.set(rng.usize(..5), 4 * rng.u32(..0x48), small(rng).into()),
        _ => {
            let Some(held) = rng.choice(driver.virtio.outstanding()) else { return };
            let result = match held.request.op {
                _ if held.driver_retries && rng.bool() => DiskResult::Uncertain,
                DiskOp::Read { length, .. } => DiskResult::Data(vec![5; length as usize].into()),
                _ => DiskResult::Done,
            };
            driver.complete(&held.request, result);
        }
    }
}

fn observe(driver: &mut Driver, hash: &mut XxHash3_64) {
    hash.write(&postcard::to_stdvec(&driver.outputs()).unwrap());
    hash.write(&postcard::to_stdvec(&driver.virtio.save()).unwrap());
    for slot in 0..driver.virtio.slots() {
        let irq = driver.virtio.take_irq(slot);
        hash.write(&[irq.edge.into(), irq.level.into()]);
    }
}

#[test]
fn model_1_behaves_and_is_saved_as_it_was_released() {
    let mut hash = XxHash3_64::new();
    for seed in 0..12 {
        let (driver, rng) = (&mut Driver::new(), &mut Rng::with_seed(seed));
        // Random commands seldom hit these: every page, and whether every opcode is supported.
        for code in (0..=u8::MAX).filter(|code| u64::from(*code) % 12 == seed) {
            driver.command(0, 0, &[0x12, 1, code, 1, 0], &[], 256);
            driver.command(0, 0, &[0xa3, 0x0c, 1, code, 0, 0, 0, 0, 1, 0], &[], 256);
        }
        driver.command(0, 0, &[0x9e, 0x10, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 32], &[], 32);
        driver.command(0, 0, &[0x2a, 8, 0, 0, 0, 0, 0, 0, 1], &[0; 512], 0);
        for _ in 0..400 {
            act(driver, rng);
            observe(driver, &mut hash);
        }
        for (slot, word) in (0..5).flat_map(|slot| (0..0x60).map(move |word| (slot, word))) {
            hash.write(&driver.get(slot, 4 * word).to_le_bytes());
        }
        let mut memory = vec![0; driver.next_free as usize];
        driver.memory.read_slice(&mut memory, GuestAddress(0)).unwrap();
        hash.write(&memory);
    }
    assert_eq!(hash.finish(), SESSION_HASH);
}
