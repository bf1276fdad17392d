use proto::io::Output;
use virtio_bindings::virtio_mmio::VIRTIO_MMIO_CONFIG;

use super::*;
use crate::InputError;
use crate::virtio::MAX_FRAMES;
use crate::virtio::driver::*;

fn receive(driver: &mut Driver, nic: u8, frame: Vec<u8>) -> Result<(), InputError> {
    driver.virtio.receive_frame(nic, &frame.into(), &driver.memory)
}

#[test]
fn the_configuration_holds_the_address_the_link_and_the_mtu() {
    let mut config = [0xff; 14];
    Driver::new().virtio.read(RECEIVE.0, VIRTIO_MMIO_CONFIG, &mut config);
    assert_eq!(config, [2, 1, 2, 3, 4, 5, 1, 0, 1, 0, 0xdc, 5, 0, 0]);
}

#[test]
fn a_frame_leaves_without_its_header_unless_its_length_is_impossible() {
    let mut driver = Driver::new();
    for length in [13, 60, MAX_FRAME_BYTES + 1] {
        let ticket = driver.offer(
            TRANSMIT,
            &[&[0; 5], &[0, 0, 0, 0, 0, 0, 0, 7], &vec![7; length - 1]],
            &[],
        );
        assert_eq!(driver.used(&ticket), Some(0));
    }
    assert_eq!(driver.outputs(), [Output::Packet { nic: 0, frame: vec![7; 60].into() }]);
}

#[test]
fn a_flood_of_sent_frames_ends_the_epoch_and_is_bounded() {
    let mut driver = Driver::new();
    for sent in 1..=MAX_FRAMES + 5 {
        driver.offer(TRANSMIT, &[&[0; 72]], &[]);
        assert_eq!(driver.virtio.outputs_full(), sent >= 256);
    }
    assert_eq!(driver.outputs().len(), MAX_FRAMES);
    assert!(!driver.virtio.outputs_full());
}

#[test]
fn received_frames_wait_for_buffers_in_a_bounded_backlog() {
    let mut driver = Driver::new();
    for number in 0..100 {
        assert_eq!(driver.virtio.frame_room(0), number < MAX_BACKLOG);
        receive(&mut driver, 0, vec![number as u8; 60]).unwrap();
    }
    driver.save_and_restore();
    let small = driver.offer(RECEIVE, &[], &[71]);
    assert_eq!(driver.used(&small), Some(0));
    for number in 1..MAX_BACKLOG {
        let ticket = driver.offer(RECEIVE, &[], &[10, 62]);
        assert_eq!(driver.used(&ticket), Some(72));
        assert_eq!(driver.reply(&ticket), [&HEADER[..], &[number as u8; 60]].concat());
    }
    let spare = driver.offer(RECEIVE, &[], &[1530]);
    assert_eq!(driver.used(&spare), None);
    receive(&mut driver, 0, vec![1; MAX_FRAME_BYTES]).unwrap();
    assert_eq!(driver.used(&spare), Some(1530));
}

#[test]
fn frames_from_before_the_driver_started_are_gone_and_bad_ones_are_refused() {
    let mut driver = Driver::new();
    receive(&mut driver, 0, vec![1; 60]).unwrap();
    driver.virtio.reset();
    receive(&mut driver, 0, vec![2; 60]).unwrap();
    driver.start(RECEIVE.0);
    let ticket = driver.offer(RECEIVE, &[], &[1530]);
    assert_eq!(receive(&mut driver, 1, vec![0; 60]), Err(InputError::UnknownNic(1)));
    assert_eq!(receive(&mut driver, 0, vec![0; 1519]), Err(InputError::FrameTooLong(1519)));
    assert_eq!(driver.used(&ticket), None);
}
