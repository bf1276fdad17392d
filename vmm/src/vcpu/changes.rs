//! Which pages changed since each of several moments. One dirty log feeds them all.

use std::collections::HashMap;

use epoch::PageSet;
use machine::Machine;
use proto::cluster::ReplicaId;

use crate::Error;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Since {
    /// The last checkpoint, sent or applied.
    Checkpoint,
    /// The last state that this backup was given.
    Restored,
    /// The last pages that this peer was given.
    Copied(ReplicaId),
}

pub(crate) struct Changes {
    used: PageSet,
    marks: HashMap<Since, PageSet>,
}

impl Changes {
    pub(crate) fn new(pages: u32) -> Self {
        Self { used: PageSet::new(pages), marks: HashMap::new() }
    }

    /// Every page that was ever written.
    pub(crate) fn used(&mut self, machine: &mut Machine) -> Result<&PageSet, Error> {
        machine.engine().sync_dirty().map_err(Error::failure)?;
        let dirty = machine.ram().take_dirty();
        for set in self.marks.values_mut().chain([&mut self.used]) {
            set.insert_all(&dirty);
        }
        Ok(&self.used)
    }

    /// The pages changed since `mark`, or all used pages if it was never set.
    pub(crate) fn since(&mut self, mark: Since, machine: &mut Machine) -> Result<PageSet, Error> {
        self.used(machine)?;
        Ok(self.marks.get(&mark).unwrap_or(&self.used).clone())
    }

    /// As `since`, and moves the mark to now.
    pub(crate) fn take(&mut self, mark: Since, machine: &mut Machine) -> Result<PageSet, Error> {
        let changed = self.since(mark, machine)?;
        self.marks.insert(mark, PageSet::new(machine.ram().pages()));
        Ok(changed)
    }

    pub(crate) fn forget(&mut self, mark: Since) {
        self.marks.remove(&mark);
    }
}
