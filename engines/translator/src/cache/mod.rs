//! The code cache: which code there is for each page of RAM, and when it must go.
//!
//! A page that holds code has an *identity*, which its code checks on entry from another page
//! unless the page is [pinned](pins). When the guest changes the code, the identity is retired, so
//! nothing can enter the old code again.
//! Space comes back only when the cache is full and is emptied.

mod ascending;
pub mod pins;
mod recent;
mod regions;
mod room;

use std::collections::HashMap;
use std::hash::{BuildHasherDefault, Hasher};
use std::ops::Range;

pub use self::ascending::Ascending;
use self::pins::{Home, Pins};
use self::recent::{Name, Recent};
use self::regions::Region;
pub use self::room::Room;
use crate::arch::PAGE;
use crate::compile::groups::Bans;
use crate::compile::site::Pace;
use crate::compile::{self, Compiler, Entry, Neighbours, Source};
use crate::host::context::{self, GUESS_KINDS};
use crate::host::gate::Gate;
use crate::host::mapping::CodeMemory;
use crate::mmu::tlb::EntryId;
use crate::mode::Variant;

const REGION_ALIGNMENT: u32 = 16;
/// How many entries of the TLB may name one page of code.
const MAX_ALIASES: usize = 4;
/// After this many writes beside its code, a page is taken to hold only data now.
const MAX_DATA_WRITES: u32 = 4096;
/// After this many bans in one page, none of its accesses are grouped.
const MAX_BANS: usize = 64;

const PAGE_BYTES: usize = PAGE as usize;

/// Keys are small integers that we make, so one multiplication mixes them well enough.
#[derive(Default)]
pub struct Mixer(u64);

pub type FastMap<K, V> = HashMap<K, V, BuildHasherDefault<Mixer>>;

impl Hasher for Mixer {
    fn finish(&self) -> u64 {
        self.0.rotate_left(26)
    }

    fn write(&mut self, bytes: &[u8]) {
        bytes.iter().for_each(|&byte| self.write_u32(byte.into()));
    }

    fn write_u32(&mut self, value: u32) {
        self.0 = (self.0 ^ u64::from(value)).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    }
}

struct CodePage {
    frame: u32,
    home: Option<Home>,
    /// If it is pinned: each checked entry, and where that goes when its check fails.
    checks: Vec<(u32, u32)>,
    /// By [`key`].
    entries: FastMap<u32, Entry>,
    /// The size of all code that was compiled for it.
    code_bytes: u32,
    /// A bit for each byte that was compiled.
    compiled: [u64; PAGE_BYTES / 64],
    aliases: [Option<EntryId>; MAX_ALIASES],
    /// The branches from other pages that come here, and where each went before.
    arrivals: Vec<(u32, u32)>,
    bans: Vec<(Range<u16>, Bans)>,
    data_writes: u32,
    /// The page as it was compiled, if someone may change it without telling us.
    copy: Option<Box<[u8; PAGE_BYTES]>>,
}

impl CodePage {
    fn is_compiled(&self, byte: usize) -> bool {
        self.compiled[byte / 64] >> (byte % 64) & 1 != 0
    }
}

fn key(offset: u16, variant: Variant, exact: bool) -> u32 {
    let Variant { mode, user, reach } = variant;
    u32::from(offset) << 6
        | (mode as u32) << 4
        | (reach as u32) << 2
        | u32::from(user) << 1
        | u32::from(exact)
}

pub struct Cache {
    pub code: CodeMemory,
    pub gate: Gate,
    pub compiler: Compiler,
    pub tables: compile::Tables,
    /// Where regions start, and where the next one goes.
    floor: u32,
    used: u32,
    room: Room,
    /// For each page of RAM: its identity, or 0.
    identities: Vec<u16>,
    /// By identity.
    pages: Vec<Option<Box<CodePage>>>,
    recent: Recent,
    pins: Pins,
    regions: Vec<Region>,
    first_sites: Ascending<6>,
    /// The offset and the direct entry of each way into each region, in the order of the regions.
    region_entries: Vec<(u16, u32)>,
    /// Whether some SSE instruction was compiled without a check that SSE is on.
    trusts_sse: bool,
    /// Whether the guest has turned SSE off after such an instruction, and so may do it again.
    sse_was_withdrawn: bool,
    /// For each privilege, the tables of guesses that code has used. The others are not touched.
    used_guesses: [[bool; GUESS_KINDS]; 2],
    pub keeps_copies: bool,
    pub replaces_regions: bool,
    pub clearings: u64,
    pub pinned_pages: u64,
    pub dropped_pages: u64,
    pub replaced_regions: u64,
}

struct PageView<'a> {
    page: &'a CodePage,
    variant: Variant,
    regions: bool,
}

impl Neighbours for PageView<'_> {
    fn entry(&self, offset: u16, exact: bool) -> Option<Entry> {
        self.page.entries.get(&key(offset, self.variant, exact || !self.regions)).copied()
    }

    fn bans(&self, offsets: Range<u16>) -> Bans {
        if self.page.bans.len() >= MAX_BANS {
            return Bans::MAX;
        }
        let overlaps = |range: &Range<u16>| range.start < offsets.end && offsets.start < range.end;
        self.page
            .bans
            .iter()
            .filter(|(range, _)| overlaps(range))
            .fold(0, |all, (_, bans)| all | bans)
    }
}

impl Cache {
    /// `compiler` holds the code of `gate`.
    pub fn new(
        mut code: CodeMemory,
        room: Room,
        gate: Gate,
        compiler: Compiler,
        pages: u32,
    ) -> Self {
        code.append(0, compiler.asm.code());
        let floor = compiler.asm.position();
        Self {
            code,
            gate,
            compiler,
            tables: compile::Tables::default(),
            floor,
            used: floor,
            room,
            identities: vec![0; pages as usize],
            pages: vec![None],
            recent: Recent::new(),
            pins: Pins::default(),
            regions: Vec::new(),
            first_sites: Ascending::default(),
            region_entries: Vec::new(),
            trusts_sse: false,
            sse_was_withdrawn: false,
            used_guesses: Default::default(),
            keeps_copies: false,
            replaces_regions: false,
            clearings: 0,
            pinned_pages: 0,
            dropped_pages: 0,
            replaced_regions: 0,
        }
    }

    fn forget_guesses(&self, tables: &mut [context::Tables; 2], user: usize, kind: usize) {
        tables[user].jumps[kind].fill(self.code.address(self.gate.lookup));
        tables[user].returns[kind].fill(self.code.address(self.gate.mismatch[user][kind]));
    }

    /// Call it before code of `variant` runs.
    #[inline]
    pub fn allow_guesses(&mut self, tables: &mut [context::Tables; 2], variant: Variant) {
        let (user, kind) = (usize::from(variant.user), variant.guesses());
        if !variant.mode.is_segmented()
            && !std::mem::replace(&mut self.used_guesses[user][kind], true)
        {
            self.forget_guesses(tables, user, kind);
        }
    }

    pub fn bytes_used(&self) -> u64 {
        self.used.into()
    }

    /// Empties the cache unless it has room for a region and the identities of its pages.
    #[inline]
    pub fn make_room(&mut self, tables: &mut [context::Tables; 2]) {
        if !self.room.takes_a_region(self.used as usize)
            || self.pages.len() + 4 > usize::from(u16::MAX)
        {
            self.clear(tables);
        }
    }

    pub fn clear(&mut self, tables: &mut [context::Tables; 2]) {
        for page in self.pages.drain(1..).flatten() {
            self.identities[page.frame as usize] = 0;
            page.aliases.iter().flatten().for_each(|alias| alias.clear(tables));
        }
        self.tables.sites.clear();
        self.tables.traps.clear();
        self.tables.trap_sites.clear();
        self.tables.emulated.clear();
        self.recent.clear();
        self.remove_all_pins();
        self.regions.clear();
        self.first_sites.clear();
        self.region_entries.clear();
        self.room.dead = 0;
        for (user, kinds) in self.used_guesses.into_iter().enumerate() {
            let used = (0..GUESS_KINDS).filter(|&kind| kinds[kind]);
            used.for_each(|kind| self.forget_guesses(tables, user, kind));
        }
        self.used = self.floor;
        self.trusts_sse = false;
        self.clearings += 1;
    }

    /// Makes sure that no code takes SSE for granted.
    pub fn distrust_sse(&mut self, tables: &mut [context::Tables; 2]) {
        if self.trusts_sse {
            self.sse_was_withdrawn = true;
            self.clear(tables);
        }
    }

    /// Makes sure that no code takes the supervisor for ring 0.
    pub fn allow_middle_rings(&mut self, tables: &mut [context::Tables; 2]) {
        if !std::mem::replace(&mut self.compiler.options.middle_rings, true) {
            self.clear(tables);
        }
    }

    pub fn has_code(&self, frame: u32) -> bool {
        self.identities[frame as usize] != 0
    }

    fn page(&self, identity: u16) -> &CodePage {
        self.pages[usize::from(identity)].as_ref().expect("the identity is in use")
    }

    fn page_mut(&mut self, identity: u16) -> &mut CodePage {
        self.pages[usize::from(identity)].as_mut().expect("the identity is in use")
    }

    pub fn is_live(&self, identity: u16) -> bool {
        self.pages[usize::from(identity)].is_some()
    }

    pub fn frame(&self, identity: u16) -> u32 {
        self.page(identity).frame
    }

    /// The identity of a page of RAM, which gets one if it has none. The caller must watch it.
    pub fn identify(&mut self, frame: u32, home: Option<Home>) -> u16 {
        if !self.has_code(frame) {
            home.into_iter().for_each(|home| self.add_pin(home, frame));
            self.identities[frame as usize] = self.pages.len() as u16;
            self.pages.push(Some(Box::new(CodePage {
                frame,
                home,
                checks: Vec::new(),
                entries: FastMap::default(),
                code_bytes: 0,
                compiled: [0; PAGE_BYTES / 64],
                aliases: [None; MAX_ALIASES],
                arrivals: Vec::new(),
                bans: Vec::new(),
                data_writes: 0,
                copy: None,
            })));
        }
        self.identities[frame as usize]
    }

    /// Records an entry of the TLB that names the page.
    pub fn add_alias(&mut self, tables: &mut [context::Tables; 2], identity: u16, entry: EntryId) {
        let aliases = &mut self.page_mut(identity).aliases;
        if !aliases.contains(&Some(entry)) {
            aliases.rotate_right(1);
            if let Some(oldest) = aliases[0].replace(entry) {
                oldest.clear(tables);
            }
        }
    }

    #[inline(always)]
    pub fn entry(
        &mut self,
        identity: u16,
        offset: u16,
        variant: Variant,
        pace: Pace,
    ) -> Option<Entry> {
        let pace = if self.compiler.options.regions { pace } else { Pace::Exact };
        let name = |exact| Name::new(identity, offset, variant, exact);
        if pace != Pace::Fast
            && let Some(entry) = self.recent.stop_at(name(true))
        {
            return Some(entry);
        }
        if let Some(entry) = pace.find(|exact| self.recent.get(name(exact))) {
            return Some(entry);
        }
        let entries = &self.page(identity).entries;
        let (exact, entry) =
            pace.find(|exact| Some((exact, *entries.get(&key(offset, variant, exact))?)))?;
        self.recent.insert(name(exact), entry);
        Some(entry)
    }

    /// Says that the next run may start at `direct`, in an exact block for `offset` in the page.
    #[inline(always)]
    pub fn expect_entry(&mut self, identity: u16, offset: u16, variant: Variant, direct: u32) {
        let name = Name::new(identity, offset, variant, true);
        self.recent.note_stop(name, Entry { direct, checked: None });
    }

    /// Keeps that entry beyond the next run, which is another processor's.
    pub fn keep_expected_entry(&mut self) {
        self.recent.keep_stop();
    }

    /// Compiles `source`, for which [`Cache::make_room`] has made room.
    pub fn compile(&mut self, source: &Source, sse_disabled: bool) -> Entry {
        self.compiler.options.check_sse = sse_disabled || self.sse_was_withdrawn;
        let prologue = if source.exact { 0 } else { compile::PROLOGUE_BYTES };
        let origin = (self.used + prologue).next_multiple_of(REGION_ALIGNMENT) - prologue;
        let first_site = self.tables.sites.len() as u32;
        let page = self.pages[usize::from(source.page)].as_mut().expect("the identity is in use");
        let view =
            PageView { page, variant: source.variant(), regions: self.compiler.options.regions };
        self.compiler.compile(source, origin, &view, &mut self.tables);
        self.code.append(origin, self.compiler.asm.code());
        self.used = self.compiler.asm.position();
        page.code_bytes += self.used - origin;

        for &(offset, entry) in &self.compiler.entries {
            page.entries.entry(key(offset, source.variant(), source.exact)).or_insert(entry);
            let checked = entry.checked.filter(|_| page.home.is_some());
            page.checks.extend(checked.map(|at| (at.get(), self.gate.mismatch(source.variant()))));
        }
        let mut end = 0;
        for step in &self.compiler.steps {
            end = step.end() as usize;
            for byte in usize::from(step.offset)..end.min(PAGE_BYTES) {
                page.compiled[byte / 64] |= 1 << (byte % 64);
            }
            self.trusts_sse |= step.needs_sse() && !self.compiler.options.check_sse;
        }
        if let Some(next) = source.next_page {
            self.page_mut(next).compiled[0] |= (1 << end.saturating_sub(PAGE_BYTES)) - 1;
        }
        if !source.exact {
            self.add_region(source, first_site, end as u16);
        }
        self.compiler.entries[0].1
    }

    /// Remembers the bytes that the page's code was compiled from.
    pub fn keep_copy(&mut self, identity: u16, bytes: &[u8; PAGE_BYTES]) {
        if self.keeps_copies {
            **self.page_mut(identity).copy.get_or_insert_with(|| Box::new([0; PAGE_BYTES])) =
                *bytes;
        }
    }

    /// Drops the code of a page if it was compiled from other bytes than these.
    pub fn compare_copy(
        &mut self,
        tables: &mut [context::Tables; 2],
        frame: u32,
        bytes: &[u8; PAGE_BYTES],
    ) {
        if !self.keeps_copies {
            return;
        }
        let Some(page) = &mut self.pages[usize::from(self.identities[frame as usize])] else {
            return;
        };
        let Some(copy) = page.copy.as_deref().filter(|&copy| copy != bytes) else { return };
        if (0..PAGE_BYTES).any(|byte| copy[byte] != bytes[byte] && page.is_compiled(byte)) {
            self.drop_page(tables, frame);
        } else {
            self.keep_copy(self.identities[frame as usize], bytes);
        }
    }

    /// Points a branch from another page at an entry, until that entry's page is dropped.
    pub fn link_far(&mut self, branch: u32, identity: u16, entry: u32) {
        let former = self.code.retarget(branch, entry);
        self.page_mut(identity).arrivals.push((branch, former));
    }

    /// Drops the code of a page of RAM if a write to `bytes` of it makes that necessary.
    pub fn note_write(
        &mut self,
        tables: &mut [context::Tables; 2],
        frame: u32,
        mut bytes: Range<usize>,
    ) {
        let Some(page) = &mut self.pages[usize::from(self.identities[frame as usize])] else {
            return;
        };
        page.data_writes += 1;
        if page.data_writes > MAX_DATA_WRITES || bytes.any(|byte| page.is_compiled(byte)) {
            self.drop_page(tables, frame);
        }
    }

    pub fn drop_page(&mut self, tables: &mut [context::Tables; 2], frame: u32) {
        let identity = std::mem::take(&mut self.identities[frame as usize]);
        let Some(page) = self.pages[usize::from(identity)].take() else { return };
        page.aliases.iter().flatten().for_each(|alias| alias.clear(tables));
        for &(branch, former) in &page.arrivals {
            self.code.retarget(branch, former);
        }
        if let Some(home) = page.home {
            self.remove_pin(home, &page.checks);
        }
        self.room.dead += page.code_bytes as usize;
        self.dropped_pages += 1;
    }
}

impl Drop for Cache {
    fn drop(&mut self) {
        crate::host::signals::withdraw(self.code.address(0));
    }
}
