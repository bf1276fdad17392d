//! The end of the log: the entries that some backup may lack.

use std::collections::VecDeque;

use proto::protocol::Seq;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Tail<E> {
    after: Seq,
    entries: VecDeque<E>,
}

impl<E> Tail<E> {
    pub fn new(after: Seq) -> Self {
        Self { after, entries: VecDeque::new() }
    }

    /// The last entry before the tail.
    pub fn after(&self) -> Seq {
        self.after
    }

    pub fn last(&self) -> Seq {
        self.after + self.entries.len() as u64
    }

    pub fn push(&mut self, payload: E) {
        self.entries.push_back(payload);
    }

    /// Takes the first entry, unless it lies beyond `through`.
    pub fn pop(&mut self, through: Seq) -> Option<(Seq, E)> {
        let payload = self.entries.pop_front_if(|_| self.after < through)?;
        self.after += 1;
        Some((self.after, payload))
    }

    pub fn beyond(&self, seq: Seq) -> impl Iterator<Item = (Seq, &E)> {
        (self.after + 1..).zip(&self.entries).skip_while(move |(entry, _)| *entry <= seq)
    }

    /// Puts `other`, which starts within this tail, in place of all entries from there on.
    pub fn replace(&mut self, other: Self) {
        assert!((self.after..=self.last()).contains(&other.after), "the log would have a hole");
        self.entries.truncate((other.after - self.after) as usize);
        self.entries.extend(other.entries);
    }
}
