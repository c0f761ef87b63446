//! Slices over the memory of Python's objects, which live only as long as something keeps those objects.

use std::cell::RefCell;
use std::ops::Range;

use numpy::{PyArrayDescrMethods, PyUntypedArray, PyUntypedArrayMethods};
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyString};

use crate::dlpack::View;

/// Contiguous bytes, and the object that has them. As with any torch operator, the caller must not resize or
/// write that object from another thread during a call.
pub struct Memory<'py> {
    owner: Bound<'py, PyAny>,
    data: *mut u8,
    len: usize,
}

impl<'py> Memory<'py> {
    fn within(owner: &Bound<'py, PyAny>, bytes: &[u8]) -> Self {
        Self { owner: owner.clone(), data: bytes.as_ptr().cast_mut(), len: bytes.len() }
    }

    pub fn of_bytes(bytes: &Bound<'py, PyBytes>) -> Self {
        Self::within(bytes, bytes.as_bytes())
    }

    /// Its UTF-8, which Python keeps with it. None if it has a lone surrogate.
    pub fn of_text(text: &Bound<'py, PyString>) -> Option<Self> {
        Some(Self::within(text, text.to_str().ok()?.as_bytes()))
    }

    /// None unless it is contiguous.
    pub fn of_tensor(view: &View<'_, 'py>) -> Option<Self> {
        view.contiguous.then(|| Self { owner: view.tensor.clone(), data: view.data, len: view.len })
    }

    /// None unless it is contiguous.
    pub fn of_array(array: &Bound<'py, PyUntypedArray>) -> Option<Self> {
        array.is_c_contiguous().then(|| Self {
            owner: array.clone().into_any(),
            // SAFETY: it is an array, and the GIL is held.
            data: unsafe { (*numpy::npyffi::_PyArray_GET_ITEM_DATA(array.as_array_ptr())).data }.cast(),
            len: array.len() * array.dtype().itemsize(),
        })
    }

    pub fn addresses(&self) -> Range<usize> {
        self.data.addr()..self.data.addr() + self.len
    }

    /// A copy that forms no slice over the bytes. Like the engine's own copies, it may race with a writer.
    pub fn copy(&self) -> Vec<u8> {
        let mut copy = vec![0; self.len];
        // SAFETY: `owner` has these bytes.
        unsafe { self.data.copy_to_nonoverlapping(copy.as_mut_ptr(), self.len) };
        copy
    }
}

/// Keeps objects alive. It lets go of none until it is dropped, so their bytes can borrow from it.
pub struct Owners<'py>(RefCell<Vec<Bound<'py, PyAny>>>);

impl<'py> Owners<'py> {
    pub fn new() -> Self {
        Self(RefCell::new(Vec::with_capacity(16)))
    }

    pub fn read(&self, memory: &Memory<'py>) -> &[u8] {
        self.0.borrow_mut().push(memory.owner.clone());
        // SAFETY: the owner has these bytes, and is now kept for as long as `self` is borrowed.
        if memory.len == 0 { &[] } else { unsafe { std::slice::from_raw_parts(memory.data, memory.len) } }
    }

    /// The bytes of each, to be written. None if two of them overlap. It borrows `self` alone, so that no slice
    /// from `read` is left.
    ///
    /// # Safety
    /// Their owners must allow writing.
    pub unsafe fn write(&mut self, all: Vec<Memory<'py>>) -> Option<impl Iterator<Item = &mut [u8]>> {
        let mut taken: Vec<_> = all.iter().map(Memory::addresses).filter(|each| !each.is_empty()).collect();
        taken.sort_unstable_by_key(|each| each.start);
        let lend = |Memory { owner, data, len }| {
            self.0.get_mut().push(owner);
            // SAFETY: as in `read`; and they are writable, and apart from each other.
            if len == 0 { &mut [][..] } else { unsafe { std::slice::from_raw_parts_mut(data, len) } }
        };
        taken.windows(2).all(|pair| pair[0].end <= pair[1].start).then(|| all.into_iter().map(lend))
    }
}
