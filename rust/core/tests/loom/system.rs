//! Stand-ins for the engine's `os`, `memory`, `fork` and `buffer`: a file of a few words, and its locks.

use std::collections::BTreeMap;
use std::io;
use std::sync::{Arc, Mutex, MutexGuard};

use crate::error::Result;
use crate::sync::{AtomicU64, Ordering::*};

/// Each process of a model has one thread, so its mutexes are never contended.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.try_lock().unwrap()
}

pub fn afford(_count: usize, _each: usize) -> Result<()> {
    Ok(())
}

pub struct File {
    /// The only words that exist, by offset.
    pub words: BTreeMap<usize, AtomicU64>,
    /// Nonzero while a process locks that byte. They are read by exchanges, since the kernel gives no stale answer.
    pub locks: [AtomicU64; 5],
}

pub enum Lock {
    Exclusive,
    Released,
}

pub struct Locks;

impl Locks {
    pub fn new(_file: &File) -> io::Result<Self> {
        Ok(Self)
    }

    pub fn file<'a>(&self, file: &'a File) -> &'a File {
        file
    }
}

pub fn try_lock(file: &File, byte: u64, lock: Lock) -> io::Result<bool> {
    let wanted = matches!(lock, Lock::Exclusive);
    Ok(file.locks[byte as usize].swap(wanted.into(), AcqRel) == 0 || !wanted)
}

pub fn is_locked(file: &File, byte: u64) -> bool {
    file.locks[byte as usize].fetch_add(0, AcqRel) != 0
}

/// A run of bytes is modelled by its first, in the word at its offset.
pub struct Mapping(Arc<File>, usize);

impl Mapping {
    pub fn new(file: &Arc<File>, offset: usize, _len: usize, _writable: bool) -> Result<Self> {
        Ok(Self(file.clone(), offset))
    }

    pub fn word(&self, offset: usize) -> &AtomicU64 {
        &self.0.words[&(self.1 + offset)]
    }

    pub fn read(&self, offset: usize, into: &mut [u8]) {
        into[0] = self.word(offset).load(Relaxed) as u8;
    }

    pub fn write(&self, offset: usize, from: &[u8]) {
        self.word(offset).store(from[0].into(), Relaxed);
    }

    pub fn at<T>(&self, _offset: usize) -> &T {
        unreachable!("the models have no checksums or links")
    }

    pub fn prefetch(&self, _offset: usize, _len: usize) {}

    pub fn flush_start(&self, _len: usize) -> Result<()> {
        Ok(())
    }
}
