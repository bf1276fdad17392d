use super::*;

#[test]
fn only_the_documented_writes_act() {
    assert_eq!(write(0x600, 0x34), Some(PowerRequest::Off));
    assert_eq!([write(0x601, 1), write(0x64, 0xfe)], [Some(PowerRequest::Reset); 2]);
    // Linux clears the wake status first. The others are S5 without its enable bit, and S3.
    for (port, value) in [(0x600, 0x80), (0x600, 0x14), (0x600, 0x2c), (0x601, 0), (0x64, 0xaa)] {
        assert_eq!(write(port, value), None);
    }
    assert_eq!([read(0x64), read(0x65)], [Some(0), None]);
}
