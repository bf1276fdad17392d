//! Decides which requests may run at once. No threads and no I/O.

use std::collections::VecDeque;
use std::ops::Range;

#[derive(Clone, Debug)]
pub enum Access {
    Read(Range<u64>),
    Write(Range<u64>),
    Flush,
}

impl Access {
    fn must_follow(&self, earlier: &Self) -> bool {
        match (earlier, self) {
            (Self::Write(a), Self::Read(b) | Self::Write(b)) | (Self::Read(a), Self::Write(b)) => {
                a.start < b.end && b.start < a.end
            }
            (Self::Write(_), Self::Flush) => true,
            _ => false,
        }
    }
}

/// Names a request that is running.
pub struct Ticket(u64);

struct Entry<T> {
    number: u64,
    access: Access,
    /// How many earlier requests it still waits for.
    blockers: usize,
    /// Present while it waits for them.
    work: Option<T>,
}

pub struct Queue<T> {
    /// Every request that has not finished, in the order of submission.
    entries: VecDeque<Entry<T>>,
    ready: VecDeque<(Ticket, T)>,
    submitted: u64,
}

impl<T> Queue<T> {
    pub fn new() -> Self {
        Self { entries: VecDeque::new(), ready: VecDeque::new(), submitted: 0 }
    }

    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    pub fn has_ready(&self) -> bool {
        !self.ready.is_empty()
    }

    pub fn push(&mut self, access: Access, work: T) {
        let number = self.submitted;
        self.submitted += 1;
        let blockers =
            self.entries.iter().filter(|entry| access.must_follow(&entry.access)).count();
        let mut work = Some(work);
        self.ready.extend(work.take_if(|_| blockers == 0).map(|work| (Ticket(number), work)));
        self.entries.push_back(Entry { number, access, blockers, work });
    }

    pub fn start(&mut self) -> Option<(Ticket, T)> {
        self.ready.pop_front()
    }

    pub fn finish(&mut self, Ticket(number): Ticket) {
        let index = self.entries.partition_point(|entry| entry.number < number);
        let finished = self.entries.remove(index).expect("a ticket has an entry");
        for later in self.entries.range_mut(index..) {
            if later.access.must_follow(&finished.access) {
                later.blockers -= 1;
                let work = later.work.take_if(|_| later.blockers == 0);
                self.ready.extend(work.map(|work| (Ticket(later.number), work)));
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn requests_wait_only_for_those_that_they_must_follow() {
        let mut queue = Queue::new();
        queue.push(Access::Write(0..2), "write");
        queue.push(Access::Read(1..3), "overlapping read");
        queue.push(Access::Read(2..4), "other read");
        queue.push(Access::Flush, "flush");
        queue.push(Access::Write(8..9), "later write");
        queue.push(Access::Write(2..3), "write over both reads");

        let mut rounds = Vec::new();
        while !queue.is_empty() {
            let (tickets, names): (Vec<_>, Vec<_>) = std::iter::from_fn(|| queue.start()).unzip();
            tickets.into_iter().rev().for_each(|ticket| queue.finish(ticket));
            rounds.push(names.join(", "));
        }
        let expected =
            ["write, other read, later write", "overlapping read, flush", "write over both reads"];
        assert_eq!(rounds, expected);
    }
}
