use virtio_bindings::virtio_blk::{VIRTIO_BLK_T_FLUSH, VIRTIO_BLK_T_IN, VIRTIO_BLK_T_OUT};
use virtio_bindings::virtio_mmio::{VIRTIO_MMIO_QUEUE_READY, VIRTIO_MMIO_STATUS};

use super::*;
use crate::virtio::driver::*;
use crate::virtio::{DisksState, Virtio};

#[test]
fn requests_beyond_the_limits_wait_in_their_queue_and_keep_their_order() {
    for (bytes, limit) in [(512, MAX_OUTSTANDING_REQUESTS), (1 << 20, MAX_OUTSTANDING_BYTES >> 20)]
    {
        let mut driver = Driver::new();
        for sector in 0..limit + 2 {
            driver.request(BLK, VIRTIO_BLK_T_OUT, sector as u64, &vec![1; bytes], 0);
        }
        let requests = driver.disk_requests();
        assert_eq!(requests.len(), limit);
        driver.save_and_restore();
        for (next, request) in (limit as u64..).zip(&requests[..2]) {
            driver.complete(request, DiskResult::Done);
            let DiskRequest { id, op, .. } = driver.only_request();
            assert!(
                id.0 == next && matches!(op, DiskOp::Write { offset, .. } if offset == next * 512)
            );
        }
    }
}

#[test]
fn one_busy_device_cannot_starve_another() {
    let mut driver = Driver::new();
    for tag in 0..200 {
        driver.command(0, tag, &[0x35], &[], 0);
    }
    driver.request(BLK, VIRTIO_BLK_T_FLUSH, 0, &[], 0);
    for request in &driver.disk_requests()[..3] {
        driver.complete(request, DiskResult::Done);
    }
    assert!(driver.disk_requests().iter().any(|request| request.disk == 1));
}

#[test]
fn orphans_hold_their_own_disk_and_touch_no_memory() {
    let withdrawals: [fn(&mut Driver, usize); 3] = [
        |driver, slot| driver.set(slot, VIRTIO_MMIO_STATUS, 0),
        |driver, slot| driver.set(slot, VIRTIO_MMIO_QUEUE_READY, 0),
        |driver, _| driver.virtio.reset(),
    ];
    let reads: [fn(&mut Driver) -> Ticket; 2] = [
        |driver| driver.command(0, 1, &[0x08, 0, 0, 0, 1], &[], 512),
        |driver| driver.request(BLK, VIRTIO_BLK_T_IN, 0, &[], 512),
    ];
    for withdraw in withdrawals {
        for (slot, read) in [SCSI.0, BLK.0].into_iter().zip(reads) {
            let driver = &mut Driver::new();
            let old = read(driver);
            let orphan = driver.only_request();
            withdraw(driver, slot);
            assert!(matches!(&driver.virtio.outstanding()[..], [only] if !only.driver_retries));
            driver.save_and_restore();

            [slot, READONLY_BLK.0].into_iter().for_each(|slot| driver.start(slot));
            let new = read(driver);
            driver.request(READONLY_BLK, VIRTIO_BLK_T_IN, 0, &[], 512);
            assert_eq!(driver.only_request().disk, 3);
            driver.complete(&orphan, DiskResult::Data(vec![1; 512].into()));
            assert!(driver.reply(&old).iter().all(|&byte| byte == UNTOUCHED));
            assert_eq!((driver.used(&old), driver.used(&new)), (None, None));
            assert_eq!(driver.only_request(), DiskRequest { id: RequestId(2), ..orphan });
        }
    }
}

#[test]
fn a_result_that_does_not_fit_changes_nothing() {
    let mut driver = Driver::new();
    driver.request(BLK, VIRTIO_BLK_T_IN, 0, &[], 512);
    driver.request(BLK, VIRTIO_BLK_T_FLUSH, 0, &[], 0);
    driver.outputs();
    let before = driver.virtio.save();
    for (id, result, error) in [
        (0, DiskResult::Done, InputError::WrongResult(0)),
        (0, DiskResult::Data(vec![0; 511].into()), InputError::WrongResult(0)),
        (1, DiskResult::Data(vec![].into()), InputError::WrongResult(1)),
        (2, DiskResult::Done, InputError::UnknownRequest(2)),
    ] {
        assert_eq!(driver.virtio.complete(RequestId(id), &result, &driver.memory, NOW), Err(error));
        assert_eq!(driver.virtio.save(), before);
    }
}

#[test]
fn requests_that_no_device_could_make_are_not_restored() {
    let mut driver = Driver::new();
    driver.request(BLK, VIRTIO_BLK_T_OUT, 0, &[0; 512], 0);
    driver.request(BLK, VIRTIO_BLK_T_IN, 0, &[], 512);
    driver.outputs();
    let damage: [fn(&mut RequestsState); 6] = [
        |state| state.next_id = 1,
        |state| state.next_id = u64::MAX,
        |state| state.pending.swap(0, 1),
        |state| state.pending[0].request.disk = 3,
        |state| state.pending[0].request.disk = 4,
        |state| state.pending[1].request.op = DiskOp::Read { offset: SECTORS * 512, length: 512 },
    ];
    for damage in damage {
        let mut state = driver.virtio.save();
        damage(&mut state.requests);
        assert!(Virtio::restore(&state, &DISKS, &NICS, &driver.memory).is_err());
    }
    assert!(Virtio::restore(&driver.virtio.save(), &DISKS[..2], &NICS, &driver.memory).is_err());
}

#[test]
fn sizes_and_sequels_that_no_device_could_have_are_not_restored() {
    let mut driver = Driver::model_2();
    driver.request(BLK, VIRTIO_BLK_T_IN, 0, &[], 2 << 20);
    driver.outputs();
    let damage: [fn(&mut DisksState); 6] = [
        |_| {},
        |state| state.sizes.truncate(3),
        |state| state.sizes[2].0 -= 512,
        |state| state.sizes[2].0 += 1,
        |state| state.sequels[0].0 = RequestId(1),
        |state| state.sequels[0].1 = Sequel::Flush,
    ];
    for (index, damage) in damage.into_iter().enumerate() {
        let (state, mut disks) = (driver.virtio.save(), driver.virtio.save_disks());
        damage(&mut disks);
        let restored = Virtio::restore_model_2(&state, &disks, &DISKS, &NICS, &driver.memory);
        assert_eq!(restored.is_ok(), index == 0);
    }
}

#[test]
fn model_1_restores_no_request_of_model_2() {
    let mut driver = Driver::new();
    driver.request(BLK, VIRTIO_BLK_T_FLUSH, 0, &[], 0);
    driver.outputs();
    let mut state = driver.virtio.save();
    state.requests.pending[0].request.op =
        DiskOp::WriteZeroes { offset: 0, length: 512, unmap: false };
    assert!(Virtio::restore(&state, &DISKS, &NICS, &driver.memory).is_err());
}

#[test]
fn model_2_keeps_few_large_reads_in_flight() {
    let mut driver = Driver::model_2();
    for tag in 0..6 {
        driver.command(0, tag, &[0x28, 0, 0, 0, 0, 0, 0, 8, 0], &[], 1 << 20);
    }
    let requests = driver.disk_requests();
    assert_eq!(requests.len(), MAX_BYTES_IN_FLIGHT >> 20);
    driver.complete(&requests[0], DiskResult::Data(vec![0; 1 << 20].into()));
    driver.only_request();
}

#[test]
fn model_2_keeps_more_large_writes_in_flight() {
    let mut driver = Driver::model_2();
    for tag in 0..10 {
        driver.command(0, tag, &[0x2a, 0, 0, 0, 0, 0, 0, 8, 0], &vec![1; 1 << 20], 0);
    }
    let requests = driver.disk_requests();
    assert_eq!(requests.len(), MAX_WRITE_BYTES_IN_FLIGHT >> 20);
    driver.complete(&requests[0], DiskResult::Done);
    driver.only_request();
}
