use super::*;

/// Thursday 29 February 2024, 23:59:58.
const LEAP_DAY: u64 = 1_709_251_198 * NANOS_PER_SECOND;
const FIELDS: [u8; 8] = [CENTURY, YEAR, MONTH, DAY, WEEKDAY, HOURS, MINUTES, SECONDS];

fn get(rtc: &mut Rtc, index: u8, now: u64) -> u8 {
    rtc.write(0, index, now);
    rtc.read(1, now)
}

fn set(rtc: &mut Rtc, index: u8, value: u8, now: u64) {
    rtc.write(0, index, now);
    rtc.write(1, value, now);
}

fn date(rtc: &mut Rtc, now: u64) -> [u8; 8] {
    FIELDS.map(|index| get(rtc, index, now))
}

#[test]
fn it_shows_the_date_in_each_format() {
    let mut rtc = Rtc::default();
    let later = LEAP_DAY + 2 * NANOS_PER_SECOND;
    assert_eq!(date(&mut rtc, LEAP_DAY), [0x20, 0x24, 2, 0x29, 5, 0x23, 0x59, 0x58]);
    assert_eq!(date(&mut rtc, later), [0x20, 0x24, 3, 1, 6, 0, 0, 0]);
    set(&mut rtc, REGISTER_B, B_BINARY, LEAP_DAY);
    assert_eq!(date(&mut rtc, LEAP_DAY), [20, 24, 2, 29, 5, HOURS_PM | 11, 59, 58]);
    assert_eq!(get(&mut rtc, HOURS, later), 12);
    set(&mut rtc, REGISTER_A, 0xff, later);
    assert_eq!([REGISTER_A, 0x80 | REGISTER_D].map(|at| get(&mut rtc, at, later)), [0x7f, D_VALID]);
}

#[test]
fn a_time_that_the_guest_sets_runs_on_and_is_saved() {
    let mut rtc = Rtc::default();
    set(&mut rtc, REGISTER_B, B_SET | B_24_HOURS, LEAP_DAY);
    for (index, value) in FIELDS.into_iter().zip([0x19, 0x99, 0x12, 0x31, 6, 0x23, 0x59, 0x59]) {
        set(&mut rtc, index, value, LEAP_DAY);
    }
    set(&mut rtc, REGISTER_B, B_24_HOURS, LEAP_DAY);
    set(&mut rtc, 0x40, 0xa5, LEAP_DAY);

    let mut copy = Rtc::restore(&rtc.save()).unwrap();
    assert_eq!(date(&mut copy, LEAP_DAY + NANOS_PER_SECOND), [0x20, 0, 1, 1, 7, 0, 0, 0]);
    assert_eq!(get(&mut copy, 0x40, LEAP_DAY), 0xa5);
}

#[test]
fn an_impossible_date_or_index_is_refused() {
    let mut rtc = Rtc::default();
    set(&mut rtc, DAY, 0x30, LEAP_DAY);
    assert_eq!(get(&mut rtc, DAY, LEAP_DAY), 0x29);
    assert!(Rtc::restore(&RtcState { index: 128, ..rtc.save() }).is_err());
}
