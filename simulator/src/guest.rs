//! A guest small enough to model-check, and sensitive to everything that the protocol could lose.
//!
//! It hashes every input into a digest, prints the digest, and overwrites one disk block, a write
//! at a time. Each word that it prints names the one before, and the last write that completed.

use crate::NodeId;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Work {
    Think,
    Speak,
    Write,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Input {
    /// Stands for all that a host cannot repeat, such as its clock: no two hosts give the same.
    Tick {
        host: NodeId,
        work: Work,
    },
    Completed,
    /// P7. The driver retries its write, if it has one.
    Uncertain,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Block {
    pub version: u64,
    pub value: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Word {
    pub offset: usize,
    pub value: u64,
    pub previous: u64,
    pub written: Block,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Output {
    Word(Word),
    Write(Block),
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Guest {
    pub epoch: u64,
    pub digest: u64,
    pub words: usize,
    last_word: u64,
    pub written: Block,
    pub outstanding: Option<Block>,
}

impl Guest {
    pub fn run_epoch(&mut self, inputs: &[Input]) -> Vec<Output> {
        self.epoch += 1;
        let mut outputs = Vec::new();
        for input in inputs {
            match *input {
                Input::Tick { host, work } => {
                    self.absorb((host as u64) << 8 | work as u64);
                    if work == Work::Think {
                        continue;
                    }
                    if work == Work::Write && self.outstanding.is_none() {
                        let version = self.written.version + 1;
                        self.outstanding = Some(Block { version, value: self.digest });
                        outputs.extend(self.outstanding.map(Output::Write));
                    }
                }
                Input::Completed => {
                    self.absorb(u64::MAX);
                    self.written = self.outstanding.take().unwrap_or(self.written);
                }
                Input::Uncertain => {
                    self.absorb(u64::MAX - 1);
                    outputs.extend(self.outstanding.map(Output::Write));
                }
            }
            outputs.push(self.speak());
        }
        outputs
    }

    /// Makes this replica differ from the others.
    pub fn glitch(&mut self) {
        self.absorb(u64::MAX - 2);
    }

    fn absorb(&mut self, value: u64) {
        const ODD: u64 = 0x9e37_79b9_7f4a_7c15;
        self.digest = (self.digest.rotate_left(23) ^ value).wrapping_add(1).wrapping_mul(ODD);
    }

    fn speak(&mut self) -> Output {
        let (offset, previous) = (self.words, self.last_word);
        (self.words, self.last_word) = (offset + 1, self.digest);
        Output::Word(Word { offset, value: self.digest, previous, written: self.written })
    }
}
