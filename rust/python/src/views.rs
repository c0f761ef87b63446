//! The tables' memory that Python has views of. Any process may write it at any time, so no slice is ever
//! formed over it, and nothing is gathered into it.

use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use rlrs_core::Table;

/// Only used with the GIL, so no fork can catch it locked.
static VIEWED: Mutex<Vec<Range<usize>>> = Mutex::new(Vec::new());
static ANY: AtomicBool = AtomicBool::new(false);

fn viewed() -> MutexGuard<'static, Vec<Range<usize>>> {
    VIEWED.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Keeps a table mapped, and its addresses listed.
pub struct View {
    _table: Arc<Table>,
    addresses: Range<usize>,
}

impl View {
    pub fn new(table: Arc<Table>, addresses: Range<usize>) -> Self {
        viewed().push(addresses.clone());
        ANY.store(true, Relaxed);
        Self { _table: table, addresses }
    }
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

#[inline]
pub fn is_in_a_table(address: *const u8) -> bool {
    ANY.load(Relaxed) && viewed().iter().any(|addresses| addresses.contains(&address.addr()))
}
