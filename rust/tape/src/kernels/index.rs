//! Reading and writing by index.

use super::element::{Element, by_dtype};
use super::memory::Memory;
use crate::access::Access;
use crate::tape::View;

enum Direction {
    Gather,
    Scatter { add: bool },
}

/// Pairs each of `values` with one element of a row of the table.
pub(crate) struct Index {
    direction: Direction,
    values: Access,
    index: Access,
    rows: Access,
    len: usize,
    stride: usize,
}

impl Index {
    pub fn gather(out: &View, source: &View, index: &View) -> Self {
        Self::new(Direction::Gather, out, source, index)
    }

    pub fn scatter(out: &View, source: &View, index: &View, add: bool) -> Self {
        Self::new(Direction::Scatter { add }, source, out, index)
    }

    fn new(direction: Direction, values: &View, table: &View, index: &View) -> Self {
        let last = index.shape.len();
        Self {
            direction,
            values: Access::of(values),
            index: Access::of(index),
            rows: Access::over(table, 0..last),
            len: table.shape[last],
            stride: table.strides[last],
        }
    }

    /// False if an index is out of range.
    pub unsafe fn run(&self, memory: Memory) -> bool {
        unsafe { by_dtype!(self.values.dtype, self.run_as(memory)) }
    }

    unsafe fn run_as<T: Element>(&self, memory: Memory) -> bool {
        let (values, table) = (memory.start::<T>(self.values.buffer), memory.start::<T>(self.rows.buffer));
        let index = memory.start::<u64>(self.index.buffer);
        // SAFETY: `place` checks each index as it is used, since another thread could be changing them.
        unsafe {
            let place =
                |offset: usize| Some(index.add(offset).read_volatile() as usize).filter(|&i| i < self.len);
            if matches!(self.direction, Direction::Scatter { .. })
                && !self.index.offsets().all(|offset| place(offset).is_some())
            {
                return false;
            }
            for ((value, row), offset) in
                self.values.offsets().zip(self.rows.offsets()).zip(self.index.offsets())
            {
                let Some(place) = place(offset) else { return false };
                let (value, cell) = (values.add(value), table.add(row + place * self.stride));
                match self.direction {
                    Direction::Gather => *value = *cell,
                    Direction::Scatter { add: false } => *cell = *value,
                    Direction::Scatter { add: true } => *cell = (*cell).plus(*value),
                }
            }
        }
        true
    }
}
