//! Which row continues which: the open episodes of one handle.

use std::borrow::Cow;
use std::collections::HashMap;

use xxhash_rust::xxh3::xxh3_64;

use super::Staged;
use crate::error::{Result, refuse};
use crate::row::skeleton::{Leaf, Skeleton};
use crate::row::{Flat, Number};
use crate::table::Episodes;
use crate::table::arena::Blob;
use crate::table::links::Next;
use crate::table::ring::{Ring, Ticket};
use crate::table::schema::Layout;
use crate::table::stamp::Holder;

/// How many streams may be remembered after the ring has overwritten their last row.
const IDLE_STREAMS: usize = 4096;

/// Where the rows of a write come from.
#[derive(Clone, Copy, Default)]
pub struct Origin<'a> {
    /// One stream for each row, for each environment, or for all.
    pub streams: Option<&'a [i64]>,
    /// In an `[envs, time]` batch, `time`.
    pub steps: Option<usize>,
}

impl Origin<'_> {
    pub(super) fn check(&self, rows: usize) -> Result<()> {
        let envs = self.steps.map_or(rows, |steps| rows / steps.max(1));
        match self.streams.map(<[i64]>::len) {
            Some(given) if ![1, envs, rows].contains(&given) => {
                refuse!(
                    "Got {given} streams for {rows} rows. Give one for each, or one for all. Nothing was written."
                )
            }
            _ => Ok(()),
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Stream {
    Given(i64),
    Trajectory(i64),
    Position(i64),
}

/// The newest row of an open episode.
struct Tail {
    ticket: Ticket,
    id: Option<i64>,
    /// Its `next` values that are stored once.
    next: Vec<u8>,
}

#[derive(Default)]
pub(super) struct Streams {
    tails: HashMap<Stream, Tail>,
    prune_at: usize,
}

#[derive(Clone, Copy)]
enum Previous {
    Stored(Ticket),
    InBatch(usize),
}

pub(super) struct Step {
    previous: Option<Previous>,
    id: Option<i64>,
    pub ends: bool,
    /// Its values are the previous row's `next` values.
    pub repeats: bool,
    /// A later row of the batch repeats its `next` values.
    repeated: bool,
}

/// The links that one write will make.
pub(super) struct Plan {
    pub steps: Vec<Step>,
    /// The last row of each stream in the batch.
    last: HashMap<Stream, usize>,
    /// Stored rows whose episode ends because a new one starts.
    cut: Vec<Ticket>,
}

/// The bytes of each value stored once, in one row: its own, or its `next` ones.
fn shared<'a>(
    layout: &'a Layout,
    columns: &'a [Cow<[u8]>],
    row: usize,
    next: bool,
) -> impl Iterator<Item = &'a [u8]> {
    layout.fields.iter().enumerate().filter_map(move |(index, field)| {
        let own = field.follows?;
        Some(&columns[if next { index } else { own }][row * field.width..][..field.width])
    })
}

fn identify(leaf: &Leaf, bytes: &[u8]) -> i64 {
    let whole = leaf.kind.is_numeric() && bytes.len() == leaf.dtype.size();
    let number = whole.then(|| leaf.dtype.decode(bytes)).flatten().and_then(Number::integer);
    number.map_or_else(|| xxh3_64(bytes) as i64, |number| number as i64)
}

impl Streams {
    pub fn plan(
        &self,
        keys: &Episodes,
        layout: &Layout,
        parts: &[Flat],
        columns: &[Cow<[u8]>],
        origin: Origin,
    ) -> Result<Plan> {
        let rows: usize = parts.iter().map(Flat::rows).sum();
        let mut plan = Plan { steps: Vec::with_capacity(rows), last: HashMap::new(), cut: Vec::new() };
        let once = layout.fields.iter().any(|field| field.follows.is_some());
        // The stream of the row before. Rows come in runs, so the map is touched only between them.
        let mut running: Option<Stream> = None;
        for part in parts.iter().filter(|part| part.rows() > 0) {
            let skeleton = Skeleton::cached(&part.skeleton)?;
            if let Some(key) =
                keys.required.iter().find(|key| columns.is_empty() && skeleton.find(key).is_none())
            {
                refuse!("This buffer needs {key} in its rows, and one lacks it. Nothing was written.");
            }
            let id = keys.id_keys.iter().find_map(|key| skeleton.find(key));
            let ends: Vec<_> = keys.end_keys.iter().filter_map(|key| skeleton.find(key)).collect();
            let init = skeleton.find(&keys.init_key);
            for own in 0..part.rows() {
                let row = plan.steps.len();
                let is_set = |leaf: &Leaf| leaf.dtype.any(part.cell(leaf.index, own));
                let id = id.map(|leaf| identify(leaf, part.cell(leaf.index, own)));
                let stream = match (origin.streams, id) {
                    (Some(streams), _) => Stream::Given(streams[row / (rows / streams.len())]),
                    (None, Some(id)) => Stream::Trajectory(id),
                    (None, None) => {
                        Stream::Position(origin.steps.map_or(0, |steps| row / steps.max(1)) as i64)
                    }
                };
                let before = match running.replace(stream) {
                    Some(same) if same == stream => Some(row - 1),
                    other => {
                        plan.last.extend(other.map(|other| (other, row - 1)));
                        plan.last.get(&stream).copied()
                    }
                };
                let starts = init.is_some_and(is_set);
                let (mut previous, mut repeats) = (None, false);
                let values = || shared(layout, columns, row, false);
                if let Some(before) = before {
                    let step = &mut plan.steps[before];
                    step.ends |= starts || step.id != id;
                    if !step.ends {
                        repeats = once && values().eq(shared(layout, columns, before, true));
                        (previous, step.repeated) = (Some(Previous::InBatch(before)), repeats);
                    }
                } else if let Some(tail) = self.tails.get(&stream) {
                    if starts || tail.id != id {
                        plan.cut.push(tail.ticket);
                    } else {
                        previous = Some(Previous::Stored(tail.ticket));
                        repeats = once
                            && values()
                                .try_fold(&tail.next[..], |rest, value| rest.strip_prefix(value))
                                .is_some();
                    }
                }
                plan.steps.push(Step {
                    previous,
                    id,
                    ends: ends.iter().copied().any(is_set),
                    repeats,
                    repeated: false,
                });
            }
        }
        plan.last.extend(running.map(|stream| (stream, rows - 1)));
        Ok(plan)
    }

    /// Remembers where each stream now stands. Without `tickets` the write failed halfway, and its streams end.
    pub fn commit(&mut self, ring: Ring, plan: Plan, columns: &[Cow<[u8]>], tickets: Option<&[Ticket]>) {
        plan.cut.iter().for_each(|&ticket| ring.close_link(ticket, Next::End));
        for (stream, row) in plan.last {
            let mut next = self.tails.remove(&stream).map(|tail| tail.next).unwrap_or_default();
            if let Some(tickets) = tickets.filter(|_| !plan.steps[row].ends) {
                next.clear();
                shared(ring.layout, columns, row, true).for_each(|value| next.extend_from_slice(value));
                self.tails.insert(stream, Tail { ticket: tickets[row], id: plan.steps[row].id, next });
            }
        }
        if self.tails.len() > self.prune_at + IDLE_STREAMS {
            let oldest = ring.window().start;
            self.tails.retain(|_, tail| tail.ticket.0 >= oldest);
            self.prune_at = 2 * self.tails.len();
        }
    }

    pub fn end(&mut self, ring: Ring, ids: Option<&[i64]>) {
        self.tails.retain(|(Stream::Given(id) | Stream::Trajectory(id) | Stream::Position(id)), tail| {
            let ends = ids.is_none_or(|ids| ids.contains(id));
            if ends {
                ring.close_link(tail.ticket, Next::End);
            }
            !ends
        });
    }
}

impl Plan {
    /// The ticket of the row before `row` in its episode. `tickets` covers the batch up to `row`.
    #[inline]
    pub fn previous(&self, row: usize, tickets: &[Ticket]) -> Option<Ticket> {
        self.steps[row].previous.map(|previous| match previous {
            Previous::Stored(ticket) => ticket,
            Previous::InBatch(index) => tickets[index],
        })
    }

    /// Puts into the arena the `next` values that no row of the batch repeats.
    pub fn store_blobs<'a>(&self, ring: Ring<'a>, holder: Holder, staged: &mut Staged<'a>) -> Result<()> {
        if ring.body.schema.settings.heterogeneous || ring.layout.blob == 0 {
            return Ok(());
        }
        // A stream's newest value is garbage as soon as the next write repeats it.
        let mut lasting = vec![true; staged.rows];
        self.last.values().for_each(|&row| lasting[row] = self.steps[row].ends);
        let width: usize = shared(ring.layout, &staged.columns, 0, true).map(<[u8]>::len).sum();
        staged.blobs.resize(staged.rows, Blob::default());
        for kind in [true, false] {
            let rows = || (0..staged.rows).filter(|&row| lasting[row] == kind && !self.steps[row].repeated);
            let mut log = ring.log(holder, kind, rows().count() * width);
            for row in rows() {
                staged.blobs[row] = log.append(shared(ring.layout, &staged.columns, row, true))?;
            }
            staged.logs.push(log);
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::row::{Container, DType, Kind};
    use crate::{Settings, Table, WriteOptions, Writer};

    #[test]
    fn abandoned_streams_are_forgotten() {
        let table = Table::in_memory(16).unwrap();
        let episodes = Episodes { init_key: crate::row::Path::of(&["is_init"]), ..Episodes::default() };
        table.configure(Settings { episodes: Some(episodes), ..Settings::default() }).unwrap();
        let writer = Writer::new(table, WriteOptions::default());
        let mut row = Flat::new(0);
        row.open(Container::Tuple, &[]).unwrap();
        row.leaf(Kind::Tensor, DType::U8, &[], Cow::Borrowed(&[1])).unwrap();
        row.close();
        for stream in 0..5 * IDLE_STREAMS as i64 {
            writer
                .write(std::slice::from_ref(&row), None, Origin { streams: Some(&[stream]), steps: None })
                .unwrap();
            assert!(crate::fork::lock(writer.streams.get()).tails.len() <= IDLE_STREAMS + 33);
        }
    }
}
