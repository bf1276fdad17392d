//! The entries that were looked up last. A page's own table of entries is several cache misses away.

use super::key;
use crate::compile::Entry;
use crate::mode::Variant;

const SLOT_BITS: u32 = 9;

/// Names an entry among those of all pages. No page has the identity 0, so neither is a name 0.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Name(u64);

impl Name {
    #[inline]
    pub fn new(identity: u16, offset: u16, variant: Variant, exact: bool) -> Self {
        Self(u64::from(identity) << 32 | u64::from(key(offset, variant, exact)))
    }

    #[inline]
    fn slot(self) -> usize {
        (self.0.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (64 - SLOT_BITS)) as usize
    }
}

pub struct Recent {
    slots: Box<[(Name, Entry); 1 << SLOT_BITS]>,
    /// Where the last run stopped. The guest has often pushed a slot out of the processor's cache.
    stop: (Name, Entry),
}

impl Recent {
    const EMPTY: (Name, Entry) = (Name(0), Entry { direct: 0, checked: None });

    pub fn new() -> Self {
        Self { slots: Box::new([Self::EMPTY; 1 << SLOT_BITS]), stop: Self::EMPTY }
    }

    #[inline]
    pub fn get(&self, name: Name) -> Option<Entry> {
        let (held, entry) = self.slots[name.slot()];
        (held == name).then_some(entry)
    }

    #[inline]
    pub fn insert(&mut self, name: Name, entry: Entry) {
        self.slots[name.slot()] = (name, entry);
    }

    #[inline]
    pub fn stop_at(&self, name: Name) -> Option<Entry> {
        (self.stop.0 == name).then_some(self.stop.1)
    }

    #[inline]
    pub fn note_stop(&mut self, name: Name, entry: Entry) {
        self.stop = (name, entry);
    }

    pub fn keep_stop(&mut self) {
        self.insert(self.stop.0, self.stop.1);
    }

    pub fn clear(&mut self) {
        self.slots.fill(Self::EMPTY);
        self.stop = Self::EMPTY;
    }
}
