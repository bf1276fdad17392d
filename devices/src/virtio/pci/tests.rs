use proto::io::DiskResult;
use virtio_bindings::virtio_blk::VIRTIO_BLK_T_IN;

use super::driver::{COMMON, DEVICE, DEVICES, ISR};
use crate::pci::Msi;
use crate::virtio::driver::*;

const NIC: u8 = DEVICES[TRANSMIT.0];
const MSIX_ENABLE: u32 = 0x8000;
const MSIX_MASK_ALL: u32 = 0x4000;

fn running() -> Driver {
    Driver::stopped_model_2(true).on_pci().started()
}

fn send(driver: &mut Driver) -> Ticket {
    driver.offer(TRANSMIT, &[&[0; 72]], &[])
}

fn message(vector: u64) -> Msi {
    Msi { address: 0xfee0_0000, data: 0x30 + vector as u32 }
}

/// Enables MSI-X with every vector unmasked, vector 0 for the configuration and the next ones for
/// the queues. Returns the capability's offset and the table's address.
fn enable_msix(driver: &mut Driver, slot: usize) -> (u8, u64) {
    let (device, common) = (DEVICES[slot], driver.structure(slot, COMMON));
    let capability = driver.capability(device, 0x11, 0).unwrap();
    let place = driver.config(device, capability + 4, 4);
    let table = driver.bar(device, place as u8 & 7) + u64::from(place & !7);
    let queues = driver.load(common + 0x12, 2).unwrap();
    assert_eq!(u64::from(driver.config(device, capability + 2, 2)), queues);
    for vector in 0..=queues {
        assert_eq!(driver.load(table + 16 * vector + 12, 4), Some(1), "masked after a reset");
        driver.store(table + 16 * vector, 8, message(vector).address);
        driver.store(table + 16 * vector + 8, 8, message(vector).data.into());
        driver.store(common + 0x16, 2, vector.saturating_sub(1));
        driver.store(common + if vector == 0 { 0x10 } else { 0x1a }, 2, vector);
    }
    driver.configure(device, capability + 2, 2, MSIX_ENABLE);
    (capability, table)
}

#[test]
fn each_function_looks_as_firmware_and_kernels_require() {
    let driver = &mut Driver::stopped_model_2(true).on_pci();
    for (slot, (id, queues)) in [(4, 1), (8, 3), (2, 1), (2, 1), (1, 2)].into_iter().enumerate() {
        let device = DEVICES[slot];
        assert_eq!(driver.config(device, 0, 4), (0x1040 + id) << 16 | 0x1af4);
        let header = [(6, 2), (8, 1), (0x2e, 2), (0x3d, 1)];
        assert_eq!(header.map(|(at, bytes)| driver.config(device, at, bytes)), [0x10, 1, 0x40, 1]);
        for (kind, bytes) in [(1, 16), (2, 20), (3, 16), (4, 16), (5, 20)] {
            let length =
                driver.capability(device, 9, kind).map(|at| driver.config(device, at + 2, 1));
            assert_eq!(length, (slot != RNG.0 || kind != DEVICE).then_some(bytes));
        }
        let common = driver.structure(slot, COMMON);
        assert_eq!(driver.load(common + 0x12, 2), Some(queues));
        for (queue, size) in [(queues - 1, 256), (queues, 0)] {
            driver.store(common + 0x16, 2, queue);
            assert_eq!(driver.load(common + 0x18, 4), Some(0xffff << 16 | size));
        }
    }
}

#[test]
fn the_pin_stays_asserted_until_the_isr_is_read() {
    let driver = &mut running();
    let isr = driver.structure(TRANSMIT.0, ISR);
    send(driver);
    assert_eq!((driver.outputs().len(), driver.interrupts()), (1, (1 << NIC, vec![])));
    driver.save_and_restore();
    assert_eq!(driver.interrupts().0, 1 << NIC);

    driver.configure(NIC, 4, 2, 0x406);
    assert_eq!((driver.interrupts().0, driver.config(NIC, 4, 4)), (0, 0x18_0406));
    driver.configure(NIC, 4, 2, 6);
    assert_eq!(driver.interrupts().0, 1 << NIC);
    assert_eq!([driver.load(isr, 1), driver.load(isr, 1)], [Some(1), Some(0)]);
    assert_eq!((driver.interrupts().0, driver.config(NIC, 6, 2)), (0, 0x10));
}

#[test]
fn a_masked_message_is_pending_until_it_is_unmasked() {
    let driver = &mut running();
    let (capability, table) = enable_msix(driver, TRANSMIT.0);
    let pending = table + u64::from(driver.config(NIC, capability + 8, 4) & !7);
    send(driver);
    assert_eq!(driver.interrupts(), (0, vec![message(2)]));

    for whole_function in [false, true] {
        let mask = |driver: &mut Driver, on: bool| match whole_function {
            true => driver.configure(
                NIC,
                capability + 2,
                2,
                MSIX_ENABLE | (u32::from(on) * MSIX_MASK_ALL),
            ),
            false => driver.store(table + 2 * 16 + 12, 4, on.into()),
        };
        mask(driver, true);
        send(driver);
        driver.outputs();
        assert_eq!((driver.interrupts(), driver.load(pending, 8)), ((0, vec![]), Some(4)));
        driver.save_and_restore();
        mask(driver, false);
        assert_eq!((driver.interrupts().1, driver.load(pending, 8)), (vec![message(2)], Some(0)));
    }
    driver.configure(NIC, capability + 2, 2, 0);
    assert_eq!(driver.interrupts(), (0, vec![]), "an old cause must not assert the pin");
}

#[test]
fn a_vector_is_refused_beyond_the_table_and_forgotten_at_a_reset() {
    let driver = &mut running();
    enable_msix(driver, TRANSMIT.0);
    let common = driver.structure(TRANSMIT.0, COMMON);
    driver.store(common + 0x10, 2, 3);
    assert_eq!([0x10, 0x1a].map(|at| driver.load(common + at, 2)), [Some(0xffff), Some(2)]);
    driver.start(TRANSMIT.0);
    send(driver);
    assert_eq!(driver.interrupts(), (0, vec![]));
}

#[test]
fn a_grown_disk_interrupts_on_the_configuration_vector() {
    let driver = &mut running();
    enable_msix(driver, BLK.0);
    driver.resize(1, SECTORS + 1);
    assert_eq!(driver.interrupts(), (0, vec![message(0)]));
    let [common, config] = [COMMON, DEVICE].map(|kind| driver.structure(BLK.0, kind));
    assert_eq!(
        (driver.load(common + 0x15, 1), driver.load(config, 8)),
        (Some(1), Some(SECTORS + 1))
    );
}

#[test]
fn the_registers_can_be_reached_through_configuration_space_alone() {
    let driver = &mut running();
    let (device, window) = (DEVICES[SCSI.0], driver.capability(DEVICES[SCSI.0], 9, 5).unwrap());
    let aim = |driver: &mut Driver, kind, offset, length| {
        let capability = driver.capability(device, 9, kind).unwrap();
        let [bar, start] = [4, 8].map(|field| driver.config(device, capability + field, 4));
        for (field, value) in [(4, bar), (8, start + offset), (12, length)] {
            driver.configure(device, window + field, 4, value);
        }
    };
    driver.configure(device, 4, 2, 4);
    aim(driver, DEVICE, 8, 4);
    assert_eq!(driver.config(device, window + 16, 4), 1024);
    aim(driver, COMMON, 0x14, 1);
    assert_eq!(driver.config(device, window + 16, 1), 15);
    driver.configure(device, window + 16, 1, 0);
    driver.configure(device, 4, 2, 6);
    let status = driver.structure(SCSI.0, COMMON) + 0x14;
    assert_eq!(driver.load(status, 1), Some(0));
}

#[test]
fn a_device_that_is_no_longer_bus_master_leaves_memory_alone() {
    let driver = &mut running();
    let read = |driver: &mut Driver| driver.request(BLK, VIRTIO_BLK_T_IN, 0, &[], 512);
    let old = read(driver);
    let request = driver.only_request();
    driver.configure(DEVICES[BLK.0], 4, 2, 2);
    driver.save_and_restore();
    driver.complete(&request, DiskResult::Data(vec![1; 512].into()));
    assert_eq!((driver.reply(&old), driver.interrupts().0), (vec![UNTOUCHED; 513], 0));
    driver.configure(DEVICES[BLK.0], 4, 2, 6);
    read(driver);
    assert_eq!(driver.outputs(), [], "the old rings may be another program's memory by now");

    driver.start(BLK.0);
    read(driver);
    assert_eq!(driver.outputs().len(), 1);
}

#[test]
fn vectors_that_no_driver_could_choose_are_not_restored() {
    let driver = &mut running();
    let function = &mut super::Function::new(RNG.0, &mut driver.virtio);
    let damage: [fn(&mut super::FunctionState); 2] =
        [|state| state.vectors.config = 2, |state| state.vectors.queues.clear()];
    for damage in damage {
        let mut state = function.save();
        assert!(function.restore(&state, &mut driver.virtio).is_ok());
        damage(&mut state);
        assert!(function.restore(&state, &mut driver.virtio).is_err());
    }
}
