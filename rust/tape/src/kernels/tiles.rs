//! A matrix product in tiles: `ROWS` by a few vectors of the result, which stay in registers while their
//! terms are added up.

use std::ops::Range;

use pulp::{Simd, WithSimd};

use super::memory::prefetch;

const ROWS: usize = 6;
/// The most floats in a row of a tile.
pub(super) const WIDEST: usize = 64;
/// Terms are taken this many at a time, so that a panel of the right matrix stays in the first-level cache;
/// and rows this many, so that their part of the left one stays in the second.
const DEPTH: usize = 256;
const HEIGHT: usize = 44 * ROWS;

pub(super) fn scratch_bytes(packs_left: bool) -> usize {
    4 * DEPTH * (WIDEST + if packs_left { HEIGHT } else { 0 })
}

#[derive(Clone, Copy)]
pub(super) struct Matrix {
    pub start: *mut f32,
    pub row: usize,
    pub column: usize,
}

impl Matrix {
    #[inline(always)]
    pub fn at(self, row: usize, column: usize) -> *mut f32 {
        self.start.wrapping_add(row * self.row + column * self.column)
    }

    #[inline(always)]
    fn from(self, row: usize, column: usize) -> Self {
        Self { start: self.at(row, column), ..self }
    }
}

/// A product, or a part of one.
#[derive(Clone, Copy)]
pub(super) struct Block {
    pub out: Matrix,
    pub left: Matrix,
    pub right: Matrix,
    pub bias: Option<Matrix>,
    pub gate: Option<Matrix>,
    pub rectify: bool,
    /// Earlier terms are in `out` already.
    pub adds: bool,
    /// The rows, the terms and the columns.
    pub sizes: [usize; 3],
}

impl Block {
    /// Only the part with the last terms finishes its elements.
    #[inline(always)]
    pub fn part(&self, rows: Range<usize>, terms: Range<usize>, columns: Range<usize>) -> Self {
        let is_last = terms.end == self.sizes[1];
        let corner = |matrix: Matrix| matrix.from(rows.start, columns.start);
        Self {
            out: corner(self.out),
            left: self.left.from(rows.start, terms.start),
            right: self.right.from(terms.start, columns.start),
            bias: self.bias.filter(|_| is_last).map(corner),
            gate: self.gate.filter(|_| is_last).map(corner),
            rectify: self.rectify && is_last,
            adds: terms.start > 0,
            sizes: [rows.len(), terms.len(), columns.len()],
        }
    }

    #[inline(always)]
    pub unsafe fn store(&self, row: usize, column: usize, mut sum: f32) {
        unsafe {
            if self.adds {
                sum += *self.out.at(row, column);
            }
            if let Some(bias) = self.bias {
                sum += *bias.at(row, column);
            }
            let is_closed = self.gate.is_some_and(|gate| *gate.at(row, column) <= 0.);
            *self.out.at(row, column) = if is_closed | (self.rectify & (sum < 0.)) { 0. } else { sum };
        }
    }
}

/// The most vectors in a row of a tile: its sums take three quarters of the registers.
const fn vectors<S: Simd>() -> usize {
    if S::REGISTER_COUNT >= 32 { 4 } else { 2 }
}

#[inline(always)]
pub(super) unsafe fn run<S: Simd>(simd: S, whole: &Block, scratch: *mut f32, packs_left: bool) {
    let (lanes, [m, k, n]) = (S::F32_LANES, whole.sizes);
    let widest = vectors::<S>() * lanes;
    for term in (0..k.max(1)).step_by(DEPTH) {
        for top in (0..m).step_by(HEIGHT) {
            let (rows, terms) = (top..m.min(top + HEIGHT), term..k.min(term + DEPTH));
            let (height, depth) = (rows.len(), terms.len());
            // The rows of the first tile, and the distance to those of the next.
            let (mut left, mut apart) = (whole.left.from(top, term), ROWS * whole.left.row);
            if packs_left {
                let packed = unsafe { scratch.add(DEPTH * WIDEST) };
                unsafe { pack_rows(packed, left, height, depth) };
                (left, apart) = (Matrix { start: packed, row: 1, column: ROWS }, ROWS * depth);
            }
            for column in (0..n).step_by(widest) {
                let mut block =
                    Block { left, ..whole.part(rows.clone(), terms.clone(), column..n.min(column + widest)) };
                let (panel, width) = (block.right, block.sizes[2]);
                let padded = width.next_multiple_of(lanes);
                // Rows that lie far apart would evict each other.
                if panel.column != 1 || width != padded || (height > 2 * ROWS && panel.row * depth > 8192) {
                    unsafe { pack_panel::<S>(scratch, panel, depth, width, padded) };
                    block.right = Matrix { start: scratch, row: padded, column: 1 };
                }
                macro_rules! tiles {
                    ($rows:expr, $first:expr, $count:expr) => {{
                        let (block, first, count) = (&block, $first, $count);
                        match (padded / lanes, left.row == 1) {
                            (1, _) => Tiles::<$rows, 1, false> { block, apart, first, count }.run(simd),
                            (2, true) => Tiles::<$rows, 2, true> { block, apart, first, count }.run(simd),
                            (2, false) => Tiles::<$rows, 2, false> { block, apart, first, count }.run(simd),
                            _ if const { vectors::<S>() == 2 } => unreachable!(),
                            (3, _) => Tiles::<$rows, 3, false> { block, apart, first, count }.run(simd),
                            (_, true) => Tiles::<$rows, 4, true> { block, apart, first, count }.run(simd),
                            (_, false) => Tiles::<$rows, 4, false> { block, apart, first, count }.run(simd),
                        }
                    }};
                }
                let full = height / ROWS;
                tiles!(ROWS, 0, full);
                match height % ROWS {
                    0 => {}
                    1 => tiles!(1, full, 1),
                    2 => tiles!(2, full, 1),
                    3 => tiles!(3, full, 1),
                    4 => tiles!(4, full, 1),
                    _ => tiles!(5, full, 1),
                }
            }
        }
    }
}

/// Copies `[height, depth]` of `from` so that the elements of each tile's rows are in the order of their use.
#[inline(always)]
unsafe fn pack_rows(to: *mut f32, from: Matrix, height: usize, depth: usize) {
    let whole = if from.row == 1 { height - height % ROWS } else { 0 };
    // Eight terms at a time, so that each line is written whole.
    for first in (0..depth).step_by(8) {
        let terms = first..depth.min(first + 8);
        unsafe {
            for row in (0..whole).step_by(ROWS) {
                for term in terms.clone() {
                    to.add(row * depth + term * ROWS)
                        .copy_from_nonoverlapping(from.at(0, term).add(row), ROWS);
                }
            }
            for row in whole..height {
                for term in terms.clone() {
                    *to.add((row - row % ROWS) * depth + term * ROWS + row % ROWS) = *from.at(row, term);
                }
            }
        }
    }
}

/// Copies `[depth, width]` of `from` into contiguous rows of `padded` elements.
#[inline(always)]
unsafe fn pack_panel<S: Simd>(to: *mut f32, from: Matrix, depth: usize, width: usize, padded: usize) {
    unsafe {
        if width < padded {
            to.write_bytes(0, depth * padded);
        }
        let (mut terms, columns) = (0, width - width % 4);
        if from.column == 1 {
            terms = depth;
            for term in 0..depth {
                if width == vectors::<S>() * S::F32_LANES {
                    to.add(term * width)
                        .copy_from_nonoverlapping(from.at(term, 0), vectors::<S>() * S::F32_LANES);
                    continue;
                }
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

/// `count` tiles of `M` rows and `V` vectors, one below the other, from tile number `first` of a block whose
/// right matrix has rows of whole vectors. `ADJACENT`: the left matrix has a row stride of one.
struct Tiles<'a, const M: usize, const V: usize, const ADJACENT: bool> {
    block: &'a Block,
    apart: usize,
    first: usize,
    count: usize,
}

impl<const M: usize, const V: usize, const ADJACENT: bool> Tiles<'_, M, V, ADJACENT> {
    /// In a function of its own, so that the loop has all the registers.
    #[inline(never)]
    fn run<S: Simd>(self, simd: S) {
        simd.vectorize(self);
    }
}

impl<const M: usize, const V: usize, const ADJACENT: bool> WithSimd for Tiles<'_, M, V, ADJACENT> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) {
        let block = self.block;
        let (left, right, [_, depth, width]) = (block.left, block.right, block.sizes);
        let is_whole =
            width == V * S::F32_LANES && block.out.column == 1 && block.bias.is_none_or(|bias| bias.row == 0);
        let zero = simd.splat_f32s(0.);
        for tile in self.first..self.first + self.count {
            let (top, start) = (tile * ROWS, left.start.wrapping_add(tile * self.apart));
            let mut rows: [*mut f32; M] =
                std::array::from_fn(|row| start.wrapping_add(row * if ADJACENT { 1 } else { left.row }));
            if !ADJACENT {
                // Otherwise the compiler finds each row from the last, in a chain as long as the whole step.
                rows = std::hint::black_box(rows);
            }
            if depth >= 32 {
                for row in top..top + M {
                    prefetch(block.out.at(row, 0));
                    block.gate.inspect(|gate| prefetch(gate.at(row, 0)));
                }
            }
            let mut sums = [[zero; V]; M];
            let (mut offset, mut panel) = (0, right.start);
            // SAFETY: only `run` makes tiles, from a block whose matrices are valid.
            unsafe {
                for _ in 0..depth {
                    let b = panel.cast::<[S::f32s; V]>().read_unaligned();
                    for row in 0..M {
                        let a = simd.splat_f32s(*rows[row].add(offset));
                        for vector in 0..V {
                            sums[row][vector] = simd.mul_add_e_f32s(a, b[vector], sums[row][vector]);
                        }
                    }
                    (offset, panel) = (offset + left.column, panel.wrapping_add(right.row));
                }
                if !is_whole {
                    // Through memory, so that no register needs an index.
                    store_each(block, top, &{ sums });
                    continue;
                }
                macro_rules! each {
                    (|$sum:ident, $other:ident| $matrix:expr => $value:expr) => {
                        let (corner, stride) = ($matrix.at(top, 0), $matrix.row);
                        for row in 0..M {
                            for vector in 0..V {
                                let $other = corner.add(row * stride).cast::<S::f32s>().add(vector);
                                let $sum = sums[row][vector];
                                sums[row][vector] = $value;
                            }
                        }
                    };
                }
                if block.adds {
                    each!(|sum, earlier| block.out => simd.add_f32s(sum, earlier.read_unaligned()));
                }
                if let Some(bias) = block.bias {
                    each!(|sum, bias| Matrix { row: 0, ..bias } => simd.add_f32s(sum, bias.read_unaligned()));
                }
                if block.rectify {
                    each!(|sum, _out| block.out => simd.select_f32s(simd.less_than_f32s(sum, zero), zero, sum));
                }
                if let Some(gate) = block.gate {
                    each!(|sum, gate| gate => simd.select_f32s(simd.less_than_or_equal_f32s(gate.read_unaligned(), zero), zero, sum));
                }
                each!(|sum, out| block.out => { out.write_unaligned(sum); sum });
            }
        }
    }
}

#[inline(never)]
unsafe fn store_each<T>(block: &Block, top: usize, rows: &[T]) {
    let is_plain = !(block.adds || block.rectify) && block.bias.is_none() && block.gate.is_none();
    for (row, sums) in (top..).zip(rows) {
        for column in 0..block.sizes[2] {
            unsafe {
                let sum = *std::ptr::from_ref(sums).cast::<f32>().add(column);
                if is_plain { *block.out.at(row, column) = sum } else { block.store(row, column, sum) }
            }
        }
    }
}
