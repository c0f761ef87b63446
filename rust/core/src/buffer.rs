//! The memory of output arrays, and asking for memory without aborting.

use std::alloc::{Layout, alloc_zeroed, dealloc};
use std::marker::PhantomData;
use std::ptr::NonNull;
use std::sync::Mutex;

use crate::error::{Error, Result};
use crate::memory::LINE;

/// The allocator gives blocks this large back to the system, and faulting them in again can cost more than
/// filling them. So a few are kept for the next batches.
const LARGE: usize = 1 << 17;
const SPARE_BLOCKS: usize = 8;
const SPARE_BYTES: usize = 1 << 27;

/// Only ever tried, never waited for, so a fork cannot catch anybody behind it.
static SPARE: Mutex<Vec<Block>> = Mutex::new(Vec::new());

fn no_memory(bytes: usize) -> Error {
    Error::Io {
        action: format!("Cannot allocate {bytes} bytes for a batch"),
        source: std::io::Error::from_raw_os_error(libc::ENOMEM),
    }
}

/// Fails unless `count * each` bytes could be allocated now. Rust aborts when a collection cannot grow, so
/// call this before work whose many allocations follow a size that the caller gave.
#[inline]
pub fn afford(count: usize, each: usize) -> Result<()> {
    let (bytes, mut trial) = (count.saturating_mul(each), Vec::<u8>::new());
    if bytes >= 1 << 22 {
        trial.try_reserve_exact(bytes).map_err(|_| no_memory(bytes))?;
        std::hint::black_box(&trial);
    }
    Ok(())
}

struct Block(NonNull<u8>, Layout);

// SAFETY: it owns its bytes.
unsafe impl Send for Block {}

impl Block {
    fn new(len: usize) -> Option<Self> {
        let fits = |block: &Self| (len..len.saturating_add(len / 4)).contains(&block.1.size());
        if len >= LARGE
            && let Ok(mut spare) = SPARE.try_lock()
            && let Some(found) = spare.iter().rposition(fits)
        {
            return Some(spare.remove(found));
        }
        let layout = Layout::from_size_align(len, 1).ok()?;
        // SAFETY: the callers' size is not zero.
        NonNull::new(unsafe { alloc_zeroed(layout) }).map(|base| Self(base, layout))
    }

    fn recycle(self) {
        if (LARGE..=SPARE_BYTES).contains(&self.1.size())
            && let Ok(mut spare) = SPARE.try_lock()
        {
            spare.push(self);
            while spare.len() > SPARE_BLOCKS
                || spare.iter().map(|block| block.1.size()).sum::<usize>() > SPARE_BYTES
            {
                spare.remove(0);
            }
        }
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        // SAFETY: allocated in `new` with this layout.
        unsafe { dealloc(self.0.as_ptr(), self.1) }
    }
}

/// The memory of one output array: lent by the caller for `'a`, or ours (`'static`), to be handed to torch or NumPy.
///
/// Its bytes are initialized, but may be an earlier batch's. Whoever makes an array writes every byte that
/// its shape covers.
pub struct Buffer<'a> {
    data: NonNull<u8>,
    len: usize,
    allocation: Option<Block>,
    lender: PhantomData<&'a mut [u8]>,
}

// SAFETY: a buffer is the only way to its bytes, like a `Box<[u8]>`.
unsafe impl Send for Buffer<'_> {}
unsafe impl Sync for Buffer<'_> {}

impl Buffer<'static> {
    pub fn new(len: usize) -> Result<Self> {
        // Aligning by hand is several times cheaper than an aligned allocation.
        let block = Block::new(len.saturating_add(LINE)).ok_or_else(|| no_memory(len))?;
        // SAFETY: fewer than `LINE` bytes are skipped.
        let data = unsafe { block.0.add(block.0.addr().get().wrapping_neg() % LINE) };
        Ok(Self { data, len, allocation: Some(block), lender: PhantomData })
    }
}

impl<'a> Buffer<'a> {
    pub fn lent(bytes: &'a mut [u8]) -> Self {
        Self { len: bytes.len(), data: NonNull::from(bytes).cast(), allocation: None, lender: PhantomData }
    }

    pub fn as_ptr(&self) -> *mut u8 {
        self.data.as_ptr()
    }
}

impl std::ops::Deref for Buffer<'_> {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: `len` private bytes.
        unsafe { std::slice::from_raw_parts(self.data.as_ptr(), self.len) }
    }
}

impl std::ops::DerefMut for Buffer<'_> {
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: `len` private bytes.
        unsafe { std::slice::from_raw_parts_mut(self.data.as_ptr(), self.len) }
    }
}

impl Drop for Buffer<'_> {
    fn drop(&mut self) {
        if let Some(block) = self.allocation.take() {
            block.recycle();
        }
    }
}
