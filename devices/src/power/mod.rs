//! The ports through which a guest turns the machine off or resets it. They hold no state.

#[cfg(test)]
mod tests;

/// ACPI's sleep control register, and its sleep status register too.
pub const SLEEP_PORT: u16 = 0x600;
/// The sleep type that the ACPI tables give for S5, "soft off".
pub const S5_SLEEP_TYPE: u8 = 5;
/// ACPI's reset register.
pub const RESET_PORT: u16 = 0x601;
pub const RESET_VALUE: u8 = 1;

const SLP_TYP_SHIFT: u8 = 2;
const SLP_TYP: u8 = 0b111 << SLP_TYP_SHIFT;
const SLP_EN: u8 = 1 << 5;
/// Of the keyboard controller there is only the command that pulses the reset line.
const I8042_COMMAND_PORT: u16 = 0x64;
const I8042_RESET: u8 = 0xfe;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PowerRequest {
    Off,
    Reset,
}

/// `None` if the port is not one of these. None of them is ever busy, or has woken.
pub fn read(port: u16) -> Option<u8> {
    matches!(port, SLEEP_PORT | RESET_PORT | I8042_COMMAND_PORT).then_some(0)
}

pub fn write(port: u16, value: u8) -> Option<PowerRequest> {
    match (port, value) {
        (SLEEP_PORT, _)
            if value & (SLP_EN | SLP_TYP) == SLP_EN | S5_SLEEP_TYPE << SLP_TYP_SHIFT =>
        {
            Some(PowerRequest::Off)
        }
        (RESET_PORT, RESET_VALUE) | (I8042_COMMAND_PORT, I8042_RESET) => Some(PowerRequest::Reset),
        _ => None,
    }
}
