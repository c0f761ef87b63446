//! Matrix products.
//!
//! Most of those in a small network have a side of 1 to 8: its inputs, its outputs, or a batch of one. General
//! libraries spend several microseconds on each of these, which is why the loops are our own.

use std::ops::Range;

use pulp::{Simd, WithSimd};

use super::{Context, Memory};
use crate::tape::View;

/// A tile of the result, `ROWS` by two vectors, stays in registers while the terms are added up.
const ROWS: usize = 6;
/// The most floats in two vectors.
const WIDEST: usize = 32;
/// Terms are taken this many at a time, so that a panel of the right matrix stays in the first-level cache; and
/// rows this many, so that their part of the left one stays in the second.
const DEPTH: usize = 256;
const HEIGHT: usize = 44 * ROWS;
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

#[derive(Clone, Copy)]
struct Matrix {
    start: *mut f32,
    row: usize,
    column: usize,
}

impl Matrix {
    #[inline(always)]
    fn at(self, row: usize, column: usize) -> *mut f32 {
        self.start.wrapping_add(row * self.row + column * self.column)
    }

    #[inline(always)]
    fn from(self, row: usize, column: usize) -> Self {
        Self { start: self.at(row, column), ..self }
    }
}

pub(crate) struct Product {
    out: Layout,
    left: Layout,
    right: Layout,
    batch: usize,
    m: usize,
    k: usize,
    n: usize,
    /// Each result is a dot product of two contiguous vectors, and `n` is too small to fill a vector.
    dots: bool,
}

impl Product {
    pub fn new(out: &View, left: &View, right: &View) -> Self {
        let (batch, m, k, n) = (out.shape[0], out.shape[1], left.shape[2], out.shape[2]);
        let [out, left, right] = [out, left, right].map(Layout::of);
        let dots = left.column == 1 && right.row == 1 && k >= 16 && m.min(n) <= 4;
        if if dots { m < n } else { n < 8 && m > n && left.row == 1 } {
            let [out, left, right] = [out, right, left].map(Layout::transposed);
            return Self { out, left, right, batch, m: n, k, n: m, dots };
        }
        Self { out, left, right, batch, m, k, n, dots }
    }

    fn work(&self) -> usize {
        (self.batch * self.m * self.n).saturating_mul(self.k)
    }

    pub fn starts_a_team(&self) -> bool {
        self.work() >= WAKING_WORK
    }

    /// Whether the left matrix is copied first, because each of its terms is far from the last.
    fn packs_left(&self) -> bool {
        self.left.column >= 128 && self.n >= 64
    }

    pub fn scratch_bytes(&self) -> usize {
        4 * DEPTH * (WIDEST + if self.packs_left() { HEIGHT } else { 0 })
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
            let out = product.out.matrix(self.memory, index).from(rows.start, columns.start);
            let left = product.left.matrix(self.memory, index).from(rows.start, 0);
            let right = product.right.matrix(self.memory, index).from(0, columns.start);
            let sizes = [rows.len(), product.k, columns.len()];
            // SAFETY: only `Product::run` makes a part.
            unsafe {
                if product.dots {
                    by_dots(simd, [out, left, right], sizes);
                } else {
                    by_tiles(simd, [out, left, right], sizes, self.scratch, product.packs_left());
                }
            }
        }
    }
}

#[inline(always)]
unsafe fn by_dots<S: Simd>(simd: S, [out, left, right]: [Matrix; 3], [m, k, n]: [usize; 3]) {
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
                    *out.at(row, column) = sum;
                }
            }
        }
    }
}

#[inline(always)]
unsafe fn by_tiles<S: Simd>(
    simd: S,
    [out, left, right]: [Matrix; 3],
    [m, k, n]: [usize; 3],
    scratch: *mut f32,
    packs_left: bool,
) {
    let lanes = S::F32_LANES;
    for term in (0..k.max(1)).step_by(DEPTH) {
        let depth = DEPTH.min(k - term);
        for top in (0..m).step_by(HEIGHT) {
            let height = HEIGHT.min(m - top);
            // The rows of the first tile, and the distance to those of the next.
            let (mut rows, mut apart) = (left.from(top, term), ROWS * left.row);
            if packs_left {
                let packed = unsafe { scratch.add(DEPTH * WIDEST) };
                unsafe { pack_rows(packed, rows, height, depth) };
                (rows, apart) = (Matrix { start: packed, row: 1, column: ROWS }, ROWS * depth);
            }
            for column in (0..n).step_by(2 * lanes) {
                let width = (2 * lanes).min(n - column);
                let (mut panel, padded) = (right.from(term, column), width.next_multiple_of(lanes));
                // Rows that lie far apart would evict each other.
                if panel.column != 1 || width != padded || (height > 2 * ROWS && panel.row * depth > 8192) {
                    unsafe { pack_panel(scratch, panel, depth, width, padded) };
                    panel = Matrix { start: scratch, row: padded, column: 1 };
                }
                for (number, row) in (0..height).step_by(ROWS).enumerate() {
                    let left = Matrix { start: rows.start.wrapping_add(number * apart), ..rows };
                    let tile =
                        Tile { out: out.from(top + row, column), left, panel, depth, width, adds: term > 0 };
                    macro_rules! sized {
                        ($($rows:literal)*) => {
                            match (ROWS.min(height - row), padded > lanes) {
                                $(($rows, true) => tile.run::<S, $rows, 2>(simd),
                                ($rows, false) => tile.run::<S, $rows, 1>(simd),)*
                                _ => {}
                            }
                        };
                    }
                    unsafe { sized!(1 2 3 4 5 6) }
                }
            }
        }
    }
}

/// Copies `[height, depth]` of `from` so that the elements of each tile's rows are in the order of their use.
#[inline(always)]
unsafe fn pack_rows(to: *mut f32, from: Matrix, height: usize, depth: usize) {
    let whole = if from.row == 1 { height - height % ROWS } else { 0 };
    for term in 0..depth {
        unsafe {
            for row in (0..whole).step_by(ROWS) {
                to.add(row * depth + term * ROWS).copy_from_nonoverlapping(from.at(0, term).add(row), ROWS);
            }
            for row in whole..height {
                *to.add((row - row % ROWS) * depth + term * ROWS + row % ROWS) = *from.at(row, term);
            }
        }
    }
}

/// Copies `[depth, width]` of `from` into contiguous rows of `padded` elements.
#[inline(always)]
unsafe fn pack_panel(to: *mut f32, from: Matrix, depth: usize, width: usize, padded: usize) {
    unsafe {
        if width < padded {
            to.write_bytes(0, depth * padded);
        }
        let (mut terms, columns) = (0, width - width % 4);
        if from.column == 1 {
            terms = depth;
            for term in 0..depth {
                for column in (0..columns).step_by(4) {
                    to.add(term * padded + column).copy_from_nonoverlapping(from.at(term, 0).add(column), 4);
                }
            }
        } else if from.row == 1 {
            terms = depth - depth % 4;
            for column in (0..columns).step_by(4) {
                for term in (0..terms).step_by(4) {
                    transpose(
                        to.add(term * padded + column),
                        padded,
                        from.at(0, column).add(term),
                        from.column,
                    );
                }
            }
        }
        for column in 0..width {
            for term in if column < columns { terms } else { 0 }..depth {
                *to.add(term * padded + column) = *from.at(term, column);
            }
        }
    }
}

/// Transposes four rows of four.
#[inline(always)]
unsafe fn transpose(to: *mut f32, to_stride: usize, from: *const f32, from_stride: usize) {
    // The compiler does not find these shuffles, which every x86-64 has.
    #[cfg(target_arch = "x86_64")]
    unsafe {
        use std::arch::x86_64::{_MM_TRANSPOSE4_PS, _mm_loadu_ps, _mm_storeu_ps};
        let [mut a, mut b, mut c, mut d] = [0, 1, 2, 3].map(|row| _mm_loadu_ps(from.add(row * from_stride)));
        _MM_TRANSPOSE4_PS(&mut a, &mut b, &mut c, &mut d);
        for (row, values) in [a, b, c, d].into_iter().enumerate() {
            _mm_storeu_ps(to.add(row * to_stride), values);
        }
    }
    #[cfg(not(target_arch = "x86_64"))]
    for i in 0..16 {
        unsafe { *to.add(i / 4 * to_stride + i % 4) = *from.add(i % 4 * from_stride + i / 4) };
    }
}

struct Tile {
    out: Matrix,
    left: Matrix,
    /// Its rows are whole vectors.
    panel: Matrix,
    depth: usize,
    width: usize,
    /// Earlier terms are in `out` already.
    adds: bool,
}

impl Tile {
    #[inline(always)]
    unsafe fn run<S: Simd, const M: usize, const V: usize>(&self, simd: S) {
        let mut sums = [[simd.splat_f32s(0.); V]; M];
        let (mut left, mut panel) = (self.left, self.panel.start);
        unsafe {
            macro_rules! term {
                () => {
                    let b = panel.cast::<[S::f32s; V]>().read_unaligned();
                    for (row, sums) in sums.iter_mut().enumerate() {
                        let a = simd.splat_f32s(*left.at(row, 0));
                        for (sum, b) in sums.iter_mut().zip(b) {
                            *sum = simd.mul_add_e_f32s(a, b, *sum);
                        }
                    }
                    (left, panel) = (left.from(0, 1), panel.wrapping_add(self.panel.row));
                };
            }
            for _ in 0..self.depth / 2 {
                term!();
                term!();
            }
            for _ in 0..self.depth % 2 {
                term!();
            }
            if self.out.column == 1 && self.width == V * S::F32_LANES {
                for (row, sums) in sums.into_iter().enumerate() {
                    for (vector, sum) in sums.into_iter().enumerate() {
                        let to = self.out.at(row, 0).cast::<S::f32s>().add(vector);
                        to.write_unaligned(if self.adds {
                            simd.add_f32s(to.read_unaligned(), sum)
                        } else {
                            sum
                        });
                    }
                }
                return;
            }
            // Through memory, so that no register needs an index.
            let mut spilled = [[0f32; WIDEST]; M];
            for (row, sums) in spilled.iter_mut().zip(sums) {
                row.as_mut_ptr().cast::<[S::f32s; V]>().write_unaligned(sums);
            }
            for (row, sums) in spilled.iter().enumerate() {
                for (column, sum) in sums[..self.width].iter().enumerate() {
                    let to = self.out.at(row, column);
                    *to = if self.adds { *to + sum } else { *sum };
                }
            }
        }
    }
}
