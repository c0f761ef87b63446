//! Which row continues which: the open episodes of one handle.

use std::borrow::Cow;
use std::collections::{HashMap, HashSet};
use std::ops::RangeInclusive;

use xxhash_rust::xxh3::xxh3_64;

use super::continuity::{Fingerprint, Row, Trust};
use super::staged::Staged;
use crate::error::{Result, refuse};
use crate::row::skeleton::{Leaf, Skeleton};
use crate::row::{Flat, Number};
use crate::table::Episodes;
use crate::table::arena::Blob;
use crate::table::links::{Before, Next};
use crate::table::ring::{Ring, Ticket};
use crate::table::schema::Layout;
use crate::table::stamp::Holder;

/// How many streams may be remembered after the ring has overwritten their last row.
const IDLE_STREAMS: usize = 4096;
/// How many of a write's first rows show whether its steps start from the `next` values before them.
const SAMPLED_LINKS: usize = 16;

/// Where the rows of a write come from.
#[derive(Clone, Copy, Default)]
pub struct Origin<'a> {
    /// One stream for each row, for each environment, or for all.
    pub streams: Option<&'a [i64]>,
    /// In an `[envs, time]` batch, `time`.
    pub steps: Option<usize>,
    /// Tells apart those who write through one handle, and each number their own episodes.
    pub source: u64,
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
enum Naming {
    Given,
    Trajectory,
    Position,
}

/// Its source, what it is named by, and its name.
type Stream = (u64, Naming, i64);

/// The newest row of an open episode.
struct Tail {
    /// None if its write failed.
    ticket: Option<Ticket>,
    id: Option<i64>,
    fingerprint: Fingerprint,
    /// Its `next` values that are stored once.
    next: Vec<u8>,
}

#[derive(Default)]
pub(super) struct Streams {
    tails: HashMap<Stream, Tail>,
    prune_at: usize,
    /// The names between which streams have been forgotten while they were open.
    forgotten: HashMap<(u64, Naming), RangeInclusive<i64>>,
    trust: Trust,
    /// Those of the tails, and perhaps more.
    sources: HashSet<u64>,
}

#[derive(Clone, Copy)]
enum Previous {
    Outside(Before),
    InBatch(usize),
}

pub(super) struct Step {
    previous: Previous,
    /// Its part of the write, and its row there.
    place: (usize, usize),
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
    /// The fingerprints of those whose episodes go on.
    fingerprints: HashMap<usize, Fingerprint>,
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
        &mut self,
        keys: &Episodes,
        ring: Ring,
        parts: &[Flat],
        columns: &[Cow<[u8]>],
        origin: Origin,
    ) -> Result<Plan> {
        let (layout, emptied) = (ring.layout, ring.header.origin.get());
        let rows: usize = parts.iter().map(Flat::rows).sum();
        let mut plan = Plan {
            steps: Vec::with_capacity(rows),
            last: HashMap::new(),
            fingerprints: HashMap::new(),
            cut: Vec::new(),
        };
        // A stream that the caller names is taken at its word.
        let watches = origin.streams.is_none();
        let once = layout.fields.iter().any(|field| field.follows.is_some());
        // The stream of the row before. Rows come in runs, so the map is touched only between them.
        let mut running: Option<Stream> = None;
        for (number, part) in parts.iter().enumerate().filter(|(_, part)| part.rows() > 0) {
            let skeleton = Skeleton::cached(&part.skeleton)?;
            if let Some(key) =
                keys.required.iter().find(|key| columns.is_empty() && skeleton.find(key).is_none())
            {
                refuse!("This buffer needs {key} in its rows, and one lacks it. Nothing was written.");
            }
            let id = keys.id_keys.iter().find_map(|key| skeleton.find(key));
            let ends: Vec<_> = keys.end_keys.iter().filter_map(|key| skeleton.find(key)).collect();
            let (init, watches) =
                (skeleton.find(&keys.init_key), watches && !skeleton.next_pairs().is_empty());
            for own in 0..part.rows() {
                let row = plan.steps.len();
                let is_set = |leaf: &Leaf| leaf.dtype.any(part.cell(leaf.index, own));
                let id = id.map(|leaf| identify(leaf, part.cell(leaf.index, own)));
                let (naming, name) = match (origin.streams, id) {
                    (Some(streams), _) => (Naming::Given, streams[row / (rows / streams.len())]),
                    (None, Some(id)) => (Naming::Trajectory, id),
                    (None, None) => {
                        (Naming::Position, origin.steps.map_or(0, |steps| row / steps.max(1)) as i64)
                    }
                };
                let (stream, place) = ((origin.source, naming, name), (number, own));
                let before = match running.replace(stream) {
                    Some(same) if same == stream => Some(row - 1),
                    other => {
                        plan.last.extend(other.map(|other| (other, row - 1)));
                        plan.last.get(&stream).copied()
                    }
                };
                let this = Row(&skeleton, part, own);
                let starts = init.is_some_and(is_set);
                let (mut previous, mut repeats) = (Previous::Outside(Before::Nothing), false);
                let values = || shared(layout, columns, row, false);
                if let Some(before) = before {
                    let step = &mut plan.steps[before];
                    step.ends |= starts || step.id != id;
                    // Within a write, ids are believed, and so are the values that `store_once` compares.
                    let is_certain = naming == Naming::Trajectory || once;
                    if watches && !step.ends && (!is_certain || row < SAMPLED_LINKS) {
                        let (other, at) = (&parts[step.place.0], step.place.1);
                        let theirs = (step.place.0 != number)
                            .then(|| Skeleton::cached(&other.skeleton))
                            .transpose()?;
                        let evidence = Row(theirs.as_ref().unwrap_or(&skeleton), other, at).compare(this);
                        if is_certain {
                            self.trust.add(evidence);
                        } else if !self.trust.allows(evidence) {
                            (step.ends, previous) = (true, Previous::Outside(Before::Unknown));
                        }
                    }
                    if !step.ends {
                        repeats = once && values().eq(shared(layout, columns, before, true));
                        (previous, step.repeated) = (Previous::InBatch(before), repeats);
                    }
                } else if let Some(tail) = self.tails.get(&stream) {
                    if starts || tail.id != id {
                        plan.cut.extend(tail.ticket);
                    } else if let Some(ticket) = tail.ticket
                        && (!watches || self.trust.allows(tail.fingerprint.compare(this)))
                    {
                        previous = Previous::Outside(Before::Row(ticket));
                        repeats = once
                            && values()
                                .try_fold(&tail.next[..], |rest, value| rest.strip_prefix(value))
                                .is_some();
                    } else {
                        // Rows without ids that come after an emptying are taken for a new rollout.
                        let is_new = naming == Naming::Position
                            && tail.ticket.is_some_and(|ticket| ticket.0 < emptied);
                        previous = Previous::Outside(if is_new { Before::Nothing } else { Before::Unknown });
                        plan.cut.extend(tail.ticket);
                    }
                } else if !starts
                    && self.forgotten.get(&(origin.source, naming)).is_some_and(|names| names.contains(&name))
                {
                    previous = Previous::Outside(Before::Unknown);
                }
                plan.steps.push(Step {
                    previous,
                    place,
                    id,
                    ends: ends.iter().copied().any(is_set),
                    repeats,
                    repeated: false,
                });
            }
        }
        plan.last.extend(running.map(|stream| (stream, rows - 1)));
        for &row in plan.last.values().filter(|&&row| watches && !plan.steps[row].ends) {
            let (part, at) = (&parts[plan.steps[row].place.0], plan.steps[row].place.1);
            plan.fingerprints
                .insert(row, Fingerprint::of(Row(&*Skeleton::cached(&part.skeleton)?, part, at)));
        }
        Ok(plan)
    }

    /// Remembers where each stream now stands. Without `tickets` the write failed halfway, which breaks them.
    pub fn commit(&mut self, ring: Ring, mut plan: Plan, columns: &[Cow<[u8]>], tickets: Option<&[Ticket]>) {
        plan.cut.iter().for_each(|&ticket| ring.close_link(ticket, Next::End));
        for (stream, row) in plan.last {
            let mut next = self.tails.remove(&stream).map(|tail| tail.next).unwrap_or_default();
            if !plan.steps[row].ends {
                next.clear();
                shared(ring.layout, columns, row, true).for_each(|value| next.extend_from_slice(value));
                let (ticket, id) = (tickets.map(|tickets| tickets[row]), plan.steps[row].id);
                let fingerprint = plan.fingerprints.remove(&row).unwrap_or_default();
                self.sources.insert(stream.0);
                self.tails.insert(stream, Tail { ticket, id, fingerprint, next });
            }
        }
        if self.tails.len() > self.prune_at + IDLE_STREAMS {
            let oldest = ring.window().start;
            let is_gone = |_: &Stream, tail: &mut Tail| tail.ticket.is_none_or(|ticket| ticket.0 < oldest);
            for ((source, naming, name), _) in self.tails.extract_if(is_gone) {
                let names = self.forgotten.entry((source, naming)).or_insert(name..=name);
                *names = name.min(*names.start())..=name.max(*names.end());
            }
            self.sources = self.tails.keys().map(|stream| stream.0).collect();
            self.prune_at = 2 * self.tails.len();
        }
    }

    pub fn end(&mut self, ring: Ring, ids: Option<&[i64]>, source: u64) {
        let is_meant = |own: u64| source == 0 || own == source;
        let ended: Vec<Stream> = match ids {
            None => self.tails.keys().filter(|stream| is_meant(stream.0)).copied().collect(),
            Some(ids) => {
                let namings = [Naming::Given, Naming::Trajectory, Naming::Position];
                let kinds = self
                    .sources
                    .iter()
                    .filter(|&&own| is_meant(own))
                    .flat_map(|&source| namings.map(|naming| (source, naming)));
                kinds
                    .flat_map(|(source, naming)| ids.iter().map(move |&name| (source, naming, name)))
                    .collect()
            }
        };
        for ticket in ended.iter().filter_map(|stream| self.tails.remove(stream)?.ticket) {
            ring.close_link(ticket, Next::End);
        }
    }
}

impl Plan {
    /// What comes before `row` in its episode. `tickets` covers the batch up to `row`.
    #[inline]
    pub fn previous(&self, row: usize, tickets: &[Ticket]) -> Before {
        match self.steps[row].previous {
            Previous::Outside(before) => before,
            Previous::InBatch(index) => Before::Row(tickets[index]),
        }
    }

    /// Puts into the arena the `next` values that no row of the batch repeats.
    pub fn store_blobs<'a>(&self, ring: Ring<'a>, holder: Holder, staged: &mut Staged<'a>) -> Result<()> {
        if ring.body.schema.settings.heterogeneous || ring.layout.blob == 0 {
            return Ok(());
        }
        // A stream's newest value is garbage as soon as the next write repeats it.
        let mut lasting = vec![true; staged.rows];
        let width: usize = shared(ring.layout, &staged.columns, 0, true).map(<[u8]>::len).sum();
        let open = || self.last.values().filter(|&&row| !self.steps[row].ends);
        if ring.keeps_apart(open().count() * width) {
            open().for_each(|&row| lasting[row] = false);
        }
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
                .write(
                    std::slice::from_ref(&row),
                    None,
                    Origin { streams: Some(&[stream]), ..Origin::default() },
                )
                .unwrap();
            assert!(crate::fork::lock(writer.streams.get()).tails.len() <= IDLE_STREAMS + 33);
        }
    }
}
