//! Matrix products.
//!
//! Most of those in a small network have a side of 1 to 8: its inputs, its outputs, or a batch of one.
//! General libraries spend several microseconds on each of these, which is why the loops are our own.

use std::ops::Range;

use pulp::{Simd, WithSimd};

use super::memory::{Context, Memory};
use super::tiles::{self, Block, Matrix, WIDEST};
use crate::tape::{Finish, View};

/// The multiplications from which threads share a product, and from which it is worth waking them.
const SHARED_WORK: usize = 1 << 19;
const WAKING_WORK: usize = 1 << 22;

/// The offset and strides of a batch of matrices.
#[derive(Clone, Copy)]
struct Layout {
    buffer: usize,
    offset: usize,
    batch: usize,
    row: usize,
    column: usize,
}

impl Layout {
    fn of(view: &View) -> Self {
        let stride = |dim: usize| if view.shape[dim] == 1 { 1 } else { view.strides[dim] };
        Self { buffer: view.buffer, offset: view.offset, batch: stride(0), row: stride(1), column: stride(2) }
    }

    fn transposed(self) -> Self {
        Self { row: self.column, column: self.row, ..self }
    }

    #[inline(always)]
    fn matrix(self, memory: Memory, index: usize) -> Matrix {
        let start = memory.start::<f32>(self.buffer).wrapping_add(self.offset + index * self.batch);
        Matrix { start, row: self.row, column: self.column }
    }
}

pub(crate) struct Product {
    out: Layout,
    left: Layout,
    right: Layout,
    bias: Option<Layout>,
    gate: Option<Layout>,
    rectify: bool,
    batch: usize,
    m: usize,
    k: usize,
    n: usize,
    /// Each result is a dot product of two contiguous vectors, and `n` is too small to fill a vector.
    dots: bool,
}

impl Product {
    pub fn new(out: &View, left: &View, right: &View, finish: &Finish) -> Self {
        let (batch, mut m, k, mut n) = (out.shape[0], out.shape[1], left.shape[2], out.shape[2]);
        let [mut out, mut left, mut right] = [out, left, right].map(Layout::of);
        let row =
            |view: &View| Layout { buffer: view.buffer, offset: view.offset, batch: 0, row: 0, column: 1 };
        let mut bias = finish.bias.as_ref().map(row);
        let mut gate =
            finish.gate.as_ref().map(|view| Layout { buffer: view.buffer, offset: view.offset, ..out });
        let dots = left.column == 1 && right.row == 1 && k >= 16 && m.min(n) <= 4;
        if if dots { m < n } else { n < 8 && m > n && left.row == 1 } {
            [out, left, right] = [out, right, left].map(Layout::transposed);
            (m, n, bias, gate) = (n, m, bias.map(Layout::transposed), gate.map(Layout::transposed));
        }
        Self { out, left, right, bias, gate, rectify: finish.rectify, batch, m, k, n, dots }
    }

    fn work(&self) -> usize {
        (self.batch * self.m * self.n).saturating_mul(self.k)
    }

    pub fn starts_a_team(&self) -> bool {
        self.work() >= WAKING_WORK
    }

    /// Whether the left matrix is copied first, because each of its terms is far from the last.
    fn packs_left(&self) -> bool {
        self.left.column >= 128 && self.n >= 64 && self.m > 1
    }

    pub fn scratch_bytes(&self) -> usize {
        tiles::scratch_bytes(self.packs_left())
    }

    pub unsafe fn run(&self, context: &Context) {
        let parts = if self.work() >= SHARED_WORK { context.team.size() } else { 1 };
        let (memory, scratch) = (context.memory, context.scratch);
        context.team.share(parts, &|part, thread| {
            let mut ranges = [0..self.batch, 0..self.m, 0..self.n];
            if parts > 1 {
                let (dim, unit) = match () {
                    _ if self.batch.is_multiple_of(parts) => (0, 1),
                    _ if self.m >= self.n => (1, 1),
                    _ => (2, WIDEST),
                };
                let size = ranges[dim].end.div_ceil(parts).next_multiple_of(unit);
                ranges[dim] = part * size..ranges[dim].end.min((part + 1) * size);
            }
            context.arch.dispatch(Part { product: self, memory, scratch: scratch.start(thread), ranges });
        });
    }
}

struct Part<'a> {
    product: &'a Product,
    memory: Memory<'a>,
    scratch: *mut f32,
    /// Of the batch, the rows and the columns.
    ranges: [Range<usize>; 3],
}

impl WithSimd for Part<'_> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) {
        let (product, [batch, rows, columns]) = (self.product, self.ranges);
        for index in batch {
            let matrix = |layout: Layout| layout.matrix(self.memory, index);
            let whole = Block {
                out: matrix(product.out),
                left: matrix(product.left),
                right: matrix(product.right),
                bias: product.bias.map(matrix),
                gate: product.gate.map(matrix),
                rectify: product.rectify,
                adds: false,
                sizes: [product.m, product.k, product.n],
            };
            let block = whole.part(rows.clone(), 0..product.k, columns.clone());
            // SAFETY: only `Product::run` makes a part.
            unsafe {
                if product.dots {
                    by_dots(simd, &block)
                } else {
                    tiles::run(simd, &block, self.scratch, product.packs_left())
                }
            }
        }
    }
}

#[inline(always)]
unsafe fn by_dots<S: Simd>(simd: S, block: &Block) {
    let (&Block { left, right, .. }, [m, k, n]) = (block, block.sizes);
    let whole = k - k % S::F32_LANES;
    for first in (0..m).step_by(4) {
        // Past the last row, that row is computed again.
        let rows = [0, 1, 2, 3].map(|i| (first + i).min(m - 1));
        for column in 0..n {
            unsafe {
                let mut sums = [simd.splat_f32s(0.); 4];
                for term in (0..whole).step_by(S::F32_LANES) {
                    let b = right.at(0, column).add(term).cast::<S::f32s>().read_unaligned();
                    for (sum, row) in sums.iter_mut().zip(rows) {
                        let a = left.at(row, 0).add(term).cast::<S::f32s>().read_unaligned();
                        *sum = simd.mul_add_e_f32s(a, b, *sum);
                    }
                }
                for (sum, row) in sums.into_iter().zip(rows) {
                    let mut sum = simd.reduce_sum_f32s(sum);
                    for term in whole..k {
                        sum += *left.at(row, 0).add(term) * *right.at(0, column).add(term);
                    }
                    block.store(row, column, sum);
                }
            }
        }
    }
}
