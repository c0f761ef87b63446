//! A view reduced to what a kernel needs: the element that each position in row-major order stands for.

use std::ops::Range;

use crate::tape::{DType, View};

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Access {
    pub buffer: usize,
    pub dtype: DType,
    pub offset: usize,
    /// Sizes and strides, innermost first, and merged wherever they can be. There is at least one.
    dims: Vec<(usize, usize)>,
}

impl Access {
    pub fn of(view: &View) -> Self {
        Self::over(view, 0..view.shape.len())
    }

    /// Some of the dimensions of `view`, with the others at index zero.
    pub fn over(view: &View, which: Range<usize>) -> Self {
        let mut dims: Vec<(usize, usize)> = Vec::new();
        for (&size, &stride) in view.shape[which.clone()].iter().zip(&view.strides[which]).rev() {
            match dims.last_mut() {
                _ if size == 1 => {}
                Some((inner, step)) if inner.checked_mul(*step) == Some(stride) => *inner *= size,
                _ => dims.push((size, stride)),
            }
        }
        if dims.is_empty() || dims.iter().any(|&(size, _)| size == 0) {
            dims = vec![(usize::from(dims.is_empty()), 1)];
        }
        Self { buffer: view.buffer, dtype: view.dtype, offset: view.offset, dims }
    }

    pub fn count(&self) -> usize {
        self.dims.iter().map(|&(size, _)| size).product()
    }

    /// The length of a whole run, and the stride within it.
    #[inline(always)]
    pub fn inner(&self) -> (usize, usize) {
        self.dims[0]
    }

    pub fn is_dense(&self) -> bool {
        matches!(self.dims[..], [(_, 1)])
    }

    /// Whether positions that lie a multiple of `distance` apart are always the same element.
    pub fn repeats_within(&self, distance: usize) -> bool {
        let moving = self.dims.iter().rposition(|&(_, stride)| stride != 0).map_or(0, |last| last + 1);
        distance.is_multiple_of(self.dims[..moving].iter().map(|&(size, _)| size).product())
    }

    /// The bytes of the buffer from its first element to its last.
    pub fn bytes(&self) -> Range<usize> {
        let span: usize = self.dims.iter().map(|&(size, stride)| size.saturating_sub(1) * stride).sum();
        self.offset * self.dtype.size()..(self.offset + span + 1) * self.dtype.size()
    }

    pub fn may_overlap(&self, other: &Self) -> bool {
        self.buffer == other.buffer && overlap(&self.bytes(), &other.bytes())
    }

    /// Whether two positions may be one element.
    pub fn may_repeat(&self) -> bool {
        let mut dims = self.dims.clone();
        dims.sort_by_key(|&(_, stride)| stride);
        let fits = |span: usize, &(size, stride): &(usize, usize)| {
            (stride > span).then_some(span + size.saturating_sub(1) * stride)
        };
        dims.iter().try_fold(0, fits).is_none()
    }

    #[inline(always)]
    fn row_offset(&self, mut row: usize) -> usize {
        let mut offset = self.offset;
        for &(size, stride) in &self.dims[1..] {
            offset += row % size * stride;
            row /= size;
        }
        offset
    }

    /// The stretches of one stride that make up `count` positions from `start`.
    #[inline(always)]
    pub fn runs(&self, start: usize, count: usize) -> Runs<'_> {
        let (size, _) = self.inner();
        let (rows, step) = self.dims.get(1).copied().unwrap_or((1, 0));
        let (row, column) = if start == 0 { (0, 0) } else { (start / size, start % size) };
        let (base, left) =
            if row == 0 { (self.offset, rows) } else { (self.row_offset(row), rows - row % rows) };
        Runs { access: self, row, column, base, left, rows, step, done: 0, count }
    }

    /// The element at each position.
    #[inline(always)]
    pub fn offsets(&self) -> Offsets<'_> {
        Offsets { runs: self.runs(0, self.count()), next: 0, left: 0, stride: self.inner().1 }
    }
}

pub(crate) fn overlap(a: &Range<usize>, b: &Range<usize>) -> bool {
    a.start < b.end && b.start < a.end
}

pub(crate) struct Run {
    /// The positions before it, counted from the start.
    pub done: usize,
    pub offset: usize,
    pub len: usize,
}

pub(crate) struct Runs<'a> {
    access: &'a Access,
    row: usize,
    column: usize,
    base: usize,
    /// The rows until the second dimension starts again, this one included.
    left: usize,
    rows: usize,
    step: usize,
    done: usize,
    count: usize,
}

impl Iterator for Runs<'_> {
    type Item = Run;

    #[inline(always)]
    fn next(&mut self) -> Option<Run> {
        if self.done == self.count {
            return None;
        }
        if self.left == 0 {
            (self.base, self.left) = (self.access.row_offset(self.row), self.rows);
        }
        let (size, stride) = self.access.inner();
        let len = (size - self.column).min(self.count - self.done);
        let run = Run { done: self.done, offset: self.base + self.column * stride, len };
        self.done += len;
        self.column = 0;
        self.row += 1;
        self.left -= 1;
        self.base += self.step;
        Some(run)
    }
}

pub(crate) struct Offsets<'a> {
    runs: Runs<'a>,
    next: usize,
    left: usize,
    stride: usize,
}

impl Iterator for Offsets<'_> {
    type Item = usize;

    #[inline(always)]
    fn next(&mut self) -> Option<usize> {
        if self.left == 0 {
            Run { offset: self.next, len: self.left, .. } = self.runs.next()?;
        }
        self.left -= 1;
        self.next += self.stride;
        Some(self.next - self.stride)
    }
}
