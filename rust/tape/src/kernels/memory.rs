//! The memory that a kernel runs on, and the threads that it may use.

use pulp::Arch;

use crate::team::Team;

/// A cache line, the unit in which memory is set aside.
#[derive(Clone, Copy, Default)]
#[repr(C, align(64))]
pub(crate) struct Line([u64; 8]);

pub(crate) fn lines(count: usize) -> Option<Vec<Line>> {
    let mut lines = Vec::new();
    lines.try_reserve_exact(count).ok()?;
    lines.resize(count, Line::default());
    Some(lines)
}

/// Where each of some buffers starts.
#[derive(Clone, Copy)]
pub(crate) struct Memory<'a>(pub &'a [*mut u8]);

// SAFETY: the kernels give each thread elements of its own to write.
unsafe impl Sync for Memory<'_> {}

impl Memory<'_> {
    #[inline(always)]
    pub(super) fn start<T>(self, buffer: usize) -> *mut T {
        self.0[buffer].cast()
    }
}

/// Asks for the line that holds `address`, which need not be valid.
#[inline(always)]
pub fn prefetch<T>(address: *const T) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch never faults.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T0 }>(address.cast());
    }
    let _ = address;
}

pub(crate) struct Context<'a> {
    pub memory: Memory<'a>,
    /// By thread.
    pub scratch: Memory<'a>,
    pub arch: Arch,
    pub team: &'a Team,
}
