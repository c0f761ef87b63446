//! Which row continues which: the open episodes of one handle.

use std::borrow::Cow;
use std::collections::hash_map::Entry;
use std::collections::{HashMap, HashSet};
use std::ops::RangeInclusive;

use xxhash_rust::xxh3::xxh3_64;

use super::continuity::{Fingerprint, Leftovers, Row, Trust, unsaid};
use super::staged::Staged;
use crate::error::{Result, refuse};
use crate::row::skeleton::{Leaf, Skeleton};
use crate::row::{Flat, Number};
use crate::table::Episodes;
use crate::table::arena::Blob;
use crate::table::inference::Evidence;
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
    /// With `streams`, each row's number among the steps of its stream, so that a missing one shows.
    pub clocks: Option<&'a [i64]>,
    /// In an `[envs, time]` batch, `time`.
    pub steps: Option<usize>,
    /// Tells apart those who write through one handle, and each number their own episodes.
    pub source: u64,
}

impl Origin<'_> {
    pub(super) fn check(&self, rows: usize) -> Result<()> {
        let envs = self.steps.map_or(rows, |steps| rows / steps.max(1));
        if let Some(given) = self.clocks.map(<[i64]>::len).filter(|&given| given != rows) {
            refuse!("Got the step numbers of {given} rows for {rows} rows. Nothing was written.");
        }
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

/// The newest row of an open episode, or where episodes are linked to each other, of a stream.
struct Tail {
    /// None if its write failed.
    ticket: Option<Ticket>,
    id: Option<i64>,
    clock: Option<i64>,
    ends: bool,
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
    /// The sources that have given clocks.
    clocked: HashSet<u64>,
    /// Some tail has had an id, in a stream that the user did not name.
    has_unnamed_ids: bool,
    left: Leftovers,
}

#[derive(Clone, Copy)]
enum Previous {
    Outside(Before),
    InBatch(usize),
    /// The last of the episode before.
    ResetInBatch(usize),
}

pub(super) struct Step {
    previous: Previous,
    /// Its part of the write, and its row there.
    place: (usize, usize),
    id: Option<i64>,
    clock: Option<i64>,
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
    /// Whether episodes are linked to each other, and what that adds to `Streams::left`.
    across: bool,
    left: Leftovers,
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
            across: keys.across,
            left: Leftovers::default(),
        };
        // A stream that the caller names is taken at its word.
        let watches = origin.streams.is_none() || origin.clocks.is_some();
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
            let init = skeleton.find(&keys.init_key);
            // A clock runs on through a restart that no flag shows. An id would show it.
            let watches = watches && !skeleton.next_pairs().is_empty() && origin.clocks.and(id).is_none();
            for own in 0..part.rows() {
                let row = plan.steps.len();
                let is_set = |leaf: &Leaf| leaf.dtype.any(part.cell(leaf.index, own));
                let id = id.map(|leaf| identify(leaf, part.cell(leaf.index, own)));
                let (naming, name) = match (origin.streams, id) {
                    (Some(streams), _) => (Naming::Given, streams[row / (rows / streams.len())]),
                    // An id lasts only until the next reset.
                    (None, Some(id)) if !keys.across => (Naming::Trajectory, id),
                    (None, _) => {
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
                let clock = origin.clocks.map(|clocks| clocks[row]);
                let is_after_gap = |last: Option<i64>| last.map(|last| last.wrapping_add(1)) != clock;
                let after_gap = Previous::Outside(if starts { Before::Nothing } else { Before::Unknown });
                // Without a name, rows are taken for one environment's for as long as they look so.
                let is_assumed = keys.across && naming == Naming::Position;
                // Then the steps before it may have come with clocks, under another name.
                let may_be_copy = || is_assumed && self.clocked.contains(&origin.source);
                let last_id =
                    || before.map_or_else(|| self.tails.get(&stream)?.id, |last| plan.steps[last].id);
                if is_assumed && !starts && last_id() != id {
                    self.left.check(origin.source, id).and_then(|()| plan.left.check(origin.source, id))?;
                }
                if let Some(before) = before.filter(|&before| is_after_gap(plan.steps[before].clock)) {
                    (plan.steps[before].ends, previous) = (true, after_gap);
                } else if let Some(before) = before {
                    let step = &mut plan.steps[before];
                    let is_flagged = step.ends;
                    step.ends |= starts || step.id != id;
                    if keys.across && step.ends {
                        previous = Previous::ResetInBatch(before);
                    }
                    // Within a write, ids are believed, and so are the values that `store_once` compares.
                    let is_certain = id.is_some() || once;
                    if watches && !step.ends && (!is_certain || row < SAMPLED_LINKS) {
                        let (other, at) = (&parts[step.place.0], step.place.1);
                        let theirs = (step.place.0 != number)
                            .then(|| Skeleton::cached(&other.skeleton))
                            .transpose()?;
                        let last = Row(theirs.as_ref().unwrap_or(&skeleton), other, at);
                        let evidence = last.compare(this);
                        if is_assumed && evidence == Some(Evidence::Differs) {
                            plan.left.note_break(&self.left, origin.source, &Fingerprint::of(last), this)?;
                        }
                        if is_certain {
                            self.trust.add(evidence);
                        } else if !self.trust.allows(evidence) {
                            (step.ends, previous) = (true, Previous::Outside(Before::Unknown));
                        }
                    }
                    if is_assumed && step.ends && !is_flagged {
                        let is_reset = matches!(previous, Previous::ResetInBatch(_));
                        if origin.steps.is_none() && !(is_reset && ends.is_empty()) {
                            return Err(unsaid(
                                "within one flat batch, an episode stops without an end flag",
                            ));
                        }
                        plan.left.add(origin.source, step.id.filter(|_| step.id != id));
                    }
                    if !step.ends {
                        repeats = once && values().eq(shared(layout, columns, before, true));
                        (previous, step.repeated) = (Previous::InBatch(before), repeats);
                    }
                } else if let Some(tail) = self.tails.get(&stream) {
                    if is_assumed
                        && !starts
                        && !tail.ends
                        && tail.fingerprint.compare(this) == Some(Evidence::Differs)
                    {
                        plan.left.note_break(&self.left, origin.source, &tail.fingerprint, this)?;
                    }
                    if is_after_gap(tail.clock) || (may_be_copy() && (tail.ends || tail.id != id)) {
                        previous = after_gap;
                        plan.cut.extend(tail.ticket);
                    } else if tail.ends || starts || tail.id != id {
                        if is_assumed && !tail.ends && tail.id != id {
                            plan.left.add(origin.source, tail.id);
                        }
                        // Rows that have end flags and set none may be another environment's.
                        let goes_on = keys.across && (!is_assumed || tail.ends || ends.is_empty());
                        match tail.ticket.filter(|_| goes_on) {
                            Some(ticket) => previous = Previous::Outside(Before::Reset(ticket)),
                            None => plan.cut.extend(tail.ticket),
                        }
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
                } else if may_be_copy()
                    || clock.is_some_and(|clock| clock > 0)
                    || self.forgotten.get(&(origin.source, naming)).is_some_and(|names| names.contains(&name))
                {
                    previous = after_gap;
                }
                plan.steps.push(Step {
                    previous,
                    place,
                    id,
                    clock,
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
        if let Some(tickets) = tickets.filter(|_| plan.across) {
            for (row, &first) in tickets.iter().enumerate() {
                if let Before::Reset(last) = plan.previous(row, tickets) {
                    ring.link_across(last, first);
                }
            }
            self.left.extend(plan.left);
        }
        for (stream, row) in plan.last {
            let mut next = self.tails.remove(&stream).map(|tail| tail.next).unwrap_or_default();
            let Step { id, clock, ends, .. } = plan.steps[row];
            if !ends || plan.across {
                next.clear();
                shared(ring.layout, columns, row, true).for_each(|value| next.extend_from_slice(value));
                let ticket = tickets.map(|tickets| tickets[row]);
                let fingerprint = plan.fingerprints.remove(&row).unwrap_or_default();
                self.sources.insert(stream.0);
                self.clocked.extend(clock.map(|_| stream.0));
                self.has_unnamed_ids |= id.is_some() && (stream.1 != Naming::Given || clock.is_some());
                self.tails.insert(stream, Tail { ticket, id, clock, ends, fingerprint, next });
            }
        }
        if self.tails.len() > self.prune_at + IDLE_STREAMS {
            let oldest = ring.window().start;
            let is_gone = |_: &Stream, tail: &mut Tail| tail.ticket.is_none_or(|ticket| ticket.0 < oldest);
            for ((source, naming, name), _) in self.tails.extract_if(is_gone).filter(|(_, tail)| !tail.ends) {
                let names = self.forgotten.entry((source, naming)).or_insert(name..=name);
                *names = name.min(*names.start())..=name.max(*names.end());
            }
            self.sources = self.tails.keys().map(|stream| stream.0).collect();
            self.prune_at = 2 * self.tails.len();
        }
    }

    pub fn end(&mut self, ring: Ring, ids: Option<&[i64]>, source: u64) {
        let across = ring.body.schema.settings.episodes.as_ref().is_some_and(|keys| keys.across);
        let is_meant = |own: u64| source == 0 || own == source;
        let all = || self.tails.iter().filter(|(stream, _)| is_meant(stream.0));
        let ended: Vec<Stream> = match ids {
            None => all().map(|(&stream, _)| stream).collect(),
            // There an id names no stream, but only the episode that one is in.
            Some(ids) if across && self.has_unnamed_ids => {
                let ids: HashSet<i64> = ids.iter().copied().collect();
                let name = |stream: &Stream, tail: &Tail| {
                    tail.id.filter(|_| stream.1 != Naming::Given || tail.clock.is_some()).unwrap_or(stream.2)
                };
                all()
                    .filter(|(stream, tail)| ids.contains(&name(stream, tail)))
                    .map(|(&stream, _)| stream)
                    .collect()
            }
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
        for stream in ended {
            let Entry::Occupied(mut tail) = self.tails.entry(stream) else { continue };
            tail.get_mut().ends = true;
            let ticket = if across { tail.get().ticket } else { tail.remove().ticket };
            ticket.inspect(|&ticket| ring.close_link(ticket, Next::End));
        }
        if ids.is_none() {
            self.left.forget(is_meant);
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
            Previous::ResetInBatch(index) => Before::Reset(tickets[index]),
        }
    }

    /// Ends the stored episodes that the write does not continue.
    pub fn end_episodes(&self, ring: Ring) {
        let resets = self.steps.iter().filter_map(|step| match step.previous {
            Previous::Outside(Before::Reset(last)) => Some(last),
            _ => None,
        });
        self.cut.iter().copied().chain(resets).for_each(|last| ring.close_link(last, Next::End));
    }

    /// Puts into the arena the `next` values that no row of the batch repeats.
    pub fn store_blobs<'a>(&self, ring: Ring<'a>, holder: Holder, staged: &mut Staged<'a>) -> Result<()> {
        if ring.body.schema.settings.heterogeneous || ring.layout.blob == 0 {
            return Ok(());
        }
        // A stream's newest value is garbage as soon as the next write repeats it.
        let mut lasting = vec![true; staged.rows];
        let fields =
            || ring.layout.fields.iter().zip(&staged.columns).filter(|(field, _)| field.is_in_blob());
        let width: usize = fields().map(|(field, _)| field.width).sum();
        let open = || self.last.values().filter(|&&row| !self.steps[row].ends);
        if ring.keeps_apart(open().count() * width) {
            open().for_each(|&row| lasting[row] = false);
        }
        staged.blobs.resize(staged.rows, Blob::default());
        for kind in [true, false] {
            let rows = || (0..staged.rows).filter(|&row| lasting[row] == kind && !self.steps[row].repeated);
            let mut log = ring.log(holder, kind, rows().count() * width);
            for row in rows() {
                let values = fields().map(|(field, column)| &column[row * field.width..][..field.width]);
                staged.blobs[row] = log.append(values)?;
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
