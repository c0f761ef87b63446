//! State that a forked child must not inherit.

use std::cell::RefCell;
use std::fs::File;
use std::mem::ManuallyDrop;
use std::os::fd::{AsRawFd, RawFd};
use std::sync::atomic::{AtomicPtr, AtomicU64, Ordering::*};
use std::sync::{Mutex, MutexGuard, Once, PoisonError};

/// How many forks lie between the first process and this one.
static GENERATION: AtomicU64 = AtomicU64::new(0);
/// The descriptors to close in a child. A fork waits for this mutex.
static PRIVATE: Mutex<Vec<RawFd>> = Mutex::new(Vec::new());

thread_local! {
    static FORKING: RefCell<Option<MutexGuard<'static, Vec<RawFd>>>> = const { RefCell::new(None) };
}

/// Locks a mutex whose contents stay valid through a panic.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

extern "C" fn before_fork() {
    FORKING.set(Some(lock(&PRIVATE)));
}

extern "C" fn in_parent() {
    FORKING.take();
}

extern "C" fn in_child() {
    GENERATION.fetch_add(1, Relaxed);
    if let Some(mut private) = FORKING.take() {
        for descriptor in private.drain(..) {
            // SAFETY: its `PrivateFile` lives in a `PerProcess`, which the child never uses or drops.
            unsafe { libc::close(descriptor) };
        }
    }
}

fn watch_forks() {
    static WATCHING: Once = Once::new();
    // SAFETY: the handlers only lock, unlock and close.
    WATCHING.call_once(|| unsafe {
        libc::pthread_atfork(Some(before_fork), Some(in_parent), Some(in_child));
    });
}

/// Runs `action` while no thread can fork.
pub(crate) fn without_forks<T>(action: impl FnOnce() -> T) -> T {
    watch_forks();
    let _guard = lock(&PRIVATE);
    action()
}

/// A file that is closed in a forked child. Keep it in a [`PerProcess`].
#[cfg_attr(not(target_os = "linux"), allow(dead_code))]
pub(crate) struct PrivateFile(ManuallyDrop<File>);

#[cfg_attr(not(target_os = "linux"), allow(dead_code))]
impl PrivateFile {
    pub fn open(open: impl FnOnce() -> std::io::Result<File>) -> std::io::Result<Self> {
        watch_forks();
        let mut private = lock(&PRIVATE);
        let file = open()?;
        private.push(file.as_raw_fd());
        Ok(Self(ManuallyDrop::new(file)))
    }

    pub fn file(&self) -> &File {
        &self.0
    }
}

impl Drop for PrivateFile {
    fn drop(&mut self) {
        let mut private = lock(&PRIVATE);
        private.retain(|&descriptor| descriptor != self.0.as_raw_fd());
        // SAFETY: never used again. It closes under the mutex, so that no child inherits it unlisted.
        unsafe { ManuallyDrop::drop(&mut self.0) }
    }
}

/// A value that starts afresh in a forked child. The parent's copy is leaked there: another thread may have
/// been in the middle of changing it.
pub(crate) struct PerProcess<T>(AtomicPtr<(u64, T)>, std::marker::PhantomData<Box<T>>);

impl<T: Default> Default for PerProcess<T> {
    fn default() -> Self {
        watch_forks();
        Self(AtomicPtr::new(Self::fresh()), std::marker::PhantomData)
    }
}

impl<T: Default> PerProcess<T> {
    fn fresh() -> *mut (u64, T) {
        Box::into_raw(Box::new((GENERATION.load(Relaxed), T::default())))
    }

    pub fn get(&self) -> &T {
        loop {
            let current = self.0.load(Acquire);
            // SAFETY: a stored pointer is freed only by `drop`.
            let (generation, value) = unsafe { &*current };
            if *generation == GENERATION.load(Relaxed) {
                return value;
            }
            let fresh = Self::fresh();
            if self.0.compare_exchange(current, fresh, AcqRel, Acquire).is_err() {
                // SAFETY: nobody else has seen it.
                drop(unsafe { Box::from_raw(fresh) });
            }
        }
    }
}

impl<T> Drop for PerProcess<T> {
    fn drop(&mut self) {
        let current = *self.0.get_mut();
        // SAFETY: it came from `Box::into_raw`, and no reference outlives `self`.
        unsafe {
            if (*current).0 == GENERATION.load(Relaxed) {
                drop(Box::from_raw(current));
            }
        }
    }
}
