//! What the guest sees: UART, interrupt controllers, timers and virtio.
