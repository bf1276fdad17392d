//! Enters compiled code, and deals with each of its returns to Rust.

use epoch::Bus;
use epoch::cpu::RSP;

use crate::Translator;
use crate::arch::{Fault, PAGE_OFFSET, cr4, vector};
use crate::cache::pins;
use crate::compile::classify::MAX_OPERAND_BYTES;
use crate::compile::site::{Expects, Pace, Reason, Site};
use crate::compile::step::Usage;
use crate::compile::{BORROWED, groups};
use crate::host::context::{MAX_SLICE, jump_index};
use crate::host::gate::{EXIT_LOOKUP, EXIT_TRAP};
use crate::host::signals;
use crate::mmu::{Effects, Intent, Places, on_stack};
use crate::mode::{FOUR_GIB, Mode, limit_fault};
use crate::run::Abort;

/// The most bytes of code between the start of an access and its last use of memory.
const MAX_TRAP_DISTANCE: u32 = 128;

/// A write to the bounce buffer, to be passed on when its instruction has completed.
struct Deferred {
    places: Places,
    start: usize,
    size: usize,
}

/// One stay in compiled code, through the exits that it resumes from.
struct Visit {
    /// Only one instruction runs, so that its accesses may do anything.
    single: bool,
    deferred: Option<Deferred>,
    /// The count at which the budget pointer reaches its floor.
    slice_end: u64,
}

fn intent(writes: bool) -> Intent {
    if writes { Intent::Write } else { Intent::Read }
}

impl Translator {
    /// Runs from `RIP` until the budget is spent or an instruction needs the attention of the loop.
    ///
    /// The guest's calls replace the processor's predictions of our returns, so each call that is
    /// open around compiled code costs a misprediction.
    #[inline(always)]
    pub(crate) fn run_code(
        &mut self,
        pace: Pace,
        single: bool,
        bus: &mut dyn Bus,
    ) -> Result<(), Abort> {
        let start = self.run.executed;
        let mut visit = Visit { single, deferred: None, slice_end: 0 };
        let mut position = self.code_at_rip(pace)?.direct;
        if self.has_losses() {
            return Ok(());
        }
        let result = loop {
            let slice = if single { 1 } else { MAX_SLICE.min(self.run.budget - self.run.executed) };
            visit.slice_end = self.run.executed + slice;
            self.context.budget_pointer = self.context.budget_floor() + slice;
            self.context.page_base = self.pc() & !PAGE_OFFSET;
            if !self.prepare_stack() {
                break Ok(());
            }
            match self.visit(position, &mut visit, bus) {
                Ok(Some(next)) => position = next,
                Ok(None) => break Ok(()),
                Err(abort) => break Err(abort),
            }
        };
        if let Some(Deferred { places, start: at, size }) =
            visit.deferred.filter(|_| self.run.executed != start)
        {
            let data = self.context.bounce.0;
            self.write_places(&places, &data[at..][..size], bus);
        }
        result
    }

    #[inline(always)]
    fn code_at_rip(&mut self, pace: Pace) -> Result<crate::compile::Entry, Fault> {
        self.cache.make_room(&mut self.context.tables);
        Ok(self.code_for_rip(pace)?.1)
    }

    /// Returns the code to go on in, with a new slice of the budget.
    #[inline(always)]
    fn visit(
        &mut self,
        mut position: u32,
        visit: &mut Visit,
        bus: &mut dyn Bus,
    ) -> Result<Option<u32>, Abort> {
        loop {
            self.cache.gate.run(&self.cache.code, &mut self.context, position);
            self.counters.exits += 1;
            let (number, trap) = match self.context.exit_code {
                EXIT_LOOKUP => {
                    self.settle(visit, 0, self.context.scratch);
                    return self.follow(visit, None);
                }
                EXIT_TRAP => {
                    let (trap, tables) = (signals::last_trap(), &self.cache.tables);
                    let found = tables.traps.last_up_to(trap.position);
                    let (place, from) = found.expect("only copied code can trap");
                    assert!(trap.position - from <= MAX_TRAP_DISTANCE, "only copied code can trap");
                    (tables.trap_sites[place], Some(trap))
                }
                number => (number, None),
            };
            let site = self.cache.tables.sites[number as usize];
            self.context.cpu.rflags &= !u64::from(site.undefined_flags);
            if let Some(home) = site.home {
                self.context.page_base = pins::address_of(home);
            }
            if let (Reason::Window { stack_lag, borrowed }, Some(trap)) = (site.reason, trap) {
                if self.window_fault(trap) && !self.has_losses() {
                    (self.context.first_rcx, position) = (trap.rcx, trap.position);
                    continue;
                }
                let context = &mut *self.context;
                if borrowed {
                    context.cpu.gprs[usize::from(BORROWED)] = context.borrowed;
                }
                let stack_pointer = &mut context.cpu.gprs[site.swaps.home(RSP)];
                *stack_pointer = stack_pointer.wrapping_add_signed(stack_lag.into());
            }
            let address = self.context.scratch;
            let revocations = self.tlb.revocations;

            // Where to resume, for the exits that leave the region's state as it is.
            let resumed = match site.reason {
                Reason::Access(usage, expects) => self
                    .access(address, usage, visit, bus)
                    .map(|host| host.map(|host| (host, expects))),
                Reason::Group { span, writes, expects, .. } => {
                    Ok(self.group(address, span, writes).map(|host| (host, expects)))
                }
                Reason::Units(units) => {
                    self.enable_units(units).map(|()| Some((address, Expects::HostAddress)))
                }
                _ => Ok(None),
            };
            if let Ok(Some((host, expects))) = resumed
                && (visit.single || self.tlb.revocations == revocations)
            {
                self.context.scratch =
                    if expects == Expects::Addend { host.wrapping_sub(address) } else { host };
                position = site.detail;
                continue;
            }

            for (spilled, partner) in site.swaps.pairs() {
                self.context.cpu.gprs.swap(spilled, partner);
            }
            let pc = match site.reason {
                Reason::FarLink { .. } => address,
                _ => self.context.page_base.wrapping_add(site.offset.into()),
            };
            self.settle(visit, site.uncharged, pc);
            let restarts = resumed?.is_some();
            self.pace = Pace::Exact;
            return match site.reason {
                Reason::Link(_) | Reason::FarLink { .. } => self.follow(visit, Some(site)),
                Reason::Spent => {
                    self.pace = Pace::Either;
                    // A single step may have changed the code or its mapping.
                    if !visit.single {
                        self.expect_resumption(site);
                    }
                    Ok(None)
                }
                Reason::Access(..) | Reason::Units(_) => {
                    self.needs_step = !restarts;
                    Ok(None)
                }
                Reason::Group { base, .. } => {
                    if !restarts {
                        self.group_failed(number, base);
                    }
                    Ok(None)
                }
                Reason::Emulate => {
                    self.pace = Pace::Fast;
                    let instruction = self.cache.tables.emulated[site.detail as usize];
                    self.emulate(&instruction, bus).map(|()| None)
                }
                Reason::NextPage(identity) => self.next_page(site, identity),
                Reason::LastBranch => {
                    self.context.spare_branches = 1;
                    self.run.in_last_branch = true;
                    self.run.budget = self.run.executed + 1;
                    Ok(None)
                }
                Reason::Limit { stack } => {
                    self.pace = Pace::Fast;
                    Err(limit_fault(stack).into())
                }
                Reason::Trap => {
                    self.pace = Pace::Fast;
                    Err(self.trap_fault(trap.expect("the host has raised it").vector).into())
                }
                Reason::StackOutsideWindows => {
                    self.pace = Pace::Either;
                    Ok(None)
                }
                Reason::Window { .. } => {
                    self.group_failed(number, groups::WINDOWS);
                    Ok(None)
                }
            };
        }
    }

    /// Spares the next run a search for the code at which this one stopped.
    #[inline(always)]
    fn expect_resumption(&mut self, site: Site) {
        if self.cache.compiler.options.regions
            && let Some(identity) = self.known_identity(self.pc())
        {
            self.cache.expect_entry(identity, site.offset, self.variant(), site.detail);
        }
    }

    /// Brings the count and `RIP` up to date.
    fn settle(&mut self, visit: &Visit, uncharged: i8, pc: u64) {
        let left = self.context.budget_pointer.wrapping_sub(self.context.budget_floor());
        self.run.executed = visit.slice_end.wrapping_sub(left).wrapping_add(uncharged as u64);
        self.set_pc(pc);
        assert!(self.run.executed <= visit.slice_end, "compiled code overran its budget");
    }

    /// Finds the code for the target of a branch, and lets the branch find it by itself next time.
    fn follow(&mut self, visit: &Visit, site: Option<Site>) -> Result<Option<u32>, Abort> {
        let mut pace = match site.map(|site| site.reason) {
            Some(Reason::Link(pace)) => pace,
            _ => Pace::Fast,
        };
        // With the budget spent, even the fetch belongs to the next run. Segmented code needs
        // its limit worked out for each page.
        if visit.single
            || self.mode.is_segmented()
            || self.run.executed == self.run.budget
            || self.has_breakpoint_in_page(self.pc())
        {
            self.pace = if pace == Pace::Exact { Pace::Either } else { pace };
            return Ok(None);
        }
        self.pace = Pace::Fast;
        let mut site = site;
        if pace == Pace::Exact && visit.slice_end < self.run.budget {
            // Only the slice has run out.
            (pace, site) = (Pace::Fast, None);
        }
        let clearings = self.cache.clearings;
        self.cache.make_room(&mut self.context.tables);
        let (identity, entry) = self.code_for_rip(pace)?;
        if self.has_losses() {
            return Ok(None);
        }
        let is_pinned = || self.cache.home(identity).is_some();
        match (site.filter(|_| self.cache.clearings == clearings), entry.checked) {
            (Some(Site { reason: Reason::FarLink { shortcut: Some(branch) }, .. }), _)
                if is_pinned() =>
            {
                self.cache.link_far(branch.get(), identity, entry.direct);
            }
            (Some(Site { reason: Reason::Link(_), detail, .. }), _) => {
                self.cache.code.retarget(detail, entry.direct);
            }
            (Some(site), Some(checked)) => {
                self.cache.link_far(site.detail, identity, checked.get())
            }
            (None, Some(checked)) => {
                let kind = self.variant().guesses();
                let (user, index) = (usize::from(self.is_user()), jump_index(self.context.cpu.rip));
                self.context.tables[user].jumps[kind][index] =
                    self.cache.code.address(checked.get());
            }
            (_, None) => {}
        }
        Ok(Some(entry.direct))
    }

    /// The host address for an access that missed, unless the instruction must run alone.
    fn access(
        &mut self,
        address: u64,
        usage: Usage,
        visit: &mut Visit,
        bus: &mut dyn Bus,
    ) -> Result<Option<u64>, Fault> {
        let start = address as usize % MAX_OPERAND_BYTES;
        if usage.aligned && !start.is_multiple_of(usage.size.into()) {
            // The instruction will trap, and the host picks the exception as it would after a hit.
            return Ok(Some(self.context.bounce.0[start..].as_ptr() as u64));
        }
        let (size, intent, user) = (usize::from(usage.size), intent(usage.writes), self.is_user());
        let places = match visit.single {
            true => self.places(address, size, intent, user).map(Some),
            false if self.has_debug_points() || self.pauses.watches(address, size) => Ok(None),
            // The instruction may yet start again, and must then read its first operand the same.
            false if usage.second => self.places_with(address, size, intent, user, Effects::Hidden),
            false => self.places_with(address, size, intent, user, Effects::OnData),
        };
        let Some(places) =
            places.map_err(|fault| if usage.stack { on_stack(fault) } else { fault })?
        else {
            return Ok(None);
        };
        if let Some(offset) =
            places.contiguous().or_else(|| self.release_table_entry(&places, size))
        {
            return Ok(Some(self.memory.host_address(offset)));
        }
        if !visit.single && (usage.writes || places.has_device()) {
            return Ok(None);
        }

        self.counters.bounces += 1;
        let mut data = [0; MAX_OPERAND_BYTES];
        if usage.reads || !places.has_device() {
            self.read_places(&places, &mut data[..size], bus);
        }
        let bounce = &mut self.context.bounce.0[start..][..MAX_OPERAND_BYTES];
        bounce.copy_from_slice(&data);
        if usage.writes {
            visit.deferred = Some(Deferred { places, start, size });
        }
        Ok(Some(bounce.as_ptr() as u64))
    }

    /// The host address for a group, if its accesses would do nothing but reach plain memory.
    fn group(&mut self, address: u64, span: u16, writes: bool) -> Option<u64> {
        let last = address.wrapping_add(u64::from(span) - 1);
        let wraps = self.mode != Mode::Long && last >= FOUR_GIB;
        if wraps || self.has_watchpoint_in_page(address) || self.has_watchpoint_in_page(last) {
            return None;
        }
        let places =
            self.places_with(address, span.into(), intent(writes), self.is_user(), Effects::Hidden);
        Some(self.memory.host_address(places.ok()??.contiguous()?))
    }

    fn group_failed(&mut self, site: u32, base: u8) {
        self.counters.group_failures += 1;
        let now = self.lifetime + self.run.executed;
        self.cache.group_failed(&mut self.context.tables, site, 1 << base, now);
    }

    /// Fetches the rest of an instruction that was compiled with the page `identity` after its own.
    fn next_page(&mut self, site: Site, identity: u16) -> Result<Option<u32>, Abort> {
        let dropped = self.cache.dropped_pages;
        let first = self.identify(self.pc())?;
        let frame = self.cache.frame(first);
        let second = self.identify(self.page_after_pc())?;
        self.pace = Pace::Fast;
        if second != identity {
            self.cache.drop_page(&mut self.context.tables, frame);
        }
        if self.cache.dropped_pages != dropped || self.has_losses() {
            return Ok(None);
        }
        for (spilled, partner) in site.swaps.pairs() {
            self.context.cpu.gprs.swap(spilled, partner);
        }
        Ok(Some(site.detail))
    }

    fn trap_fault(&self, trap: u8) -> Fault {
        match trap {
            vector::GP => Fault::GP,
            vector::PF => unreachable!("the TLB holds only addresses in RAM"),
            vector::XM if self.context.cpu.cr4 & cr4::OSXMMEXCPT == 0 => Fault::UD,
            _ => Fault::plain(trap),
        }
    }
}
