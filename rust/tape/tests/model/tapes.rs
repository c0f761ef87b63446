//! Writing valid tapes, and spoiling them.

use rlrs_tape::DType::{Bool, Float32, Int64};
use rlrs_tape::{Buffer, DType, Finish, Instruction, MapOp, Operand, ReduceOp, Role, View};
use strum::VariantArray;

use super::Case;
use super::interpreter::{Number, store};

const ZERO: Operand = Operand::Float(0);

/// Each byte makes one choice. When they run out, every choice is the first.
pub struct Choices<'a>(pub &'a [u8]);

impl Choices<'_> {
    pub fn below(&mut self, bound: usize) -> usize {
        self.0.split_off_first().map_or(0, |&byte| usize::from(byte) % bound)
    }

    pub fn pick<T: Clone>(&mut self, options: &[T]) -> T {
        options[self.below(options.len())].clone()
    }

    pub fn one_in(&mut self, count: usize) -> bool {
        self.below(count) == count - 1
    }
}

/// Every buffer is written whole before it is read, so that nothing depends on what the arena held.
pub struct Writer<'a> {
    pub choices: Choices<'a>,
    pub case: Case,
    /// Few, so that instructions meet in one kernel.
    shapes: Vec<Vec<usize>>,
    /// What has been read or written so far.
    known: Vec<View>,
}

fn contiguous(shape: &[usize]) -> Vec<usize> {
    (0..shape.len()).map(|dim| shape[dim + 1..].iter().product()).collect()
}

fn span(view: &View) -> usize {
    let last: usize =
        view.shape.iter().zip(&view.strides).map(|(size, stride)| size.saturating_sub(1) * stride).sum();
    if view.shape.contains(&0) { 0 } else { last + 1 }
}

impl<'a> Writer<'a> {
    pub fn new(bytes: &'a [u8]) -> Self {
        Self { choices: Choices(bytes), case: Case::default(), shapes: Vec::new(), known: Vec::new() }
    }

    /// Any mixture of instructions on small arrays.
    pub fn mixture(&mut self) {
        for _ in 0..2 {
            let sizes: &[usize] =
                self.choices.pick(&[&[2, 3, 1, 4, 5][..], &[2, 0, 1, 8], &[32, 2, 17, 65, 16]]);
            let rank = self.choices.pick(&[2, 2, 1, 0, 3]).min(if sizes[0] > 9 { 2 } else { 3 });
            let shape = (0..rank).map(|_| self.choices.pick(sizes)).collect();
            self.shapes.push(shape);
        }
        self.input(Float32, &self.shapes[0].clone());
        for _ in 0..=self.choices.below(24) {
            let (shape, dtype) = (self.choices.pick(&self.shapes), self.dtype());
            match self.choices.below(20) {
                0..=9 => self.map(&shape),
                10 | 11 => self.reduce(dtype, &shape),
                12 | 13 => {
                    let [batch, m, n] =
                        [3, 2, 1].map(|back| shape.len().checked_sub(back).map_or(1, |dim| shape[dim]));
                    let k = self.choices.pick(&[n, 3, 0, 1, 19]);
                    self.product([batch, m, k, n]);
                }
                14 => self.index(dtype, &shape),
                15 => self.scan(&shape),
                16 => self.check(&shape),
                17 => self.call(dtype, &shape),
                _ => self.repeat(),
            }
        }
    }

    fn dtype(&mut self) -> DType {
        self.choices.pick(&[Float32, Float32, Float32, Int64, Bool])
    }

    fn buffer(&mut self, dtype: DType, count: usize, role: Role) -> usize {
        let (buffer, case) = (self.case.dtypes.len(), &mut self.case);
        case.tape.buffers.push(Buffer { bytes: count * dtype.size(), role });
        case.dtypes.push(dtype);
        case.memory.push(vec![0x55; count * dtype.size()]);
        buffer
    }

    /// A new shared buffer of small whole numbers, in any layout that does not repeat an element.
    fn input(&mut self, dtype: DType, shape: &[usize]) -> View {
        let (mut order, mut strides): (Vec<_>, _) = ((0..shape.len()).rev().collect(), vec![0; shape.len()]);
        if self.choices.one_in(3) && !order.is_empty() {
            order.swap(0, self.choices.below(shape.len()));
        }
        let mut stride = self.choices.pick(&[1, 1, 1, 1, 1, 2]);
        for dim in order {
            strides[dim] = stride;
            stride = stride * shape[dim] + self.choices.pick(&[0, 0, 0, 1]);
        }
        let offset = self.choices.pick(&[0, 0, 3]);
        let mut view = View { buffer: 0, dtype, offset, shape: shape.to_vec(), strides };
        let count = offset + span(&view);
        view.buffer = self.buffer(dtype, count, Role::Shared);
        let (mut state, is_odd) =
            (self.choices.below(256) as u64, dtype == Float32 && self.choices.one_in(12));
        for place in 0..count {
            state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
            let value = match (state >> 40) % 61 {
                odd @ 0..3 if is_odd => [f32::NAN, f32::INFINITY, f32::NEG_INFINITY][odd as usize],
                other if dtype == Bool => (other % 2) as f32,
                other => (other % 5) as f32 - 2.,
            };
            store(&mut self.case.memory, &view, place, Number::Float(value));
        }
        self.known.push(view.clone());
        view
    }

    /// Something to read: a recent value, any view of an earlier buffer, or a new input.
    fn source(&mut self, dtype: DType, shape: &[usize]) -> View {
        let same = self.known.iter().rev().filter(|view| view.dtype == dtype && view.shape == shape);
        let recent: Vec<_> = same.take(4).cloned().collect();
        let mode = self.choices.below(8);
        if mode < 5 && !recent.is_empty() {
            return self.choices.pick(&recent);
        }
        let mut strides = contiguous(shape);
        match self.choices.below(4) {
            0 => {
                strides =
                    contiguous(&shape.iter().rev().copied().collect::<Vec<_>>()).into_iter().rev().collect()
            }
            1 => strides.iter_mut().for_each(|stride| *stride = self.choices.pick(&[0, 1, *stride])),
            _ => {}
        }
        let mut view =
            View { buffer: 0, dtype, offset: self.choices.pick(&[0, 0, 1]), shape: shape.to_vec(), strides };
        let fits = |&buffer: &usize| {
            self.case.dtypes[buffer] == dtype
                && self.case.memory[buffer].len() / dtype.size() >= view.offset + span(&view)
        };
        let buffers: Vec<_> = self.known.iter().rev().map(|view| view.buffer).filter(fits).collect();
        if mode == 7 || buffers.is_empty() {
            return self.input(dtype, shape);
        }
        view.buffer = self.choices.pick(&buffers);
        view
    }

    fn fresh(&mut self, dtype: DType, shape: &[usize]) -> View {
        let role = self.choices.pick(&[
            Role::Result,
            Role::Temporary,
            Role::Temporary,
            Role::Temporary,
            Role::Shared,
        ]);
        let buffer = self.buffer(dtype, shape.iter().product(), role);
        View { buffer, dtype, offset: 0, shape: shape.to_vec(), strides: contiguous(shape) }
    }

    fn push(&mut self, instruction: Instruction, out: View) -> View {
        self.case.tape.instructions.push(instruction);
        self.known.push(out.clone());
        out
    }

    fn computed(&mut self, op: MapOp, dtype: DType, shape: &[usize], inputs: Vec<Operand>) -> View {
        let out = self.fresh(dtype, shape);
        self.push(Instruction::Map { op, out: out.clone(), inputs }, out)
    }

    /// Has the owner look at every buffer that nothing reads.
    pub fn finish(mut self) -> Case {
        let mut is_read = vec![false; self.case.dtypes.len()];
        for instruction in &mut self.case.tape.instructions {
            views(instruction).into_iter().skip(1).for_each(|view| is_read[view.buffer] = true);
        }
        for (buffer, is_read) in self.case.tape.buffers.iter_mut().zip(is_read) {
            if buffer.role == Role::Temporary && !is_read && !self.choices.one_in(4) {
                buffer.role = Role::Result;
            }
        }
        self.case
    }

    pub fn map(&mut self, shape: &[usize]) {
        use MapOp::*;
        let ints = self.choices.one_in(4);
        let mut ops = vec![Add, Sub, Mul, Copy, Neg, Abs, Max, Min, Eq, Ne, Lt, Le, Where];
        ops.extend(if ints { &[Remainder][..] } else { &[MulAdd, Floor, Trunc, Round, Sqrt, Div] });
        let op = self.choices.pick(&ops);
        let mut operand = |is_int: bool| match (self.choices.below(6), is_int) {
            (5, true) => Operand::Int(self.choices.pick(&[2, 0, -3, -1, i64::MIN])),
            (5, false) => Operand::Float(self.choices.pick(&[2f32, 0., -1., 0.5]).to_bits()),
            (_, true) => Operand::View(self.source(Int64, shape)),
            (other, false) => Operand::View(self.source(if other == 4 { Bool } else { Float32 }, shape)),
        };
        let inputs = match op {
            Copy | Neg | Abs | Floor | Trunc | Round | Sqrt => vec![operand(ints)],
            Div => vec![operand(false), Operand::Float(2f32.to_bits())],
            MulAdd | Where => vec![operand(false), operand(ints), operand(ints)],
            _ => vec![operand(ints), operand(ints)],
        };
        let dtype = match op {
            Copy => self.dtype(),
            Eq | Ne | Lt | Le => self.choices.pick(&[Bool, Bool, Float32]),
            _ if ints => Int64,
            _ => self.choices.pick(&[Float32, Float32, Float32, Float32, Bool]),
        };
        if self.choices.one_in(3) {
            // In place, unless positions would affect each other.
            let out = self.source(dtype, shape);
            let meets = |input: &Operand| match input {
                Operand::View(view) => view.buffer == out.buffer && *view != out,
                _ => false,
            };
            if (out.strides == contiguous(shape) || self.known.contains(&out)) && !inputs.iter().any(meets) {
                self.push(Instruction::Map { op, out: out.clone(), inputs }, out);
                return;
            }
        }
        self.computed(op, dtype, shape, inputs);
    }

    pub fn reduce(&mut self, dtype: DType, shape: &[usize]) {
        let op = if shape.contains(&0) { ReduceOp::Sum } else { self.choices.pick(ReduceOp::VARIANTS) };
        let dtype = if (op, dtype) == (ReduceOp::Sum, Bool) { Int64 } else { dtype };
        let (input, kept) = (self.source(dtype, shape), self.choices.below(shape.len() + 1));
        let finds = matches!(op, ReduceOp::Argmax | ReduceOp::Argmin);
        let out = self.fresh(if finds { Int64 } else { dtype }, &shape[..kept]);
        self.push(Instruction::Reduce { op, out: out.clone(), input }, out);
    }

    /// With its own finish, or followed by the instructions that the planner makes one of.
    pub fn product(&mut self, [batch, m, k, n]: [usize; 4]) {
        let (left, right) = (self.source(Float32, &[batch, m, k]), self.source(Float32, &[batch, k, n]));
        let shape = [batch, m, n];
        let mut dense = |shape: &[usize]| {
            let source = Operand::View(self.source(Float32, shape));
            self.computed(MapOp::Copy, Float32, shape, vec![source])
        };
        let (bias, gate) = (dense(&[n]), dense(&shape));
        let mut finish = Finish::default();
        if self.choices.one_in(2) {
            finish.bias = self.choices.one_in(2).then(|| bias.clone());
            finish.gate = self.choices.one_in(2).then(|| gate.clone());
            finish.rectify = self.choices.one_in(2);
        }
        let out = self.fresh(Float32, &shape);
        let mut value = self.push(Instruction::Product { out: out.clone(), left, right, finish }, out);
        for _ in 0..self.choices.below(4) {
            let last = Operand::View(value);
            let (op, inputs) = match self.choices.below(3) {
                0 => {
                    let rows = View { shape: shape.to_vec(), strides: vec![0, 0, 1], ..bias.clone() };
                    (MapOp::Add, vec![last, Operand::View(rows)])
                }
                1 => (MapOp::Max, vec![last, ZERO]),
                _ => {
                    let closed =
                        self.computed(MapOp::Le, Bool, &shape, vec![Operand::View(gate.clone()), ZERO]);
                    (MapOp::Where, vec![Operand::View(closed), ZERO, last])
                }
            };
            match self.choices.below(12) {
                9 => self.map(&shape),
                change @ (10 | 11) => {
                    let out = [&bias, &gate][change - 10].clone();
                    let inputs = vec![Operand::View(out.clone())];
                    self.push(Instruction::Map { op: MapOp::Neg, out: out.clone(), inputs }, out);
                }
                _ => {}
            }
            value = self.computed(op, Float32, &shape, inputs);
        }
    }

    fn index(&mut self, dtype: DType, shape: &[usize]) {
        let len = self.choices.pick(&[3, 1, 5]);
        let (mut index, rows) = (self.source(Int64, shape), [shape, &[len]].concat());
        if !self.choices.one_in(8) {
            index = self.computed(
                MapOp::Remainder,
                Int64,
                shape,
                vec![Operand::View(index), Operand::Int(len as i64)],
            );
        }
        let table = self.source(dtype, &rows);
        if self.choices.one_in(2) {
            let out = self.fresh(dtype, shape);
            self.push(Instruction::Gather { out: out.clone(), source: table, index }, out);
            return;
        }
        let (source, add) = (self.source(dtype, shape), self.choices.one_in(2));
        if ![source.buffer, index.buffer].contains(&table.buffer) {
            self.case.tape.instructions.push(Instruction::Scatter { out: table, source, index, add });
        }
    }

    fn scan(&mut self, shape: &[usize]) {
        let dtype = self.choices.pick(&[Float32, Int64]);
        if !shape.is_empty() {
            let [a, b, ends] = [dtype, dtype, Bool].map(|dtype| self.source(dtype, shape));
            let (out, forward) = (self.fresh(dtype, shape), self.choices.one_in(2));
            self.push(Instruction::Scan { out: out.clone(), a, b, ends, forward }, out);
        }
    }

    fn check(&mut self, shape: &[usize]) {
        let bound = Operand::Float(self.choices.pick(&[1e9f32, 1e9, 3., 0.]).to_bits());
        let inputs = vec![Operand::View(self.source(Float32, shape)), bound];
        let input = self.computed(MapOp::Le, Bool, shape, inputs);
        self.case.tape.instructions.push(Instruction::Check { input });
    }

    fn call(&mut self, dtype: DType, shape: &[usize]) {
        let (input, pure) = (self.source(dtype, shape), self.choices.one_in(2));
        let out = if pure || self.choices.one_in(2) { self.fresh(dtype, shape) } else { input.clone() };
        let (reads, writes) = (vec![input.buffer], vec![out.buffer]);
        let function = 3 * self.choices.below(2) + dtype as usize;
        self.case.tape.instructions.push(Instruction::Call { function, reads, writes, pure });
        self.known.extend((out != input).then_some(out));
    }

    /// An earlier instruction again, into a new buffer.
    fn repeat(&mut self) {
        if self.case.tape.instructions.is_empty() {
            return;
        }
        let mut again = self.choices.pick(&self.case.tape.instructions);
        let out = match &mut again {
            Instruction::Scatter { .. } | Instruction::Check { .. } => {
                return self.case.tape.instructions.push(again);
            }
            Instruction::Call { writes, .. } => {
                let old = super::whole(&self.case, writes[0]);
                let out = self.fresh(old.dtype, &old.shape);
                writes[0] = out.buffer;
                out
            }
            other => {
                let out = views(other).swap_remove(0);
                *out = self.fresh(out.dtype, &out.shape);
                out.clone()
            }
        };
        self.push(again, out);
    }
}

/// The output comes first.
pub fn views(instruction: &mut Instruction) -> Vec<&mut View> {
    match instruction {
        Instruction::Map { out, inputs, .. } => {
            let inputs = inputs
                .iter_mut()
                .filter_map(|each| if let Operand::View(view) = each { Some(view) } else { None });
            [out].into_iter().chain(inputs).collect()
        }
        Instruction::Reduce { out, input, .. } => vec![out, input],
        Instruction::Product { out, left, right, finish } => {
            [out, left, right].into_iter().chain(&mut finish.bias).chain(&mut finish.gate).collect()
        }
        Instruction::Gather { out, source, index } | Instruction::Scatter { out, source, index, .. } => {
            vec![out, source, index]
        }
        Instruction::Scan { out, a, b, ends, .. } => vec![out, a, b, ends],
        Instruction::Check { input } => vec![input],
        Instruction::Call { .. } => vec![],
    }
}

/// Changes a few numbers in the tape, by a little or to an extreme.
pub fn spoil(case: &mut Case, choices: &mut Choices) {
    let other = |old: usize, choices: &mut Choices| {
        let near = [old.wrapping_add(1), old.wrapping_sub(1), old.wrapping_mul(2), 0, 1, 7];
        let far = [1 << 20, 1 << 32, (1 << 40) - 1, 1 << 40, 1 << 62, 1 << 63, usize::MAX];
        if choices.one_in(2) { choices.pick(&far) } else { choices.pick(&near) }
    };
    for _ in 0..=choices.below(3) {
        let Some(last) = case.tape.instructions.len().checked_sub(1) else { return };
        let (place, change) = (choices.below(last + 1), choices.below(11));
        match (&mut case.tape.instructions[place], change) {
            (_, 0) => case.tape.instructions.swap(place, choices.below(last + 1)),
            (_, 1) => {
                let buffer = choices.below(case.memory.len());
                let bytes = case.memory[buffer].len().saturating_sub(choices.pick(&[1, 4, 64]));
                case.memory[buffer].truncate(bytes);
                case.tape.buffers[buffer].bytes = if choices.one_in(8) { usize::MAX } else { bytes };
            }
            (Instruction::Call { reads, .. }, _) => reads[0] = other(reads[0], choices),
            (Instruction::Map { op, .. }, 2) => *op = choices.pick(MapOp::VARIANTS),
            (Instruction::Reduce { op, .. }, 2) => *op = choices.pick(ReduceOp::VARIANTS),
            (instruction, 3 | 4) => {
                // In every view alike, so that the shapes still agree.
                let mut views = views(instruction);
                let old = views[0].shape.get(choices.below(3)).copied().unwrap_or(0);
                let (new, stands) = (other(old, choices), choices.one_in(2));
                for view in &mut views {
                    for (size, stride) in
                        view.shape.iter_mut().zip(&mut view.strides).filter(|(size, _)| **size == old)
                    {
                        (*size, *stride) = (new, if stands { 0 } else { *stride });
                    }
                }
            }
            (instruction, _) => {
                let mut views = views(instruction);
                let view = views.swap_remove(choices.below(views.len()));
                let dim = choices.below(view.shape.len().min(view.strides.len()).max(1));
                match (change, view.shape.get_mut(dim), view.strides.get_mut(dim)) {
                    (5, ..) => view.buffer = other(view.buffer, choices),
                    (6, ..) => view.dtype = choices.pick(DType::VARIANTS),
                    (7, Some(size), _) => *size = other(*size, choices),
                    (8 | 9, _, Some(stride)) => *stride = other(*stride, choices),
                    (2, ..) => _ = view.strides.pop(),
                    _ => view.offset = other(view.offset, choices),
                }
            }
        }
    }
}
