//! Shared mappings and output buffers: all the raw memory access of the table.
//!
//! Other processes write a mapping at any time, so no `&[u8]` is ever formed over one. Control words are
//! reached as atomics. Row bytes are copied through raw pointers, and such a copy may race with a writer.
//! That race is outside Rust's memory model. It is harmless on real hardware because:
//!
//! - the copy has no effect but to fill private memory with some bytes, every pattern of which is a valid
//!   `u8`, and its bounds never depend on those bytes;
//! - the caller discards the bytes unless the row's stamp is unchanged after an acquire fence, and a fence
//!   also stops the compiler from moving the copy past that check or from repeating it later.

use std::alloc::{Layout, alloc, dealloc};
use std::fs::File;
use std::ptr::{NonNull, copy_nonoverlapping};
use std::sync::atomic::{AtomicU32, AtomicU64};

use memmap2::{MmapOptions, MmapRaw};

use crate::error::{During, Error, Result};

pub(crate) const LINE: usize = 64;

/// A type made of atomics alone, for which every bit pattern is valid.
///
/// # Safety
/// Implement it only for `#[repr(C)]` types that fit this description.
pub(crate) unsafe trait Shared: Sync {}
// SAFETY: they are atomics.
unsafe impl Shared for AtomicU64 {}
unsafe impl Shared for AtomicU32 {}

/// Part of a file, mapped shared. Every access is checked against its bounds.
pub(crate) struct Mapping(MmapRaw);

impl Mapping {
    pub fn new(file: &File, offset: usize, len: usize, writable: bool) -> Result<Self> {
        let mut options = MmapOptions::new();
        options.offset(offset as u64).len(len);
        let map = if writable { options.map_raw(file) } else { options.map_raw_read_only(file) };
        map.map(Self).during(|| format!("Cannot map {len} bytes of the table"))
    }

    pub fn len(&self) -> usize {
        self.0.len()
    }

    #[inline(always)]
    pub fn pointer(&self, offset: usize, len: usize) -> *mut u8 {
        assert!(len <= self.len() && offset <= self.len() - len, "access outside the mapping");
        // SAFETY: in bounds, as just checked.
        unsafe { self.0.as_mut_ptr().add(offset) }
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
        // SAFETY: both ranges are in bounds. `copy` allows them to overlap, as they can for a view.
        unsafe { copy(from.as_ptr(), to, from.len()) }
    }

    /// `N` aligned 32-bit words in a few vector loads. x86-64 and AArch64 tear no such word, so this is `N`
    /// relaxed loads in all but name.
    #[inline(always)]
    pub fn lanes<const N: usize>(&self, offset: usize) -> [u32; N] {
        // SAFETY: in bounds, and every bit pattern is a `u32`.
        unsafe { self.pointer(offset, 4 * N).cast::<[u32; N]>().read_unaligned() }
    }

    #[inline(always)]
    pub fn prefetch(&self, offset: usize, len: usize) {
        let mut line = offset & !(LINE - 1);
        while line < offset + len {
            prefetch(self.0.as_ptr().wrapping_add(line));
            line += LINE;
        }
    }

    pub fn flush(&self) -> Result<()> {
        self.flush_start(self.len())
    }

    pub fn flush_start(&self, len: usize) -> Result<()> {
        self.0.flush_range(0, len).during(|| "Cannot flush the table".into())
    }
}

#[inline(always)]
fn prefetch(_address: *const u8) {
    // SAFETY: a prefetch is a hint, and never faults.
    #[cfg(target_arch = "x86_64")]
    unsafe {
        std::arch::x86_64::_mm_prefetch(_address.cast(), std::arch::x86_64::_MM_HINT_T0)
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

/// The memory of one output array: ours, to be handed to torch or NumPy, or lent by the caller.
///
/// New memory is not cleared. Whoever makes an array writes every byte that its shape covers.
pub struct Buffer {
    data: NonNull<u8>,
    len: usize,
    allocation: Option<(NonNull<u8>, Layout)>,
}

// SAFETY: a buffer is the only way to its bytes, like a `Box<[u8]>`.
unsafe impl Send for Buffer {}
unsafe impl Sync for Buffer {}

impl Buffer {
    pub(crate) fn new(len: usize) -> Result<Self> {
        let full = || Error::Io {
            action: format!("Cannot allocate {len} bytes for a batch"),
            source: std::io::Error::from_raw_os_error(libc::ENOMEM),
        };
        // Aligning by hand is several times cheaper than an aligned allocation.
        let layout = Layout::from_size_align(len.saturating_add(LINE), 1).map_err(|_| full())?;
        // SAFETY: the size is not zero.
        let base = NonNull::new(unsafe { alloc(layout) }).ok_or_else(full)?;
        // SAFETY: fewer than `LINE` bytes are skipped.
        let data = unsafe { base.add(base.addr().get().wrapping_neg() % LINE) };
        Ok(Self { data, len, allocation: Some((base, layout)) })
    }

    /// # Safety
    /// `data` must be writable for `len` bytes, and used by nobody else, while the buffer lives.
    pub unsafe fn lent(data: *mut u8, len: usize) -> Self {
        Self { data: NonNull::new(data).unwrap_or(NonNull::dangling()), len, allocation: None }
    }

    pub fn as_ptr(&self) -> *mut u8 {
        self.data.as_ptr()
    }
}

impl std::ops::Deref for Buffer {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: `len` private bytes.
        unsafe { std::slice::from_raw_parts(self.data.as_ptr(), self.len) }
    }
}

impl std::ops::DerefMut for Buffer {
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: `len` private bytes.
        unsafe { std::slice::from_raw_parts_mut(self.data.as_ptr(), self.len) }
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        if let Some((base, layout)) = self.allocation {
            // SAFETY: allocated in `new` with this layout.
            unsafe { dealloc(base.as_ptr(), layout) }
        }
    }
}
