use crate::virtio::driver::*;

#[test]
fn buffers_wait_for_entropy_and_are_filled_in_order() {
    let mut driver = Driver::new();
    driver.virtio.receive_entropy(&[9; 8], &driver.memory);
    let (first, second) = (driver.offer(RNG, &[], &[1, 2]), driver.offer(RNG, &[], &[4]));
    let huge = driver.offer(RNG, &[], &[1 << 20]);
    driver.save_and_restore();
    assert_eq!((driver.virtio.entropy_wanted(), driver.used(&first)), (3, None));

    driver.virtio.receive_entropy(&[1, 2, 3, 4, 5], &driver.memory);
    assert_eq!((driver.used(&first), driver.reply(&first)), (Some(3), vec![1, 2, 3]));
    assert_eq!((driver.used(&second), &driver.reply(&second)[..2]), (Some(2), &[4, 5][..]));
    assert_eq!(driver.virtio.entropy_wanted(), super::MAX_WANTED);

    driver.virtio.reset();
    driver.virtio.receive_entropy(&[1], &driver.memory);
    assert_eq!((driver.virtio.entropy_wanted(), driver.reply(&huge)[0]), (0, UNTOUCHED));
}
