//! Bounds the log that a backup holds, whatever its primary sends.

use std::collections::VecDeque;

use replication::Seq;

/// Room for a joiner's lag, beside a whole checkpoint and a repair behind it.
const SPARE_BYTES: u64 = 1 << 30;

/// The entries that were received and are not yet executed, each with its size.
pub(super) struct Backlog {
    entries: VecDeque<(Seq, u64)>,
    bytes: u64,
    limit: u64,
}

impl Backlog {
    pub(super) fn new(memory_bytes: u64) -> Self {
        Self { entries: VecDeque::new(), bytes: 0, limit: 2 * memory_bytes + SPARE_BYTES }
    }

    pub(super) fn received(&mut self, seq: Seq, bytes: usize) -> Result<(), String> {
        if self.bytes + bytes as u64 > self.limit {
            return Err(format!("the primary is over {} MiB of log ahead", self.limit >> 20));
        }
        self.entries.push_back((seq, bytes as u64));
        self.bytes += bytes as u64;
        Ok(())
    }

    pub(super) fn executed(&mut self, through: Seq) {
        while let Some((_, bytes)) = self.entries.pop_front_if(|(seq, _)| *seq <= through) {
            self.bytes -= bytes;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_unexecuted_entries_count_against_the_limit() {
        let (mut backlog, half) = (Backlog::new(0), SPARE_BYTES as usize / 2);
        assert!(backlog.received(1, half).and(backlog.received(2, half)).is_ok());
        assert!(backlog.received(3, 1).is_err());
        backlog.executed(1);
        assert!(backlog.received(3, half).is_ok());
    }
}
