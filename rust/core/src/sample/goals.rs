//! Finding new goals in the table, and copying them into a batch.

use std::ops::Range;

use rand::RngExt;

use super::episode_index::Step;
use super::hindsight::{Hindsight, Strategy};
use super::places::{Place, places};
use super::steps::Steps;
use crate::buffer::afford;
use crate::error::{Result, refuse};
use crate::random::Random;
use crate::row::{DType, Path, Value};
use crate::table::Field;
use crate::table::cell::{Cell, Found};
use crate::table::ring::{Ring, Ticket};

/// How many rows are tried for one goal, where those chosen are being written or have gone.
const TRIES: usize = 16;

/// One tensor of a goal, which may be a group of them: where it is read, and where it is written.
struct Part<'a> {
    achieved: Path,
    /// None in heterogeneous rows.
    field: Option<&'a Field>,
    goal: Path,
}

/// A part's value in one goal. The ranges are in `Goals`.
struct Copied {
    dtype: DType,
    dims: Range<usize>,
    bytes: Range<usize>,
}

/// Private copies of the goals of one batch.
pub(super) struct Goals<'a> {
    ring: Ring<'a>,
    strategy: Strategy,
    parts: Vec<Part<'a>>,
    /// For each goal, each of its parts.
    copied: Vec<Copied>,
    dims: Vec<u32>,
    bytes: Vec<u8>,
    cell: Cell,
}

impl<'a> Goals<'a> {
    pub fn new(ring: Ring<'a>, hindsight: &Hindsight, count: usize) -> Result<Self> {
        let Hindsight { achieved_key, goal_key, strategy, .. } = hindsight;
        let part = |achieved: &Path, field| {
            let within = achieved.0.strip_prefix(&achieved_key.0[..])?;
            Some(Part { achieved: achieved.clone(), field, goal: Path([&goal_key.0, within].concat()) })
        };
        let mut parts: Vec<_> =
            ring.layout.fields.iter().filter_map(|field| part(&field.path, Some(field))).collect();
        if parts.is_empty() {
            parts.extend(part(achieved_key, None));
        }
        afford(count, 64 * parts.len())?;
        let (copied, (dims, bytes, cell)) = (Vec::with_capacity(count * parts.len()), Default::default());
        Ok(Self { ring, strategy: *strategy, parts, copied, dims, bytes, cell })
    }

    /// The row to take a goal from, after so many `tries`. Without a `step` it is any row of the table.
    #[inline]
    pub fn choose(&self, step: Option<Step>, tries: usize, random: &mut Random) -> Ticket {
        let Some(Step { tickets, position, .. }) = step else {
            let window = self.ring.window();
            return Ticket(random.random_range(window.start..window.end.max(window.start + 1)));
        };
        tickets[match self.strategy {
            Strategy::Future => random.random_range(position..tickets.len()),
            Strategy::Final => (tickets.len() - 1).saturating_sub(tries).max(position),
            Strategy::Episode | Strategy::Random => random.random_range(0..tickets.len()),
        }]
    }

    /// Copies the goal that was achieved at `chosen`, or failing that at another choice, and returns its number.
    pub fn fetch(
        &mut self,
        mut chosen: Ticket,
        step: Option<Step>,
        random: &mut Random,
    ) -> Result<Option<usize>> {
        let start = self.copied.len();
        for tries in 1..=TRIES {
            if self.copy(chosen)? {
                return Ok(Some(start / self.parts.len()));
            }
            self.copied.truncate(start);
            chosen = self.choose(step, tries, random);
        }
        Ok(None)
    }

    /// All parts are checked against one stamp, so they are of one version of the row.
    fn copy(&mut self, ticket: Ticket) -> Result<bool> {
        let (ring, cell) = (self.ring, &mut self.cell);
        let Some(row) = ring.find(ticket, ring.window().start) else { return Ok(false) };
        for Part { achieved, field, .. } in &self.parts {
            let found = match field {
                Some(field) => ring.read_field(row, field, cell),
                None => ring.read_cell(row, achieved, cell),
            };
            match if ring.is_intact(&[row]) { found? } else { Found::Changed } {
                Found::Changed => return Ok(false),
                Found::Entry if cell.kind.is_numeric() => {}
                _ => refuse!("achieved_goal_key is {achieved}, but the rows have no tensor there."),
            }
            if self.bytes.capacity() - self.bytes.len() < cell.bytes.len() {
                afford(self.bytes.len() + cell.bytes.len(), 2)?;
            }
            let (dims, bytes) = (self.dims.len(), self.bytes.len());
            self.dims.extend(&cell.dims);
            self.bytes.extend(&cell.bytes);
            let (dims, bytes) = (dims..self.dims.len(), bytes..self.bytes.len());
            self.copied.push(Copied { dtype: cell.dtype, dims, bytes });
        }
        Ok(true)
    }

    /// Gives rows of a batch of this `shape` their goals, before and after the step. `rows` has positions and goals.
    pub fn write(
        &self,
        batch: &mut Value,
        shape: &[usize],
        steps: &Steps,
        rows: impl Iterator<Item = (usize, usize)> + Clone,
    ) -> Result<()> {
        for (number, part) in self.parts.iter().enumerate() {
            let stacks = &steps.frame_stack;
            let own = &part.goal.0[usize::from(part.goal.is_next())..];
            let frames = stacks.covering(own).map_or(1, |position| stacks.listed()[position].1);
            let twin = if part.goal.is_next() { Path(own.to_vec()) } else { part.goal.next() };
            for (path, is_needed) in [(&part.goal, true), (&twin, false)] {
                let mut places = places(batch, &path.0, shape);
                for (position, goal) in rows.clone() {
                    match &mut places[position] {
                        Some(place) => self.place(
                            &self.copied[goal * self.parts.len() + number],
                            place,
                            frames,
                            [&part.achieved, path],
                        )?,
                        None if is_needed => {
                            refuse!("goal_key needs a tensor at {path}, but the rows have none.")
                        }
                        None => {}
                    }
                }
            }
        }
        Ok(())
    }

    /// Puts a value in each frame of a place. Dimensions of size one do not count.
    #[inline]
    fn place(&self, value: &Copied, place: &mut Place, frames: usize, [from, to]: [&Path; 2]) -> Result<()> {
        let (dims, bytes) = (&self.dims[value.dims.clone()], &self.bytes[value.bytes.clone()]);
        let (given, held) = (dims.iter().map(|&size| size as usize), place.shape.iter().copied());
        let width = given.clone().product::<usize>() * place.dtype.size();
        let counts = |size: &usize| *size != 1;
        let is_alike = given.clone().eq(held.clone())
            || given.rev().filter(counts).zip(held.rev().filter(counts)).all(|(given, held)| given == held);
        if width * frames != place.bytes.len() || !is_alike {
            refuse!(
                "Cannot make {from}, of shape {dims:?}, the goal at {to}, which has shape {:?} in the batch. \
                 The two must have one shape.",
                place.shape
            );
        }
        for frame in 0..frames {
            let into = &mut place.bytes[frame * width..][..width];
            if value.dtype == place.dtype {
                into.copy_from_slice(bytes);
                continue;
            }
            let pairs = bytes.chunks_exact(value.dtype.size()).zip(into.chunks_exact_mut(place.dtype.size()));
            for (old, new) in pairs {
                if value.dtype.decode(old).and_then(|number| place.dtype.encode(number, true, new)).is_none()
                {
                    refuse!(
                        "Cannot make {from} the goal at {to}: it has a {} that {} cannot hold. Store the two with \
                         one dtype.",
                        value.dtype.name(),
                        place.dtype.name()
                    );
                }
            }
        }
        Ok(())
    }
}
