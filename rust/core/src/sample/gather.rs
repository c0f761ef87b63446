//! Copying rows of a fixed table into one array for each field.

use super::request::Destination;
use super::steps::{After, Context, Steps, Walk};
use crate::buffer::afford;
use crate::error::{Result, refuse};
use crate::row::{Array, DType, Kind, Number, Path, Value};
use crate::table::Field;
use crate::table::packed::Unpacker;
use crate::table::ring::{Pick, Ring};

/// The bytes of the next row's field that are fetched while a wide field is copied.
const PREFETCHED: usize = 8192;
const STEPS_KEY: &str = "steps_to_next_obs";

#[derive(Clone, Copy, PartialEq)]
enum Source {
    /// The sampled row.
    Own,
    /// The last row of its window.
    Last,
    /// The discounted sum over its window.
    Return,
}

struct Output<'a, 'out> {
    field: &'a Field,
    source: Source,
    /// The frames in its stack, or one, and the field that the earlier ones come from.
    frames: usize,
    history: &'a Field,
    array: Array<'out>,
}

pub(super) struct Gather<'a, 'out> {
    ring: Ring<'a>,
    steps: &'a Steps,
    batch_dims: usize,
    /// One for each field, None for those not asked for.
    outputs: Vec<Option<Output<'a, 'out>>>,
    /// With `n_step`, each row's window length.
    window_lengths: Option<Array<'out>>,
    context: Context,
    unpacker: Unpacker,
}

impl<'a, 'out> Gather<'a, 'out> {
    pub fn new(
        ring: Ring<'a>,
        steps: &'a Steps,
        batch: &[usize],
        into: Option<Destination<'out>>,
        only: Option<&Path>,
    ) -> Result<Self> {
        let fields = &ring.layout.fields;
        let mut lender = into.map(Destination::lender).transpose()?;
        let mut allocate = |path: &Path, dtype, shape| match &mut lender {
            Some(lend) => lend(path, dtype, shape),
            None => Array::new(dtype, shape),
        };
        let mut gather = Self {
            ring,
            steps,
            batch_dims: batch.len(),
            outputs: Vec::with_capacity(fields.len()),
            window_lengths: None,
            context: Context::default(),
            unpacker: Unpacker::default(),
        };
        // A long read of interleaved streams comes back to each one's key frame.
        gather.unpacker.widen(batch.iter().product::<usize>() / 16);
        let stacks = steps.frame_stack.listed();
        let mut stacked = vec![false; stacks.len()];
        let mut lengths_shape = None;
        for field in fields {
            if only.is_some_and(|only| !field.path.0.starts_with(&only.0)) {
                gather.outputs.push(None);
                continue;
            }
            let (mut source, mut dtype, mut stack, mut history) = (Source::Own, field.dtype, None, field);
            if !steps.is_plain() || field.follows.is_some() {
                let own = &field.path.0[usize::from(field.path.is_next())..];
                source = if field.path.is_next() { Source::Last } else { Source::Own };
                if let Some(position) = steps.frame_stack.covering(own) {
                    stacked[position] = true;
                    let found = ring.body.schema.positions.get(own).map(|&position| &fields[position]);
                    let Some(found) =
                        found.filter(|other| (other.dtype, &other.shape) == (dtype, &field.shape))
                    else {
                        refuse!(
                            "frame_stack needs {} to have the dtype and shape of {}.",
                            field.path,
                            Path(own.to_vec())
                        );
                    };
                    (stack, history) = (Some(stacks[position].1), found);
                } else if steps.n_step.is_some() && field.path.is_next() && field.path.has("reward") {
                    if !matches!(dtype.decode(&[0; 32]), Some(Number::Int(_) | Number::Real(_))) {
                        refuse!("n_step cannot add up rewards of type {}.", dtype.name());
                    }
                    let float = matches!(dtype, DType::F16 | DType::BF16 | DType::F32 | DType::F64);
                    (source, dtype) = (Source::Return, if float { dtype } else { DType::F32 });
                    if field.path.0.len() == 2 {
                        lengths_shape = Some(&field.shape[..]);
                    }
                    lengths_shape.get_or_insert(&[1]);
                }
            }
            let shape = [batch, stack.as_slice(), &field.shape].concat();
            // The windows' lengths take the place of a stored field of their name.
            let array = match steps.n_step.is_some() && field.path.0.len() == 1 && field.path.has(STEPS_KEY) {
                true => Array::new(dtype, shape)?,
                false => allocate(&field.path, dtype, shape)?,
            };
            if field.packed || history.packed {
                // Enough for the next step of a slice to find its frames, and their key frames.
                gather
                    .unpacker
                    .widen(stack.unwrap_or(1) + 1 + steps.n_step.map_or(0, |(steps, _)| steps / 2).min(4));
            }
            gather.outputs.push(Some(Output { field, source, frames: stack.unwrap_or(1), history, array }));
        }
        if let Some(((key, _), _)) = stacks.iter().zip(stacked).find(|(_, stacked)| !stacked) {
            refuse!("frame_stack names {key}, which the rows lack, or have only under other stacked keys.");
        }
        if steps.n_step.is_some() {
            let Some(own) = lengths_shape else {
                refuse!("n_step needs (\"next\", \"reward\") in the rows.")
            };
            gather.window_lengths = Some(allocate(&steps_key(), DType::I64, [batch, own].concat())?);
        }
        Ok(gather)
    }

    /// Copies `rows` to the batch's positions from `start`. False if one changed meanwhile, or lacks a neighbour.
    #[inline]
    pub fn read(&mut self, start: usize, rows: &[Pick]) -> Result<bool> {
        let ring = self.ring;
        if !self.steps.is_plain() || ring.layout.has_arena() {
            let walk = Walk { ring, steps: self.steps, oldest: ring.window().start };
            for (position, &row) in (start..).zip(rows) {
                if !(walk.surround(row, &mut self.context) && self.read_transition(position)?) {
                    return Ok(false);
                }
            }
            return Ok(true);
        }
        for Output { field, array, .. } in self.outputs.iter_mut().flatten() {
            let into = &mut array.data[start * field.width..][..rows.len() * field.width];
            match field.width {
                0 => {}
                1 => copy_each::<1>(ring, field, rows, into),
                4 => copy_each::<4>(ring, field, rows, into),
                8 => copy_each::<8>(ring, field, rows, into),
                width if !field.is_column() => {
                    let (map, offset, stride) = (ring.map, field.offset, field.stride);
                    for (row, into) in rows.iter().zip(into.chunks_exact_mut(width)) {
                        map.read(offset + row.slot * stride, into);
                    }
                }
                width => {
                    for (index, (row, into)) in rows.iter().zip(into.chunks_exact_mut(width)).enumerate() {
                        if let Some(next) = rows.get(index + 1) {
                            ring.map.prefetch(field.at(next.slot), width.min(PREFETCHED));
                        }
                        ring.map.read(field.at(row.slot), into);
                    }
                }
            }
        }
        Ok(ring.is_intact(rows))
    }

    /// Copies the transition in `context`.
    fn read_transition(&mut self, position: usize) -> Result<bool> {
        let (ring, Context { rows, own, after }) = (self.ring, &self.context);
        let (window, last) = (&rows[*own..], rows.len() - 1);
        if let Some(lengths) = &mut self.window_lengths {
            let each: usize = lengths.shape[self.batch_dims..].iter().product();
            lengths.data.as_chunks_mut().0[position * each..][..each]
                .fill((window.len() as u64).to_le_bytes());
        }
        let (mut outcome, unpacker) = (Ok(()), &mut self.unpacker);
        for Output { field, source, frames, history, array } in self.outputs.iter_mut().flatten() {
            if field.width == 0 {
                continue;
            }
            if *source == Source::Return {
                let (count, size) = (field.width / field.dtype.size(), array.dtype.size());
                let gamma = self.steps.n_step.map_or(1.0, |(_, gamma)| gamma);
                let mut unpacked = Vec::new();
                if field.packed {
                    afford(window.len(), field.width)?;
                    unpacked.resize(window.len() * field.width, 0);
                    for (row, into) in window.iter().zip(unpacked.chunks_exact_mut(field.width)) {
                        outcome = outcome.and(unpacker.read(ring, field, row.slot, into));
                    }
                }
                for element in 0..count {
                    let reward = |(step, row): (usize, &Pick)| {
                        let mut bytes = [0; 8];
                        let size = field.dtype.size();
                        match unpacked.get(step * field.width + element * size..).filter(|_| field.packed) {
                            Some(rest) => bytes[..size].copy_from_slice(&rest[..size]),
                            None => ring.map.read(field.at(row.slot) + element * size, &mut bytes[..size]),
                        }
                        field.dtype.decode(&bytes).and_then(Number::real).unwrap_or(f64::NAN)
                    };
                    let sum = window
                        .iter()
                        .enumerate()
                        .rev()
                        .map(reward)
                        .reduce(|later, reward| reward + gamma * later)
                        .unwrap_or(0.0);
                    let index = position * count + element;
                    let into = &mut array.data[index * size..][..size];
                    if array.dtype.encode(Number::Real(sum), true, into).is_none() {
                        array.dtype.encode(Number::Real(sum * f64::INFINITY), true, into);
                    }
                }
                continue;
            }
            let stack = &mut array.data[position * *frames * field.width..][..*frames * field.width];
            let (earlier, newest) = stack.split_at_mut((*frames - 1) * field.width);
            // A `next` stack ends one frame later than its row's own.
            let (row, end) = if *source == Source::Own { (rows[*own], *own) } else { (rows[last], last + 1) };
            let stacked = &rows[end + 1 - *frames..end];
            for (index, (frame, into)) in
                stacked.iter().zip(earlier.chunks_exact_mut(field.width)).enumerate()
            {
                let next = stacked.get(index + 1).unwrap_or(&row);
                if history.packed {
                    ring.prefetch_blob(ring.packed(next.slot, ring.pack_number(history)).value);
                    outcome = outcome.and(unpacker.read(ring, history, frame.slot, into));
                } else {
                    ring.map.prefetch(history.at(next.slot), field.width.min(PREFETCHED));
                    ring.map.read(history.at(frame.slot), into);
                }
            }
            match (field.follows, after) {
                _ if field.packed => outcome = outcome.and(unpacker.read(ring, field, row.slot, newest)),
                (Some(own), After::Row(next)) => ring.map.read(ring.layout.fields[own].at(next.slot), newest),
                (Some(_), After::Blob(blob)) => {
                    outcome = outcome.and(ring.read_blob(*blob, field.offset, newest))
                }
                _ => ring.map.read(field.at(row.slot), newest),
            }
        }
        let whole = ring.is_intact(rows)
            && match after {
                After::Nowhere => true,
                After::Row(next) => ring.is_intact(&[*next]),
                After::Blob(blob) => {
                    ring.needed_blob(rows[last].slot) == Some(*blob) && ring.is_intact(&rows[last..])
                }
            };
        if whole { outcome.map(|()| true) } else { Ok(false) }
    }

    /// The batch, cut to `batch`, which may have fewer rows than were allocated.
    pub fn finish(&mut self, batch: &[usize]) -> Result<Value<'out>> {
        let schema = &self.ring.body.schema;
        let cut = |mut array: Array<'out>| {
            array.shape[..self.batch_dims].copy_from_slice(batch);
            Value::Leaf(Kind::Batch, array)
        };
        let mut value = Value::build(&schema.root, &schema.form.dims, batch, &mut |leaf| {
            Ok(self.outputs[leaf.index].take().map_or(Value::None, |output| cut(output.array)))
        })?;
        if self.window_lengths.take().is_some_and(|lengths| !value.insert(&steps_key().0, cut(lengths))) {
            refuse!("n_step needs rows that are TensorDicts or dicts, to add steps_to_next_obs to.");
        }
        Ok(value)
    }
}

fn steps_key() -> Path {
    Path::of(&[STEPS_KEY])
}

#[inline(always)]
fn copy_each<const WIDTH: usize>(ring: Ring, field: &Field, rows: &[Pick], into: &mut [u8]) {
    for (row, into) in rows.iter().zip(into.as_chunks_mut::<WIDTH>().0) {
        ring.map.read(field.at(row.slot), into);
    }
}
