//! Finds the compiled code for the guest's next instruction, and compiles it if there is none.

use crate::Translator;
use crate::arch::{Fault, MAX_INSTRUCTION_BYTES, PAGE_OFFSET};
use crate::compile::site::Pace;
use crate::compile::{Entry, Source, scan};
use crate::mmu::{Effects, Intent, tlb};

impl Translator {
    /// The identity of the page that the guest executes at `address`.
    #[inline]
    pub(crate) fn identify(&mut self, address: u64) -> Result<u16, Fault> {
        match self.known_identity(address) {
            Some(identity) => Ok(identity),
            None => self.identify_after_miss(address),
        }
    }

    #[inline]
    pub(crate) fn known_identity(&self, address: u64) -> Option<u16> {
        tlb::find_code(&self.context.tables[usize::from(self.is_user())], address)
    }

    fn identify_after_miss(&mut self, address: u64) -> Result<u16, Fault> {
        let user = self.is_user();
        let walk = self.walk(address, Intent::Fetch, user, Effects::All)?;
        // Nothing runs from a device.
        let frame =
            walk.and_then(|walk| self.memory.ram.page_at(walk.physical)).ok_or(Fault::UD)?;
        let enters = !self.has_breakpoint_in_page(address);
        self.watch(frame);
        let tables = &mut self.context.tables;
        self.cache.compare_copy(tables, frame, self.memory.page(frame));
        let home = self.cache.home_at(tables, frame, address, self.pins_code && enters && !user);
        let identity = self.cache.identify(frame, home);
        self.tlb.protect(tables, frame);
        if enters {
            let entry = self.tlb.enter_code(tables, address, user, identity);
            self.cache.add_alias(tables, identity, entry);
        }
        Ok(identity)
    }

    /// The code for `RIP`, and the identity of its page.
    #[inline(always)]
    pub(crate) fn code_for_rip(&mut self, pace: Pace) -> Result<(u16, Entry), Fault> {
        let (pc, variant) = (self.pc(), self.variant());
        let identity = self.identify(pc)?;
        let pace = if variant.mode.is_segmented() { Pace::Exact } else { pace };
        match self.cache.entry(identity, (pc & PAGE_OFFSET) as u16, variant, pace) {
            Some(entry) => Ok((identity, entry)),
            None => self.compile(pace != Pace::Fast || !self.cache.compiler.options.regions),
        }
    }

    #[inline(never)]
    fn compile(&mut self, exact: bool) -> Result<(u16, Entry), Fault> {
        let (pc, following, mode) = (self.pc(), self.page_after_pc(), self.mode);
        let start = (pc & PAGE_OFFSET) as usize;
        let (page, next_page) = loop {
            self.cache.make_room(&mut self.context.tables);
            let page = self.identify(pc)?;
            if !scan::is_cut_off(&self.memory.page(self.cache.frame(page))[start..], mode) {
                break (page, None);
            }
            let next = self.identify(following)?;
            // That walk may have set a bit in the first page, if it is a page table too.
            if self.cache.is_live(page) {
                break (page, Some(next));
            }
        };

        for identity in [page].into_iter().chain(next_page) {
            self.cache.keep_copy(identity, self.memory.page(self.cache.frame(identity)));
        }
        let mut bytes = &self.memory.page(self.cache.frame(page))[start..];
        let mut joined = [0; MAX_INSTRUCTION_BYTES];
        if let Some(next) = next_page {
            let (first, second) = joined.split_at_mut(bytes.len());
            first.copy_from_slice(bytes);
            second.copy_from_slice(&self.memory.page(self.cache.frame(next))[..second.len()]);
            bytes = &joined;
        }
        let source = Source {
            bytes,
            start: start as u16,
            page,
            next_page,
            home: self.cache.home(page),
            mode,
            user: self.is_user(),
            reach: self.windows.reach,
            exact,
        };
        let entry = self.cache.compile(&source, self.context.sse_disabled != 0);
        self.windows.note_region();
        self.counters.regions += 1;
        self.counters.compiled += self.cache.compiler.steps.len() as u64;
        Ok((page, entry))
    }
}
