//! Shared mappings: all the raw access to a table's memory.
//!
//! Other processes write a mapping at any time, so no `&[u8]` is ever formed over one. Control words are
//! reached as atomics. Row bytes are copied through raw pointers, and such a copy may race with a writer.
//! That race is outside Rust's memory model. It is harmless on real hardware because:
//!
//! - the copy has no effect but to fill private memory with some bytes, every pattern of which is a valid
//!   `u8`, and its bounds never depend on those bytes;
//! - the caller discards the bytes unless the row's stamp is unchanged after an acquire fence, and a fence
//!   also stops the compiler from moving the copy past that check or from repeating it later.

use std::fs::File;
use std::ptr::{copy_nonoverlapping, null_mut};
use std::sync::atomic::{AtomicU8, AtomicU32, AtomicU64};

use rustix::mm::{MapFlags, MsyncFlags, ProtFlags, mmap, mmap_anonymous, msync, munmap};

use crate::error::{During, Result};

pub(crate) const LINE: usize = 64;
pub(crate) const HUGE_PAGE: usize = 2 << 20;

/// A type made of atomics alone, for which every bit pattern is valid.
///
/// # Safety
/// Implement it only for `#[repr(C)]` types that fit this description.
pub(crate) unsafe trait Shared: Sync {}
// SAFETY: they are atomics.
unsafe impl Shared for AtomicU64 {}
unsafe impl Shared for AtomicU32 {}
unsafe impl<T: Shared, const N: usize> Shared for [T; N] {}

/// Part of a file, mapped shared. Every access is checked against its bounds.
pub(crate) struct Mapping {
    start: *mut u8,
    len: usize,
    /// The addresses that it took, which include some to spare for alignment.
    reserved: (*mut std::ffi::c_void, usize),
}

// SAFETY: it is made for use by many threads and processes at once; see the module's comment.
unsafe impl Send for Mapping {}
unsafe impl Sync for Mapping {}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: reserved in `new`, and every reference into it borrows `self`.
        let _ = unsafe { munmap(self.reserved.0, self.reserved.1) };
    }
}

impl Mapping {
    /// A large mapping gets an address that agrees with its offset modulo a huge page, so that it can use them.
    pub fn new(file: &File, offset: usize, len: usize, writable: bool) -> Result<Self> {
        let action = || format!("Cannot map {len} bytes of the table");
        let page = rustix::param::page_size();
        let (skipped, alignment) = (offset % page, if len >= 2 * HUGE_PAGE { HUGE_PAGE } else { page });
        let (first, room) = (offset - skipped, skipped + len + alignment);
        let access = if writable { ProtFlags::READ | ProtFlags::WRITE } else { ProtFlags::READ };
        // SAFETY: the fixed mapping replaces only a part of the addresses just reserved.
        unsafe {
            let base =
                mmap_anonymous(null_mut(), room, ProtFlags::empty(), MapFlags::PRIVATE).during(action)?;
            let aligned = base.byte_add(first.wrapping_sub(base.addr()) % alignment);
            let mapping = Self { start: aligned.byte_add(skipped).cast(), len, reserved: (base, room) };
            mmap(aligned, skipped + len, access, MapFlags::SHARED | MapFlags::FIXED, file, first as u64)
                .during(action)?;
            Ok(mapping)
        }
    }

    #[inline(always)]
    pub fn len(&self) -> usize {
        self.len
    }

    /// Moves to a huge page each extent that starts in `entered` and ends by `end`. A random draw then
    /// spends far less time on finding its pages.
    #[inline]
    pub fn enlarge_pages(&self, entered: std::ops::Range<usize>, end: usize) {
        let mut extent = (self.start.addr() + entered.start).next_multiple_of(HUGE_PAGE) - self.start.addr();
        while extent < entered.end && extent + HUGE_PAGE <= end && self.len >= 2 * HUGE_PAGE {
            // The kernel does nothing for an extent that has no page yet.
            std::hint::black_box(self.word(extent).load(std::sync::atomic::Ordering::Relaxed));
            crate::os::collapse(self.pointer(extent, HUGE_PAGE), HUGE_PAGE);
            extent += HUGE_PAGE;
        }
    }

    #[inline(always)]
    fn pointer(&self, offset: usize, len: usize) -> *mut u8 {
        assert!(len <= self.len() && offset <= self.len() - len, "access outside the mapping");
        // SAFETY: in bounds, as just checked.
        unsafe { self.start.add(offset) }
    }

    #[inline(always)]
    pub fn at<T: Shared>(&self, offset: usize) -> &T {
        let pointer = self.pointer(offset, size_of::<T>()).cast::<T>();
        assert!(pointer.is_aligned(), "misaligned word");
        // SAFETY: in bounds and aligned; `Shared` allows any contents and concurrent writes.
        unsafe { &*pointer }
    }

    #[inline(always)]
    pub fn word(&self, offset: usize) -> &AtomicU64 {
        self.at(offset)
    }

    /// All of it, for a caller that hands it on to code outside Rust.
    pub fn bytes(&self) -> &[AtomicU8] {
        // SAFETY: mapped for as long as `self` lives, and atomics allow any contents and concurrent writes.
        unsafe { std::slice::from_raw_parts(self.start.cast(), self.len) }
    }

    /// An optimistic copy out of the mapping; see the module's comment.
    #[inline(always)]
    pub fn read(&self, offset: usize, into: &mut [u8]) {
        // SAFETY: both ranges are in bounds, and `into` is private memory.
        unsafe { copy(self.pointer(offset, into.len()), into.as_mut_ptr(), into.len()) }
    }

    /// The caller holds the stamp that guards these bytes.
    #[inline(always)]
    pub fn write(&self, offset: usize, from: &[u8]) {
        let to = self.pointer(offset, from.len());
        // SAFETY: both ranges are in bounds.
        unsafe { copy(from.as_ptr(), to, from.len()) }
    }

    /// `N` aligned 32-bit words in a few vector loads. x86-64 and AArch64 tear no such word, so this is `N`
    /// relaxed loads in all but name.
    #[inline(always)]
    pub fn u32s<const N: usize>(&self, offset: usize) -> [u32; N] {
        // SAFETY: in bounds, and every bit pattern is a `u32`.
        unsafe { self.pointer(offset, 4 * N).cast::<[u32; N]>().read_unaligned() }
    }

    #[inline(always)]
    pub fn prefetch(&self, offset: usize, len: usize) {
        let mut line = offset & !(LINE - 1);
        while line < offset + len {
            prefetch(self.start.wrapping_add(line));
            line += LINE;
        }
    }

    #[inline(always)]
    pub fn prefetch_line(&self, offset: usize) {
        prefetch(self.start.wrapping_add(offset));
    }

    pub fn flush(&self) -> Result<()> {
        self.flush_start(self.len())
    }

    pub fn flush_start(&self, len: usize) -> Result<()> {
        let skipped = self.start.addr() % rustix::param::page_size();
        // SAFETY: the range is mapped, from the start of its first page.
        unsafe { msync(self.pointer(0, len).sub(skipped).cast(), skipped + len, MsyncFlags::SYNC) }
            .during(|| "Cannot flush the table".into())
    }
}

/// On x86-64 this fills the second-level cache, which can wait on more lines at once than the first.
#[inline(always)]
fn prefetch(_address: *const u8) {
    // SAFETY: a prefetch is a hint, and never faults.
    #[cfg(target_arch = "x86_64")]
    unsafe {
        std::arch::x86_64::_mm_prefetch(_address.cast(), std::arch::x86_64::_MM_HINT_T1)
    }
    // SAFETY: as above.
    #[cfg(target_arch = "aarch64")]
    unsafe {
        std::arch::asm!("prfm pldl1keep, [{}]", in(reg) _address, options(nostack, readonly, preserves_flags))
    }
}

/// `memmove` without the call, for the few bytes that most fields have.
///
/// # Safety
/// As for `std::ptr::copy`.
#[inline(always)]
unsafe fn copy(from: *const u8, to: *mut u8, len: usize) {
    /// The first and the last `N` bytes, which cover `N..=2 * N`.
    #[inline(always)]
    unsafe fn ends<const N: usize>(from: *const u8, to: *mut u8, len: usize) {
        unsafe {
            let head = from.cast::<[u8; N]>().read_unaligned();
            let tail = from.add(len - N).cast::<[u8; N]>().read_unaligned();
            copy_nonoverlapping(head.as_ptr(), to, N);
            copy_nonoverlapping(tail.as_ptr(), to.add(len - N), N);
        }
    }
    unsafe {
        match len {
            1 => *to = *from,
            4..=8 => ends::<4>(from, to, len),
            9..=16 => ends::<8>(from, to, len),
            17..=32 => ends::<16>(from, to, len),
            33..=64 => ends::<32>(from, to, len),
            65..=128 => ends::<64>(from, to, len),
            _ => std::ptr::copy(from, to, len),
        }
    }
}
