//! The last line that the built-in guest prints.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Report {
    /// Every check that the guest made has passed.
    pub ok: bool,
    /// Depends on the job alone.
    pub checksum: u64,
    /// Disk requests that completed as uncertain, and were repeated.
    pub retries: u64,
    /// How long the workload took, without start-up.
    pub nanos: u64,
}

impl Report {
    /// Finds the last whole report in a guest's console output.
    pub fn parse(console: &str) -> Option<Self> {
        // A line that has not ended may still lack digits.
        let whole_lines = &console[..console.rfind('\n')? + 1];
        whole_lines.lines().rev().find_map(Self::parse_line)
    }

    fn parse_line(line: &str) -> Option<Self> {
        let mut fields = line.strip_prefix("report ")?.split_whitespace();
        let mut field = |name| fields.next()?.strip_prefix(name);
        Some(Self {
            ok: field("ok=")?.parse().ok()?,
            checksum: u64::from_str_radix(field("checksum=")?, 16).ok()?,
            retries: field("retries=")?.parse().ok()?,
            nanos: field("nanos=")?.parse().ok()?,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const CONSOLE: &str = "cpu 1/1 00000000000000ff\r\n\
        report ok=true checksum=00000000000000ff retries=2 nanos=12345\r\n";

    #[test]
    fn a_report_is_found_after_progress_lines() {
        let report = Report { ok: true, checksum: 255, retries: 2, nanos: 12345 };
        assert_eq!(Report::parse(CONSOLE), Some(report));
    }

    #[test]
    fn a_report_that_is_cut_off_is_none() {
        for length in 0..CONSOLE.len() {
            assert_eq!(Report::parse(&CONSOLE[..length]), None, "{length} bytes");
        }
    }
}
