//! Where everything is on the board: memory addresses, ports and interrupt pins.

use proto::spec::{MAX_DISKS, MAX_NICS};

pub const GDT: u64 = 0x500;
pub const BOOT_PARAMS: u64 = 0x7000;
pub const BOOT_STACK_TOP: u64 = 0x9000;
/// The top-level table, one directory pointer table and four directories.
pub const PAGE_TABLES: u64 = 0x9000;
pub const CMDLINE: u64 = 0x2_0000;
/// From here to [`KERNEL_START`] a PC has firmware, and the guest is told to keep out.
pub const FIRMWARE_START: u64 = 0x9_fc00;
/// The RSDP comes first, where a scan of the firmware's area finds it.
pub const ACPI_TABLES: u64 = 0xe_0000;
/// The lowest address at which a kernel may load.
pub const KERNEL_START: u64 = 1 << 20;

/// Each memory-mapped device has a window of this size.
pub const WINDOW_BYTES: u64 = 0x1000;
pub const VIRTIO: u64 = 0xd000_0000;
pub const IOAPIC: u64 = 0xfec0_0000;
pub const LAPIC: u64 = devices::lapic::BASE_ADDRESS;

pub const UART_PORT: u16 = 0x3f8;
pub const UART_PORTS: u8 = 8;
pub const RTC_PORT: u16 = 0x70;
pub const RTC_PORTS: u8 = 2;
/// Guest time in nanoseconds, low byte first, for a bare-metal guest that avoids the TSC.
pub const TIME_PORT: u16 = 0x608;

pub const UART_PIN: usize = 4;
pub const POWER_BUTTON_PIN: usize = 9;
pub const FIRST_VIRTIO_PIN: usize = 10;

// Besides the disks and the network there are virtio-rng and virtio-scsi.
const _: () = assert!(FIRST_VIRTIO_PIN + 2 + MAX_DISKS + MAX_NICS <= devices::ioapic::PINS);
