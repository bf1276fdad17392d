use virtio_bindings::virtio_mmio::*;

use super::*;
use crate::InputError;
use crate::virtio::driver::*;

#[test]
fn the_configuration_keeps_a_driver_within_one_transfer() {
    let mut driver = Driver::new();
    let [low, high, size_max, seg_max] =
        [0, 4, 8, 12].map(|at| driver.get(BLK.0, VIRTIO_MMIO_CONFIG + at));
    assert_eq!(u64::from(high) << 32 | u64::from(low), SECTORS);
    assert!(size_max >= 4096 && (size_max * seg_max) as usize <= MAX_DISK_TRANSFER);
    for (slot, readonly) in [(BLK.0, 0), (READONLY_BLK.0, 1)] {
        driver.set(slot, VIRTIO_MMIO_DEVICE_FEATURES_SEL, 0);
        assert_eq!(driver.get(slot, VIRTIO_MMIO_DEVICE_FEATURES) >> VIRTIO_BLK_F_RO & 1, readonly);
    }
}

#[test]
fn reads_writes_and_flushes_complete_in_any_order() {
    let mut driver = Driver::new();
    let read = driver.request(BLK, VIRTIO_BLK_T_IN, SECTORS - 1, &[], 512);
    let write = driver.request(BLK, VIRTIO_BLK_T_OUT, 3, &[5; 1024], 0);
    let flush = driver.request(BLK, VIRTIO_BLK_T_FLUSH, 0, &[], 0);
    let requests = driver.disk_requests();
    let expected = [
        DiskOp::Read { offset: (SECTORS - 1) * 512, length: 512 },
        DiskOp::Write { offset: 1536, data: vec![5; 1024].into() },
        DiskOp::Flush,
    ];
    assert!(
        requests
            .iter()
            .map(|request| (request.disk, &request.op))
            .eq([1; 3].into_iter().zip(&expected))
    );
    driver.save_and_restore();

    for (ticket, request) in [(&flush, &requests[2]), (&write, &requests[1])] {
        driver.complete(request, DiskResult::Done);
        assert_eq!((driver.used(ticket), driver.reply(ticket)), (Some(1), vec![0]));
    }
    assert_eq!(driver.used(&read), None);
    driver.complete(&requests[0], DiskResult::Data(vec![8; 512].into()));
    assert_eq!(driver.used(&read), Some(513));
    assert_eq!(driver.reply(&read), [&[8; 512][..], &[0]].concat());
}

#[test]
fn an_uncertain_result_is_refused() {
    let mut driver = Driver::new();
    driver.request(BLK, VIRTIO_BLK_T_FLUSH, 0, &[], 0);
    let id = driver.only_request().id;
    let outcome = driver.virtio.complete(id, &DiskResult::Uncertain, &driver.memory, NOW);
    assert_eq!(outcome, Err(InputError::UncertainOnBlk(id.0)));
    assert!(matches!(&driver.virtio.outstanding()[..], [only] if !only.driver_retries));
}

#[test]
fn what_needs_no_disk_is_answered_at_once() {
    let mut driver = Driver::new();
    for (queue, kind, sector, out, room, status) in [
        (BLK, VIRTIO_BLK_T_IN, SECTORS, 0, 512, VIRTIO_BLK_S_IOERR),
        (BLK, VIRTIO_BLK_T_IN, u64::MAX, 0, 512, VIRTIO_BLK_S_IOERR),
        (BLK, VIRTIO_BLK_T_IN, 0, 0, MAX_DISK_TRANSFER + 512, VIRTIO_BLK_S_IOERR),
        (BLK, VIRTIO_BLK_T_OUT, 0, 100, 0, VIRTIO_BLK_S_IOERR),
        (BLK, VIRTIO_BLK_T_OUT, 0, 0, 0, VIRTIO_BLK_S_OK),
        (BLK, 11, 0, 16, 0, VIRTIO_BLK_S_UNSUPP),
        (READONLY_BLK, VIRTIO_BLK_T_OUT, 0, 512, 0, VIRTIO_BLK_S_IOERR),
        (READONLY_BLK, VIRTIO_BLK_T_FLUSH, 0, 0, 0, VIRTIO_BLK_S_OK),
    ] {
        let ticket = driver.request(queue, kind, sector, &vec![0; out], room);
        assert_eq!((driver.used(&ticket), driver.reply(&ticket)[room]), (Some(1), status as u8));
    }
    let ticket = driver.request(READONLY_BLK, VIRTIO_BLK_T_GET_ID, 0, &[], 20);
    assert_eq!(driver.reply(&ticket), b"understudy3\0\0\0\0\0\0\0\0\0\0");
    assert_eq!(driver.outputs(), []);
}
