//! Folding a bias, a rectifier and a rectifier's gradient into the product that they follow, where they cost
//! nothing: the result is still in registers, and is written once.

use crate::access::Access;
use crate::simplify::Numbered;
use crate::tape::{DType, Finish, Instruction, MapOp, Operand, Role, Tape, View};

const ZERO: Operand = Operand::Float(0);

pub(crate) fn fold(tape: &Tape, instructions: Vec<Numbered>) -> Vec<Numbered> {
    let mut uses =
        Uses { readers: vec![Vec::new(); tape.buffers.len()], writers: vec![Vec::new(); tape.buffers.len()] };
    let mut barriers = Vec::new();
    for (place, (_, instruction)) in instructions.iter().enumerate() {
        instruction.reads().into_iter().for_each(|buffer| uses.readers[buffer].push(place));
        instruction.writes().into_iter().for_each(|buffer| uses.writers[buffer].push(place));
        barriers.extend(instruction.is_barrier().then_some(place));
    }
    let mut folder =
        Folder { tape, uses, barriers, instructions: instructions.into_iter().map(Some).collect() };
    for place in 0..folder.instructions.len() {
        while folder.fold_next(place).is_some() {}
    }
    folder.instructions.into_iter().flatten().collect()
}

/// For each buffer, the places of the instructions that read it and that write it, as they were before any
/// folding.
struct Uses {
    readers: Vec<Vec<usize>>,
    writers: Vec<Vec<usize>>,
}

struct Folder<'a> {
    tape: &'a Tape,
    uses: Uses,
    barriers: Vec<usize>,
    instructions: Vec<Option<Numbered>>,
}

fn is_floats(view: &View) -> bool {
    view.dtype == DType::Float32 && Access::of(view).is_dense()
}

impl Folder<'_> {
    /// The only instruction that reads `value`, if `value` is a temporary that one instruction writes.
    fn sole_reader(&self, value: &View) -> Option<usize> {
        let is_temporary = self.tape.buffers[value.buffer].role == Role::Temporary;
        match (&self.uses.readers[value.buffer][..], &self.uses.writers[value.buffer][..]) {
            (&[reader], &[writer]) if is_temporary && writer < reader => Some(reader),
            _ => None,
        }
    }

    fn map_at(&self, place: usize) -> Option<(MapOp, &View, &[Operand])> {
        match &self.instructions[place] {
            Some((_, Instruction::Map { op, out, inputs })) => Some((*op, out, inputs)),
            _ => None,
        }
    }

    /// Whether `view` holds the same from place `from` to place `to`.
    fn is_steady(&self, view: &View, from: usize, to: usize) -> bool {
        !self.uses.writers[view.buffer].iter().chain(&self.barriers).any(|place| (from..=to).contains(place))
    }

    /// If the instruction at `place` is a product, takes the one that follows from it into it.
    fn fold_next(&mut self, place: usize) -> Option<()> {
        let Some((_, Instruction::Product { out, finish, .. })) = &self.instructions[place] else {
            return None;
        };
        let reader = self.sole_reader(out).filter(|_| finish.gate.is_none())?;
        let (op, result, inputs) = self.map_at(reader)?;
        // The result is now written earlier, so nothing else may write it, or read it until then.
        let is_own = self.tape.buffers[result.buffer].role != Role::Shared
            && self.uses.writers[result.buffer] == [reader]
            && self.uses.readers[result.buffer].iter().all(|&later| later > reader);
        let is_product = |view: &View| Access::of(view) == Access::of(out);
        let (mut finish, mut spent) = (finish.clone(), None);
        match (op, inputs) {
            _ if !(is_own && is_floats(result)) => return None,
            (MapOp::Add, [Operand::View(value), Operand::View(bias)]) if finish == Finish::default() => {
                let row = View { shape: vec![out.shape[2]], strides: vec![1], ..bias.clone() };
                let rows = View { shape: out.shape.clone(), strides: vec![0, 0, 1], ..bias.clone() };
                let fits = is_product(value) && is_floats(&row) && Access::of(bias) == Access::of(&rows);
                finish.bias = Some((fits && self.is_steady(bias, place, reader)).then_some(row)?);
            }
            (MapOp::Max, [Operand::View(value), ZERO]) if is_product(value) => finish.rectify = true,
            (MapOp::Where, [Operand::View(closed), ZERO, Operand::View(value)]) if is_product(value) => {
                let &[test] = &self.uses.writers[closed.buffer][..] else { return None };
                let (MapOp::Le, flags, [Operand::View(gate), ZERO]) = self.map_at(test)? else { return None };
                let fits =
                    test < reader && Access::of(flags) == Access::of(closed) && Access::of(flags).is_dense();
                let is_ready = is_floats(gate) && self.is_steady(gate, place.min(test), reader);
                finish.gate = Some((fits && is_ready).then(|| gate.clone())?);
                spent = self.sole_reader(flags).map(|_| test);
            }
            _ => return None,
        }
        let moved = View { buffer: result.buffer, offset: result.offset, ..out.clone() };
        self.instructions[reader] = None;
        if let Some(test) = spent {
            self.instructions[test] = None;
        }
        if let Some((_, Instruction::Product { out, finish: old, .. })) = &mut self.instructions[place] {
            (*out, *old) = (moved, finish);
        }
        Some(())
    }
}
