//! The guest's memory, and the record of who changed which page.
//!
//! RAM is one host mapping. The guest sees it from address 0 up to the device hole, and the rest
//! from 4 GiB. A *page* is always a 4 KiB index into the mapping, not a guest frame number.
//!
//! A machine with firmware has more pages at the end of the mapping: its ROM, which the guest sees
//! just below 4 GiB. They are pages like any other, so a write to them lasts until the next reset.

use std::io;
use std::ops::Range;
use std::os::fd::BorrowedFd;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, LazyLock, Mutex, OnceLock, PoisonError};

use proto::spec::MachineSpec;
use twox_hash::XxHash3_64;
use vm_memory::bitmap::{Bitmap, RefSlice, WithBitmapSlice};
use vm_memory::mmap::MmapRegionBuilder;
use vm_memory::{GuestAddress, GuestMemoryMmap, GuestRegionMmap, MmapRegion};

use crate::PageSet;
use crate::ram_file::{BLOCK_BYTES, RamFile};

pub use proto::page_set::PAGE_BYTES;

/// Guest addresses from here to [`HIGH_RAM_START`] belong to devices.
pub const DEVICE_HOLE_START: u64 = 3 << 30;
pub const HIGH_RAM_START: u64 = 1 << 32;
pub const MAX_ROM_BYTES: u64 = 8 << 20;

const HUGE_PAGE_BYTES: usize = 2 << 20;
const PROTECTION: i32 = libc::PROT_READ | libc::PROT_WRITE;
const FLAGS: i32 = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE;

/// RAM by guest address, for devices and loaders. Writes through it are recorded.
pub type GuestRam = GuestMemoryMmap<WriteRecorder>;

/// A handle to the guest's memory; clones share it.
#[derive(Clone)]
pub struct Ram {
    guest: Arc<GuestRam>,
    shared: Arc<Shared>,
}

/// Pages that follow each other both in the mapping and in the guest's address space.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Region {
    pub address: u64,
    pub first_page: u32,
    pub bytes: u64,
}

struct Shared {
    mapping: MmapRegion,
    /// Where RAM starts in `mapping`: on a huge page, with an unused margin on both sides.
    start: usize,
    /// With the ROM.
    bytes: usize,
    /// Without the ROM.
    memory_bytes: u64,
    dirty: Box<[AtomicU64]>,
    watched: Box<[AtomicU64]>,
    disturbed: Mutex<Vec<u32>>,
    any_disturbed: AtomicBool,
    /// For each 64 pages: those that were dirty at some call of [`Ram::take_dirty`].
    written: Box<[AtomicU64]>,
    file: OnceLock<RamFile>,
}

fn bit(words: &[AtomicU64], page: u32) -> (&AtomicU64, u64) {
    (&words[page as usize / 64], 1 << (page % 64))
}

impl Shared {
    fn rom_start(&self) -> u64 {
        HIGH_RAM_START - (self.bytes as u64 - self.memory_bytes)
    }

    fn regions(&self) -> impl Iterator<Item = Region> + use<> {
        let (low, rom) = (self.memory_bytes.min(DEVICE_HOLE_START), self.rom_start());
        let parts = [
            (0, 0, low),
            (rom, self.memory_bytes, HIGH_RAM_START - rom),
            (HIGH_RAM_START, low, self.memory_bytes - low),
        ];
        parts.into_iter().filter(|&(_, _, bytes)| bytes != 0).map(|(address, offset, bytes)| {
            Region { address, first_page: (offset / PAGE_BYTES as u64) as u32, bytes }
        })
    }

    fn mark_dirty(&self, page: u32) {
        let (word, mask) = bit(&self.dirty, page);
        if word.load(Relaxed) & mask == 0 {
            word.fetch_or(mask, Relaxed);
        }
    }

    fn note_write(&self, page: u32) {
        self.mark_dirty(page);
        let (word, mask) = bit(&self.watched, page);
        if word.load(Relaxed) & mask != 0 {
            word.fetch_and(!mask, Relaxed);
            self.disturbed.lock().unwrap_or_else(PoisonError::into_inner).push(page);
            self.any_disturbed.store(true, Relaxed);
        }
    }
}

impl Ram {
    /// Maps `bytes` of zeros, rounded down to whole pages. The host backs a page on first use.
    pub fn new(bytes: u64) -> io::Result<Self> {
        Self::with_rom(bytes, 0)
    }

    /// The memory and the ROM of a machine whose description has been checked.
    pub fn for_machine(spec: &MachineSpec) -> io::Result<Self> {
        Self::with_rom(spec.memory_bytes, spec.rom_bytes)
    }

    /// Like [`Ram::new`], with up to [`MAX_ROM_BYTES`] more for firmware.
    pub fn with_rom(memory_bytes: u64, rom_bytes: u64) -> io::Result<Self> {
        if rom_bytes > MAX_ROM_BYTES {
            return Err(io::Error::new(io::ErrorKind::InvalidInput, "the firmware is too large"));
        }
        let whole_pages = |bytes| bytes - bytes % PAGE_BYTES as u64;
        let memory_bytes = whole_pages(memory_bytes);
        let bytes = (memory_bytes + whole_pages(rom_bytes)) as usize;
        let mapping = MmapRegion::build(None, bytes + 2 * HUGE_PAGE_BYTES, PROTECTION, FLAGS)
            .map_err(io::Error::other)?;
        let start = HUGE_PAGE_BYTES - mapping.as_ptr() as usize % HUGE_PAGE_BYTES;
        let bits = || (0..(bytes / PAGE_BYTES).div_ceil(64)).map(|_| AtomicU64::new(0)).collect();
        let shared = Arc::new(Shared {
            mapping,
            start,
            bytes,
            memory_bytes,
            dirty: bits(),
            watched: bits(),
            disturbed: Mutex::default(),
            any_disturbed: AtomicBool::new(false),
            written: bits(),
            file: OnceLock::new(),
        });
        let base = shared.mapping.as_ptr().wrapping_add(start);
        // SAFETY: the range lies in our own mapping. The advice changes no contents, and a host
        // without huge pages may refuse it.
        unsafe { libc::madvise(base.cast(), bytes, libc::MADV_HUGEPAGE) };

        let mut regions = Vec::new();
        for Region { address, first_page, bytes } in shared.regions() {
            let (offset, length) = (first_page as usize * PAGE_BYTES, bytes as usize);
            let recorder = WriteRecorder { shared: shared.clone(), offset };
            let builder = MmapRegionBuilder::new_with_bitmap(length, recorder)
                .with_mmap_prot(PROTECTION)
                .with_mmap_flags(FLAGS);
            // SAFETY: the range lies in `mapping`, which the region's recorder keeps alive.
            let builder = unsafe { builder.with_raw_mmap_pointer(base.wrapping_add(offset)) };
            let region = builder.build().map_err(io::Error::other)?;
            regions.extend(GuestRegionMmap::new(region, GuestAddress(address)));
        }
        let guest = GuestMemoryMmap::from_regions(regions).map_err(io::Error::other)?;
        Ok(Self { guest: Arc::new(guest), shared })
    }

    pub fn guest(&self) -> &GuestRam {
        &self.guest
    }

    /// The size of all the pages, with the ROM's.
    pub fn bytes(&self) -> u64 {
        self.shared.bytes as u64
    }

    /// The size of the guest's RAM, without the ROM.
    pub fn memory_bytes(&self) -> u64 {
        self.shared.memory_bytes
    }

    pub fn pages(&self) -> u32 {
        (self.shared.bytes / PAGE_BYTES) as u32
    }

    /// The host address of page 0. Whoever writes through it also calls [`Ram::mark_dirty`].
    pub fn host_base(&self) -> *mut u8 {
        self.shared.mapping.as_ptr().wrapping_add(self.shared.start)
    }

    /// The page that holds a guest physical address, if that is RAM or ROM.
    pub fn page_at(&self, address: u64) -> Option<u32> {
        let (offset, end) = match address {
            ..DEVICE_HOLE_START => (address, self.memory_bytes()),
            DEVICE_HOLE_START..HIGH_RAM_START => {
                (self.memory_bytes() + address.checked_sub(self.shared.rom_start())?, self.bytes())
            }
            _ => (address - (HIGH_RAM_START - DEVICE_HOLE_START), self.memory_bytes()),
        };
        (offset < end).then_some((offset / PAGE_BYTES as u64) as u32)
    }

    /// The guest physical address of a page.
    pub fn address_of(&self, page: u32) -> u64 {
        let offset = u64::from(page) * PAGE_BYTES as u64;
        if (self.memory_bytes()..self.bytes()).contains(&offset) {
            self.shared.rom_start() + (offset - self.memory_bytes())
        } else if offset < DEVICE_HOLE_START {
            offset
        } else {
            offset + HIGH_RAM_START - DEVICE_HOLE_START
        }
    }

    /// In the order of their addresses.
    pub fn regions(&self) -> impl Iterator<Item = Region> + use<> {
        self.shared.regions()
    }

    fn page_pointer(&self, page: u32) -> *mut [u8; PAGE_BYTES] {
        assert!(page < self.pages(), "page {page} is outside the guest's memory");
        self.host_base().wrapping_add(page as usize * PAGE_BYTES).cast()
    }

    /// Copies a page out. If the guest runs meanwhile, the copy may be torn, and the page is dirty.
    pub fn read_page(&self, page: u32, into: &mut [u8; PAGE_BYTES]) {
        // SAFETY: the page is inside the mapping, and any bytes are valid.
        unsafe { std::ptr::copy_nonoverlapping(self.page_pointer(page), into, 1) };
    }

    /// Replaces a page, as a device's write would.
    pub fn write_page(&self, page: u32, data: &[u8; PAGE_BYTES]) {
        // SAFETY: the page is inside the mapping, to which nobody holds a reference.
        unsafe { std::ptr::copy_nonoverlapping(data, self.page_pointer(page), 1) };
        self.shared.note_write(page);
    }

    /// Hashes a page. Call it between epochs, on the thread that runs the guest.
    pub fn hash_page(&self, page: u32) -> u64 {
        // SAFETY: the page is inside the mapping, and its only writer is the calling thread.
        let bytes = unsafe { &*self.page_pointer(page) };
        // Most of an idle guest's memory is zero, and comparing is much quicker than hashing.
        static ZERO_HASH: LazyLock<u64> = LazyLock::new(|| XxHash3_64::oneshot(&[0; PAGE_BYTES]));
        if *bytes == [0; PAGE_BYTES] { *ZERO_HASH } else { XxHash3_64::oneshot(bytes) }
    }

    /// Records that the engine wrote a page, or let the guest write it.
    pub fn mark_dirty(&self, page: u32) {
        self.shared.mark_dirty(page);
    }

    /// Records a write by someone other than the watcher: the page is dirty, and disturbed if watched.
    pub fn note_write(&self, page: u32) {
        self.shared.note_write(page);
    }

    /// The pages written since the last call.
    pub fn take_dirty(&self) -> PageSet {
        let take = |(dirty, written): (&AtomicU64, &AtomicU64)| {
            let pages = if dirty.load(Relaxed) == 0 { 0 } else { dirty.swap(0, Relaxed) };
            if pages != 0 {
                written.fetch_or(pages, Relaxed);
            }
            pages
        };
        PageSet::from_words(self.shared.dirty.iter().zip(&self.shared.written).map(take).collect())
    }

    /// A file that holds `pages` at their offsets in the mapping, so that an engine can map them at
    /// another address too. Call it on the thread that runs the guest.
    pub fn share(&self, pages: Range<u32>) -> io::Result<BorrowedFd<'_>> {
        assert!(!pages.is_empty() && pages.end <= self.pages(), "{pages:?} are not pages of RAM");
        let file = match self.shared.file.get() {
            Some(file) => file,
            None => {
                let file = RamFile::new(self.shared.bytes)?;
                self.shared.file.get_or_init(|| file)
            }
        };
        let ram = std::ptr::slice_from_raw_parts_mut(self.host_base(), self.shared.bytes);
        let block = |page: u32| page as usize * PAGE_BYTES / BLOCK_BYTES;
        // SAFETY: the file is this mapping's, and its only writer is the calling thread.
        let take_in = |block| unsafe { file.take_in(ram, block) };
        (block(pages.start)..block(pages.end - 1))
            .try_for_each(|block| take_in(block).map(drop))?;
        take_in(block(pages.end - 1))
    }

    /// Once pages have been shared: the size of the huge pages that were ever written. RAM is then
    /// no longer one memory map, whose size the host could tell.
    pub fn written_bytes_if_shared(&self) -> Option<u64> {
        self.shared.file.get()?;
        let words = HUGE_PAGE_BYTES / PAGE_BYTES / 64;
        let blocks = self.shared.dirty.chunks(words).zip(self.shared.written.chunks(words));
        let written = blocks.filter(|(dirty, written)| {
            dirty.iter().chain(*written).any(|word| word.load(Relaxed) != 0)
        });
        Some(self.bytes().min((written.count() * HUGE_PAGE_BYTES) as u64))
    }

    /// Says that the engine caches something made from this page, such as code or a translation.
    /// The next write by a device or the monitor ends the watch and makes the page *disturbed*.
    pub fn watch(&self, page: u32) {
        let (word, mask) = bit(&self.shared.watched, page);
        if word.load(Relaxed) & mask == 0 {
            word.fetch_or(mask, Relaxed);
        }
    }

    /// Cheap enough to ask before each run and after each call on the bus.
    pub fn any_disturbed(&self) -> bool {
        self.shared.any_disturbed.load(Relaxed)
    }

    pub fn take_disturbed(&self) -> Vec<u32> {
        self.shared.any_disturbed.store(false, Relaxed);
        std::mem::take(&mut self.shared.disturbed.lock().unwrap_or_else(PoisonError::into_inner))
    }
}

/// Records the writes that go through [`GuestRam`].
pub struct WriteRecorder {
    shared: Arc<Shared>,
    offset: usize,
}

impl<'a> WithBitmapSlice<'a> for WriteRecorder {
    type S = RefSlice<'a, Self>;
}

impl Bitmap for WriteRecorder {
    fn mark_dirty(&self, offset: usize, len: usize) {
        let start = self.offset + offset;
        let end = (start + len).min(self.shared.bytes);
        if start < end {
            (start / PAGE_BYTES..end.div_ceil(PAGE_BYTES))
                .for_each(|page| self.shared.note_write(page as u32));
        }
    }

    fn dirty_at(&self, offset: usize) -> bool {
        let (word, mask) = bit(&self.shared.dirty, ((self.offset + offset) / PAGE_BYTES) as u32);
        word.load(Relaxed) & mask != 0
    }

    fn slice_at(&self, offset: usize) -> RefSlice<'_, Self> {
        RefSlice::new(self, offset)
    }
}

#[cfg(test)]
mod tests {
    use vm_memory::Bytes;

    use super::*;

    #[test]
    fn a_device_write_above_the_hole_dirties_and_disturbs_its_pages() {
        let ram = Ram::new(4 << 30).unwrap();
        let page = ram.page_at(HIGH_RAM_START).unwrap();
        assert_eq!(ram.address_of(page), HIGH_RAM_START);
        assert_eq!(ram.page_at(DEVICE_HOLE_START), None);
        assert_eq!(ram.page_at(5 << 30), None);
        ram.watch(page + 1);
        ram.guest().write_slice(&[7; 2], GuestAddress(HIGH_RAM_START + 4095)).unwrap();

        assert_eq!(ram.take_dirty().iter().collect::<Vec<_>>(), [page, page + 1]);
        assert!(ram.take_dirty().is_empty());
        assert!(ram.any_disturbed());
        assert_eq!(ram.take_disturbed(), [page + 1]);
        let mut copy = [0; PAGE_BYTES];
        ram.read_page(page + 1, &mut copy);
        assert_eq!(copy[..2], [7, 0]);
    }

    #[test]
    fn the_rom_ends_at_four_gibibytes_and_has_the_last_pages() {
        for memory_bytes in [64 << 20, 5 << 30] {
            let ram = Ram::with_rom(memory_bytes, 8192).unwrap();
            let (last, start) = (ram.pages() - 1, HIGH_RAM_START - 8192);
            assert_eq!([start - 1, start].map(|at| ram.page_at(at)), [None, Some(last - 1)]);
            assert_eq!(ram.address_of(last), HIGH_RAM_START - 4096);
            assert_eq!(ram.page_at(ram.address_of(last - 2) + 4096), None, "past the end of RAM");
            ram.guest().write_slice(&[7], GuestAddress(HIGH_RAM_START - 1)).unwrap();
            assert_eq!(ram.take_dirty().iter().collect::<Vec<_>>(), [last]);
        }
    }
}
