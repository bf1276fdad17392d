//! What machine model 2 adds: firmware as a driver, thin provisioning, and disks that grow.

use super::*;

/// A driver that accepts no feature but `VERSION_1`, as SeaBIOS and OVMF do.
fn firmware() -> Driver {
    let mut driver = Driver::stopped_model_2(true).on_pci();
    driver.declined = u32::MAX.into();
    driver.started()
}

/// The request that a command with this data becomes, or its sense key and code.
fn submit(
    driver: &mut Driver,
    lun: u8,
    cdb: &[u8],
    data: &[u8],
) -> Result<Option<DiskOp>, (u8, u8)> {
    let ticket = driver.command(lun, 0, cdb, data, 0);
    let request = driver.disk_requests().pop();
    driver.save_and_restore();
    request.iter().for_each(|request| driver.complete(request, DiskResult::Done));
    let reply = driver.reply(&ticket);
    match ending(driver, &ticket) {
        (VIRTIO_SCSI_S_OK, STATUS_GOOD) => Ok(request.map(|request| request.op)),
        _ => Err((reply[14], reply[24])),
    }
}

fn unmap(driver: &mut Driver, lun: u8, ranges: &[(u64, u32)]) -> Result<Option<DiskOp>, (u8, u8)> {
    let bytes = 16 * ranges.len() as u8;
    let mut list = vec![0, bytes + 6, 0, bytes, 0, 0, 0, 0];
    for (first, count) in ranges {
        list.extend([&first.to_be_bytes()[..], &count.to_be_bytes(), &[0; 4]].concat());
    }
    submit(driver, lun, &[0x42, 0, 0, 0, 0, 0, 0, 0, list.len() as u8], &list)
}

fn write_same_16(flags: u8, first: u64, count: u32) -> Vec<u8> {
    [&[0x93, flags][..], &first.to_be_bytes(), &count.to_be_bytes()].concat()
}

#[test]
fn only_a_driver_that_is_known_to_retry_may_be_left_uncertain() {
    for (mut driver, retries) in [(firmware(), false), (Driver::model_2(), true)] {
        driver.command(0, 1, &READ, &[], 512);
        driver.outputs();
        driver.save_and_restore();
        assert!(
            matches!(&driver.virtio.outstanding()[..], [only] if only.driver_retries == retries)
        );
    }
}

#[test]
fn a_write_with_fua_ends_only_after_a_flush() {
    let driver = &mut firmware();
    let cdb = [0x2a, 8, 0, 0, 0, 9, 0, 0, 1];
    let ticket = driver.command(0, 1, &cdb, &[1; 512], 0);
    for op in [DiskOp::Write { offset: 9 * 512, data: vec![1; 512].into() }, DiskOp::Flush] {
        let request = driver.only_request();
        assert_eq!((&request.op, driver.used(&ticket)), (&op, None));
        driver.save_and_restore();
        driver.complete(&request, DiskResult::Done);
    }
    assert_eq!(driver.reply(&ticket), [0; SCSI_RESPONSE_BYTES]);

    let ticket = driver.command(0, 1, &cdb, &[1; 512], 0);
    let request = driver.only_request();
    driver.complete(&request, DiskResult::Uncertain);
    assert_eq!((ending(driver, &ticket).0, driver.outputs()), (VIRTIO_SCSI_S_RESET, vec![]));
}

#[test]
fn a_disk_says_what_linux_needs_to_discard_and_to_write_zeroes() {
    for (discard, lun) in [(true, 0), (false, 0), (true, 1)] {
        let driver = &mut Driver::stopped_model_2(discard).started();
        let (writable, thin) = (lun == 0, discard && lun == 0);
        let capacity =
            ask(driver, lun, &[0x9e, 0x10, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 32]).unwrap();
        assert_eq!((capacity.len(), capacity[14]), (32, if thin { 0xc0 } else { 0 }));
        let mut page = |code| ask(driver, lun, &[0x12, 1, code, 1, 0]);
        assert_eq!(page(0).unwrap()[4..].contains(&0xb2), thin);
        assert_eq!(page(0xb2).ok().map(|page| page[5]), thin.then_some(0xe4));
        let limits = page(0xb0).unwrap();
        assert_eq!(u32::from_be_bytes(field(&limits, 12)), 2048);
        let limits = [20, 24, 40].map(|at| u32::from_be_bytes(field(&limits, at)));
        assert_eq!(limits, [u32::from(thin) << 18, thin.into(), u32::from(writable) << 18]);
        let supported =
            |opcode| ask(driver, lun, &[0xa3, 0x0c, 1, opcode, 0, 0, 0, 0, 2, 0]).unwrap()[1] == 3;
        assert_eq!([0x42, 0x41, 0x93].map(supported), [thin, writable, writable]);
    }
}

#[test]
fn unmap_discards_one_range() {
    let driver = &mut Driver::model_2();
    let discard = DiskOp::Discard { offset: 512 << 32, length: 128 << 20 };
    assert_eq!(unmap(driver, 0, &[(1 << 32, 1 << 18)]), Ok(Some(discard)));
    assert_eq!((unmap(driver, 0, &[]), unmap(driver, 0, &[(5, 0)])), (Ok(None), Ok(None)));
    assert_eq!(unmap(driver, 0, &[(SECTORS, 1)]), Err((5, 0x21)));
    assert_eq!(unmap(driver, 0, &[(0, (1 << 18) + 1)]), Err((5, 0x26)));
    assert_eq!(unmap(driver, 0, &[(0, 1), (8, 1)]), Err((5, 0x26)));
    assert_eq!(submit(driver, 0, &[0x42, 0, 0, 0, 0, 0, 0, 0, 7], &[0; 7]), Err((5, 0x1a)));
    assert_eq!(unmap(driver, 1, &[(0, 1)]), Err((5, 0x20)));
}

#[test]
fn write_same_zeroes_a_range_or_repeats_a_block() {
    for discard in [true, false] {
        let driver = &mut Driver::stopped_model_2(discard).started();
        let zeroes = |unmap| Ok(Some(DiskOp::WriteZeroes { offset: 1024, length: 1536, unmap }));
        assert_eq!(submit(driver, 0, &[0x41, 0, 0, 0, 0, 2, 0, 0, 3], &[0; 512]), zeroes(false));
        assert_eq!(submit(driver, 0, &write_same_16(8, 2, 3), &[0; 512]), zeroes(discard));
        assert_eq!(submit(driver, 0, &write_same_16(1, 2, 3), &[]), zeroes(false));
        let repeated = DiskOp::Write { offset: 1024, data: vec![6; 1536].into() };
        assert_eq!(submit(driver, 0, &write_same_16(8, 2, 3), &[6; 512]), Ok(Some(repeated)));
        for (flags, first, count, code) in
            [(0, 0, 0, 0x24), (0x10, 0, 1, 0x24), (0, 0, 2049, 0x24), (0, SECTORS, 1, 0x21)]
        {
            let cdb = write_same_16(flags, first, count);
            assert_eq!(submit(driver, 0, &cdb, &[6; 512]), Err((5, code)));
        }
    }
}

#[test]
fn a_grown_disk_sends_an_event_and_one_unit_attention() {
    let driver = &mut Driver::model_2();
    driver.resize(2, 200);
    driver.save_and_restore();
    let (event, spare) = (driver.offer(EVENTS, &[], &[16]), driver.offer(EVENTS, &[], &[16]));
    assert_eq!(driver.reply(&event), [3, 0, 0, 0, 1, 0, 0, 1, 0, 0, 0, 0, 0x2a, 9, 0, 0]);
    assert_eq!((driver.used(&event), driver.used(&spare)), (Some(16), None));
    assert!(ask(driver, 1, &[0x12, 0, 0, 0, 36]).is_ok() && ask(driver, 0, &[0]).is_ok());
    assert_eq!(ask(driver, 1, &[0x25]), Err((6, 0x2a)));
    assert_eq!(ask(driver, 1, &[0x25]).unwrap()[3], 199);

    driver.resize(2, 300);
    assert_eq!(driver.used(&spare), Some(16));
    assert_eq!(ask(driver, 1, &[0x03, 0, 0, 0, 18]).unwrap()[12..14], [0x2a, 9]);
    driver.command(1, 0, &[0x08, 0, 1, 43, 1], &[], 512);
    assert_eq!(driver.only_request().op, DiskOp::Read { offset: 299 * 512, length: 512 });
}

#[test]
fn a_disk_that_grows_under_firmware_fails_no_command() {
    let driver = &mut firmware();
    driver.resize(2, 200);
    assert_eq!(ask(driver, 1, &[0x25]).unwrap()[3], 199);
}
