//! The guest's memory as Rust reaches it: translation, the TLB's upkeep, and writes to pages that
//! the translator has cached something from.

pub mod tlb;
pub mod upper;
pub mod walk;

use std::ops::Range;

use epoch::Bus;

pub use self::walk::Intent;
use self::walk::{FRAME, Paging, Walk};
use crate::Translator;
use crate::arch::{Fault, PAGE, PAGE_OFFSET, UPPER_HALF, is_canonical, require, vector};
use crate::mode::FOUR_GIB;

/// A device sees no access wider than this.
const MAX_DEVICE_ACCESS: usize = 8;

/// Where a guest address leads.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Place {
    /// An offset in RAM that may be used in place.
    Ram(usize),
    /// An offset in RAM that holds code or a page table, and is about to be written.
    Watched(usize),
    Device(u64),
}

/// The places of an access of up to a page, and how many of its bytes are in the first.
#[derive(Clone, Copy, Debug)]
pub struct Places {
    first: Place,
    second: Option<(usize, Place)>,
}

impl Places {
    /// The offset of the whole access, if it may be done in place.
    pub fn contiguous(&self) -> Option<usize> {
        match (self.first, self.second) {
            (Place::Ram(start), None) => Some(start),
            (Place::Ram(start), Some((split, Place::Ram(rest)))) if rest == start + split => {
                Some(start)
            }
            _ => None,
        }
    }

    pub fn start_in_ram(&self) -> Option<usize> {
        match self.first {
            Place::Ram(offset) | Place::Watched(offset) => Some(offset),
            Place::Device(_) => None,
        }
    }

    pub fn has_device(&self) -> bool {
        matches!(
            (self.first, self.second),
            (Place::Device(_), _) | (_, Some((_, Place::Device(_))))
        )
    }

    fn parts(&self, bytes: usize) -> impl Iterator<Item = (Place, Range<usize>)> {
        let first = (self.first, 0..self.second.map_or(bytes, |(split, _)| split));
        [first].into_iter().chain(self.second.map(|(split, place)| (place, split..bytes)))
    }
}

/// What a translation may do on its way.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Effects {
    All,
    /// Set accessed and dirty bits, unless that changes code, which may be running.
    OnData,
    /// Nothing that the guest could see.
    Hidden,
}

pub fn page_of(offset: usize) -> u32 {
    (offset / PAGE as usize) as u32
}

/// How many bytes there are from `address` to the end of its page.
pub fn rest_of_page(address: u64) -> usize {
    (PAGE - (address & PAGE_OFFSET)) as usize
}

impl Translator {
    fn paging(&self) -> Paging {
        Paging::of(&self.context.cpu)
    }

    /// Walks the tables, sets their bits and watches them. `None` if `effects` does not allow it.
    pub(crate) fn walk(
        &mut self,
        address: u64,
        intent: Intent,
        user: bool,
        effects: Effects,
    ) -> Result<Option<Walk>, Fault> {
        require(is_canonical(address), Fault::GP)?;
        self.tlb.make_room(&mut self.context.tables);
        let walk = walk::walk(&self.context.cpu, &self.memory, address, intent, user)?;
        let mut updates = walk.entries().iter().filter(|(_, bits)| *bits != 0);
        let refused = match effects {
            Effects::All => false,
            Effects::OnData => updates.any(|&(offset, _)| self.cache.has_code(page_of(offset))),
            Effects::Hidden => updates.next().is_some(),
        };
        if refused {
            return Ok(None);
        }
        self.counters.walks += 1;
        let levels = (0..=self.paging().first_level()).rev();
        for (&(offset, bits), level) in walk.entries().iter().zip(levels) {
            let page = page_of(offset);
            if self.tlb.note_table(&mut self.context.tables, page, level, address) {
                self.watch(page);
            }
            if bits != 0 {
                self.memory.all_mut()[offset] |= bits as u8;
                self.memory.ram.mark_dirty(page);
                self.code_written(offset, 1);
            }
        }
        Ok(Some(walk))
    }

    /// Makes sure that neither a device nor code in a window writes `page` unnoticed.
    #[inline]
    pub(crate) fn watch(&mut self, page: u32) {
        self.memory.ram.watch(page);
        self.windows.protect(page);
    }

    pub(crate) fn is_watched(&self, page: u32) -> bool {
        self.tlb.is_table(page) || self.cache.has_code(page) || self.windows.is_table(page)
    }

    /// Translates the address of one byte of data, and enters it in the TLB if it can.
    #[inline]
    fn place_with(
        &mut self,
        address: u64,
        intent: Intent,
        user: bool,
        effects: Effects,
    ) -> Result<Option<Place>, Fault> {
        match tlb::find_data(
            &self.context.tables[usize::from(user)],
            address,
            intent == Intent::Write,
        ) {
            Some(host) => Ok(Some(Place::Ram(self.memory.offset_of(host)))),
            None => self.place_after_miss(address, intent, user, effects),
        }
    }

    fn place_after_miss(
        &mut self,
        address: u64,
        intent: Intent,
        user: bool,
        effects: Effects,
    ) -> Result<Option<Place>, Fault> {
        let address = if self.is_long_mode() { address } else { address % FOUR_GIB };
        let Some(walk) = self.walk(address, intent, user, effects)? else { return Ok(None) };
        let Some(page) = self.memory.ram.page_at(walk.physical) else {
            return Ok(Some(Place::Device(walk.physical)));
        };
        let offset = page as usize * PAGE as usize + (address & PAGE_OFFSET) as usize;
        let writes = intent == Intent::Write;
        if !user {
            self.windows.note_kernel_address(address);
        }
        if writes && !self.windows.is_program_active() {
            self.windows.note_write(page);
        }
        if writes && self.is_watched(page) {
            return Ok(Some(Place::Watched(offset)));
        }
        if writes {
            self.memory.ram.mark_dirty(page);
        }
        if !self.has_watchpoint_in_page(address) {
            let host = self.memory.host_address(offset);
            self.tlb.enter_data(
                &mut self.context.tables,
                address,
                user,
                host,
                writes.then_some(page),
            );
        }
        Ok(Some(Place::Ram(offset)))
    }

    /// Translates an access of at most a page. `None` if `effects` does not allow it.
    pub(crate) fn places_with(
        &mut self,
        address: u64,
        bytes: usize,
        intent: Intent,
        user: bool,
        effects: Effects,
    ) -> Result<Option<Places>, Fault> {
        let split = rest_of_page(address);
        let next = address.wrapping_add(split as u64);
        require(bytes <= split || is_canonical(next), Fault::GP)?;
        let Some(mut first) = self.place_with(address, intent, user, effects)? else {
            return Ok(None);
        };
        let mut second = None;
        if bytes > split {
            let Some(place) = self.place_with(next, intent, user, effects)? else {
                return Ok(None);
            };
            second = Some((split, place));
            // The second walk may have been the first to read the first page as a table.
            if let (Place::Ram(offset), Intent::Write) = (first, intent)
                && self.is_watched(page_of(offset))
            {
                first = Place::Watched(offset);
            }
        }
        Ok(Some(Places { first, second }))
    }

    /// Translates an access that an instruction is really making.
    pub(crate) fn places(
        &mut self,
        address: u64,
        bytes: usize,
        intent: Intent,
        user: bool,
    ) -> Result<Places, Fault> {
        let places = self.places_with(address, bytes, intent, user, Effects::All)?;
        self.check_watchpoints(address, bytes, intent);
        Ok(places.expect("every effect is allowed"))
    }

    pub(crate) fn read_places(&mut self, places: &Places, data: &mut [u8], bus: &mut dyn Bus) {
        for (place, range) in places.parts(data.len()) {
            let data = &mut data[range];
            match place {
                Place::Ram(offset) | Place::Watched(offset) => {
                    data.copy_from_slice(&self.memory.all()[offset..][..data.len()]);
                }
                Place::Device(address) => {
                    for (piece, address) in data
                        .chunks_mut(MAX_DEVICE_ACCESS)
                        .zip((address..).step_by(MAX_DEVICE_ACCESS))
                    {
                        bus.mmio_read(address, piece);
                    }
                    self.after_bus_call();
                }
            }
        }
    }

    pub(crate) fn write_places(&mut self, places: &Places, data: &[u8], bus: &mut dyn Bus) {
        for (place, range) in places.parts(data.len()) {
            let data = &data[range];
            match place {
                Place::Ram(offset) | Place::Watched(offset) => self.write_ram(offset, data),
                Place::Device(address) => {
                    for (piece, address) in
                        data.chunks(MAX_DEVICE_ACCESS).zip((address..).step_by(MAX_DEVICE_ACCESS))
                    {
                        bus.mmio_write(address, piece);
                    }
                    self.after_bus_call();
                }
            }
        }
    }

    /// Writes within one page of RAM, and drops whatever was made from the bytes that change.
    fn write_ram(&mut self, offset: usize, data: &[u8]) {
        let page = page_of(offset);
        let range = offset..offset + data.len();
        self.memory.ram.mark_dirty(page);
        self.windows.note_write(page);
        if self.is_watched(page) {
            if self.memory.all()[range.clone()] == *data {
                return;
            }
            self.code_written(offset, data.len());
            for entry in (offset & !7..range.end).step_by(8) {
                if self.paging().was_used(self.memory.word(entry)) {
                    self.tlb.entry_changed(
                        &mut self.context.tables,
                        page,
                        entry % PAGE as usize / 8,
                    );
                }
            }
        }
        self.memory.all_mut()[range].copy_from_slice(data);
    }

    /// Lets compiled code write one entry of a page table in place and go on, if it is using
    /// nothing that came from the entry. Returns the offset of the write.
    pub(crate) fn release_table_entry(&mut self, places: &Places, bytes: usize) -> Option<usize> {
        let Places { first: Place::Watched(offset), second: None } = *places else { return None };
        let (page, index) = (page_of(offset), offset % PAGE as usize / 8);
        if offset % 8 + bytes > 8 || self.cache.has_code(page) || self.windows.is_table(page) {
            return None;
        }
        let entry = self.memory.word(offset & !7);
        if self.paging().was_used(entry) {
            let address = self.tlb.leaf_address(page, index)?;
            // A group that reaches into the page may begin in the one before.
            let in_group = self.memory.ram.page_at(entry & FRAME).is_some_and(|mapped| {
                let before = self.memory.host_address(mapped as usize * PAGE as usize) - PAGE;
                self.context
                    .groups
                    .iter()
                    .fold(false, |found, start| found | (start.wrapping_sub(before) < 2 * PAGE))
            });
            // A loss in the upper half can be settled only after the write.
            if in_group || address == self.context.page_base || address >= UPPER_HALF {
                return None;
            }
            self.tlb.entry_changed(&mut self.context.tables, page, index);
        }
        self.memory.ram.mark_dirty(page);
        Some(offset)
    }

    fn code_written(&mut self, offset: usize, bytes: usize) {
        let start = offset % PAGE as usize;
        self.cache.note_write(&mut self.context.tables, page_of(offset), start..start + bytes);
    }

    pub(crate) fn read(
        &mut self,
        address: u64,
        data: &mut [u8],
        user: bool,
        bus: &mut dyn Bus,
    ) -> Result<(), Fault> {
        let places = self.places(address, data.len(), Intent::Read, user)?;
        self.read_places(&places, data, bus);
        Ok(())
    }

    pub(crate) fn write(
        &mut self,
        address: u64,
        data: &[u8],
        user: bool,
        bus: &mut dyn Bus,
    ) -> Result<(), Fault> {
        let places = self.places(address, data.len(), Intent::Write, user)?;
        self.write_places(&places, data, bus);
        Ok(())
    }

    /// Reads a number of 1 to 8 bytes.
    pub(crate) fn read_number(
        &mut self,
        address: u64,
        bytes: usize,
        user: bool,
        bus: &mut dyn Bus,
    ) -> Result<u64, Fault> {
        let mut word = [0; 8];
        self.read(address, &mut word[..bytes], user, bus)?;
        Ok(u64::from_le_bytes(word))
    }

    pub(crate) fn after_bus_call(&mut self) {
        self.run.bus_called = true;
        self.absorb_outside_writes();
    }

    /// Drops what was made from pages that a device or the monitor has written.
    #[inline(always)]
    pub(crate) fn absorb_outside_writes(&mut self) {
        if self.memory.ram.any_disturbed() {
            self.drop_disturbed_pages();
        }
    }

    #[cold]
    fn drop_disturbed_pages(&mut self) {
        for page in self.memory.ram.take_disturbed() {
            self.cache.drop_page(&mut self.context.tables, page);
            self.tlb.table_changed(&mut self.context.tables, page);
            self.windows.note_write(page);
        }
    }

    /// Sets `CR3`. What both address spaces share stays in the TLB.
    pub(crate) fn set_root(&mut self, cr3: u64) {
        self.context.cpu.cr3 = cr3;
        match (self.tlb.root(), self.memory.ram.page_at(cr3 & FRAME)) {
            (Some(former), Some(root)) if former == root => {}
            (Some(former), Some(root)) => {
                let entry = |page: u32, span: usize| {
                    self.memory.word(page as usize * PAGE as usize + 8 * span)
                };
                let same = |span| entry(former, span) == entry(root, span);
                self.tlb.switch_root(&mut self.context.tables, root, same);
                self.watch(root);
            }
            _ => self.tlb.flush(&mut self.context.tables),
        }
    }

    /// Forgets every translation, after a change to the rules of paging.
    pub(crate) fn flush_tlb(&mut self) {
        self.windows.close_all();
        self.tlb.flush(&mut self.context.tables);
    }
}

/// Makes the #GP of an address that is not canonical the #SS of an access to the stack.
pub fn on_stack(fault: Fault) -> Fault {
    if fault == Fault::GP { Fault::coded(vector::SS, 0) } else { fault }
}
