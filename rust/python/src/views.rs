//! The tables' memory that Python has views of. Any process may write it at any time, so no slice is ever
//! formed over it, and nothing is gathered into it.

use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use pyo3::prelude::*;
use pyo3::types::PyCapsule;
use rlrs_core::{Field, Table};

use crate::build::ndarray;
use crate::errors::exception;

/// Only used with the GIL, so no fork can catch it locked.
static VIEWED: Mutex<Vec<Range<usize>>> = Mutex::new(Vec::new());
static ANY: AtomicBool = AtomicBool::new(false);

fn viewed() -> MutexGuard<'static, Vec<Range<usize>>> {
    VIEWED.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Keeps a table mapped, and its addresses listed.
struct View {
    _table: Arc<Table>,
    addresses: Range<usize>,
}

impl Drop for View {
    fn drop(&mut self) {
        let mut viewed = viewed();
        if let Some(position) = viewed.iter().rposition(|addresses| *addresses == self.addresses) {
            viewed.swap_remove(position);
        }
        ANY.store(!viewed.is_empty(), Relaxed);
    }
}

/// A table's fields, and an array over the bytes in which their offsets count. None before the first write.
pub fn view_body<'a, 'py>(
    py: Python<'py>,
    table: &'a Arc<Table>,
) -> PyResult<Option<(&'a [Field], Bound<'py, PyAny>)>> {
    let Some((fields, body)) = table.fields().map_err(exception)? else { return Ok(None) };
    let start = body.as_ptr().cast::<u8>().cast_mut();
    let view = View { _table: table.clone(), addresses: start.addr()..start.addr() + body.len() };
    viewed().push(view.addresses.clone());
    ANY.store(true, Relaxed);
    let base = PyCapsule::new_with_value(py, view, c"rlrs.view")?.into_any();
    // SAFETY: `body` borrows from the table, which the capsule keeps.
    Ok(Some((fields, unsafe { ndarray(numpy::dtype::<u8>(py), &[body.len()], start, base)? })))
}

#[inline]
pub fn is_in_a_table(address: usize) -> bool {
    ANY.load(Relaxed) && viewed().iter().any(|addresses| addresses.contains(&address))
}
