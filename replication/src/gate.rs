//! The gate: outputs that are not known to have left, in order.
//!
//! A primary holds them here until its backups have their entries. A backup keeps its suppressed
//! ones in the same place, so that a takeover finds them already waiting.

use std::collections::VecDeque;

use proto::protocol::Seq;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Gate<O> {
    held: VecDeque<(Seq, Vec<O>)>,
    released: Seq,
}

impl<O> Gate<O> {
    pub fn new() -> Self {
        Self { held: VecDeque::new(), released: 0 }
    }

    pub fn released(&self) -> Seq {
        self.released
    }

    pub fn entries(&self) -> impl Iterator<Item = (Seq, &[O])> {
        self.held.iter().map(|(seq, outputs)| (*seq, outputs.as_slice()))
    }

    pub fn hold(&mut self, seq: Seq, outputs: Vec<O>) {
        if !outputs.is_empty() {
            let place = self.held.partition_point(|(held, _)| *held <= seq);
            self.held.insert(place, (seq, outputs));
        }
    }

    /// Moves the watermark up to `through`, never back, and returns the outputs now behind it.
    pub fn open(&mut self, through: Seq) -> Option<Vec<O>> {
        self.released = self.released.max(through);
        let released = self.released;
        let (_, mut passed) = self.held.pop_front_if(|(seq, _)| *seq <= released)?;
        while let Some((_, outputs)) = self.held.pop_front_if(|(seq, _)| *seq <= released) {
            passed.extend(outputs);
        }
        Some(passed)
    }
}
