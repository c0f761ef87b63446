//! Writing to a queue: all the rows or none, and only into slots whose rows are spent.

use std::collections::HashMap;
use std::sync::atomic::Ordering::*;

use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::append::{close_links, default_priority, fill, publish, take};
use super::options::WriteOptions;
use super::reuse::Reuse;
use super::staged::Staged;
use super::streams::Plan;
use crate::error::{Error, Result, refuse};
use crate::fork::lock;
use crate::row::Flat;
use crate::row::skeleton::Skeleton;
use crate::table::cell::identity;
use crate::table::decide::Deciding;
use crate::table::ring::{Pick, Ring, Ticket};
use crate::table::stamp::Holder;
use crate::table::stock::Stock;
use crate::table::uses::{Change, Uses};
use crate::table::{Groups, Settings};

impl Groups {
    /// Each row's key, or the reason why these rows cannot be written.
    fn keys(&self, parts: &[Flat]) -> Result<Vec<u64>> {
        let mut keys = Vec::new();
        for part in parts.iter().filter(|part| part.rows() > 0) {
            let skeleton = Skeleton::cached(&part.skeleton)?;
            let Some(leaf) = skeleton.find(&self.key) else {
                refuse!(
                    "This queue groups its rows by {}, but a row has no tensor, number or string there. Nothing was \
                     written.",
                    self.key
                )
            };
            let key = |row| identity(leaf.kind, leaf.dtype, part.cell(leaf.index, row)) as u64;
            keys.extend((0..part.rows()).map(key));
        }
        Ok(keys)
    }
}

/// The groups of one write.
struct Members {
    keys: Vec<u64>,
    /// For each row of a group that the write has whole, that group's first row.
    firsts: Vec<Option<usize>>,
    /// For each key, the rows that this process will then have given to an unfinished group.
    begun: HashMap<u64, usize>,
    signature: u64,
}

impl Members {
    /// A key's first rows finish the group that this process has begun, and its last ones may begin another.
    fn of(stock: Stock, holder: Holder, keys: Vec<u64>, size: usize) -> Result<Self> {
        let mut rows: HashMap<u64, Vec<usize>> = HashMap::new();
        keys.iter().enumerate().for_each(|(row, &key)| rows.entry(key).or_default().push(row));
        let (mut firsts, mut begun) = (vec![None; keys.len()], HashMap::new());
        let mut known = lock(&stock.ring.table.consumer.get().begun);
        // Where others finish its groups, it would remember ever more keys.
        if known.0 != stock.ring.header.origin.get() || known.1.len() > stock.ring.capacity as usize {
            *known = (stock.ring.header.origin.get(), HashMap::new());
        }
        for (key, rows) in rows {
            let before = known.1.get(&key).copied().unwrap_or(0);
            for group in rows.get((size - before) % size..).unwrap_or_default().chunks_exact(size) {
                group.iter().for_each(|&row| firsts[row] = Some(group[0]));
            }
            begun.insert(key, (before + rows.len()) % size);
        }
        drop(known);
        let signature = if firsts.contains(&None) { stock.sign(holder)?.0 } else { 0 };
        Ok(Self { keys, firsts, begun, signature })
    }

    /// Gives the rows, which have their marks, their group words.
    fn number(&self, stock: Stock, held: &[Pick]) {
        let first = stock.ring.header.consumers.arrivals.fetch_add(held.len() as u64, SeqCst);
        fail_point!("enqueue.numbered");
        let arrival = |row: usize| first.wrapping_add(row as u64);
        for (row, (pick, &key)) in held.iter().zip(&self.keys).enumerate() {
            let own_key = |first| xxh3_64_with_seed(&key.to_le_bytes(), arrival(first));
            let words = match self.firsts[row] {
                Some(first) => [own_key(first), arrival(row), 0],
                None => [key, arrival(row), self.signature],
            };
            stock.ring.set_group(pick.slot, words);
        }
    }

    fn remember(self, stock: Stock) {
        let known = &mut lock(&stock.ring.table.consumer.get().begun).1;
        for (key, rows) in self.begun {
            _ = if rows == 0 { known.remove(&key) } else { known.insert(key, rows) };
        }
    }
}

/// Holds `rows` slots of a plain queue, and returns whether they are new.
fn take_in_turn(stock: Stock, holder: Holder, rows: usize, held: &mut Vec<Pick>) -> Result<bool> {
    let (ring, head) = (stock.ring, &stock.ring.header.head);
    loop {
        let (seen, tickets) = (head.load(SeqCst), stock.room(rows)?);
        fail_point!("enqueue.room_found");
        if seen > tickets.start || head.compare_exchange(seen, tickets.end, SeqCst, SeqCst).is_err() {
            continue;
        }
        fail_point!("enqueue.claimed");
        let fresh = take(ring, tickets.clone(), holder, held);
        if held.len() == rows && tickets.end - tickets.start == rows as u64 {
            return Ok(fresh);
        }
        let unused = held.split_off(if held.len() < rows { 0 } else { rows });
        give_up(stock, &unused);
        let mut kept = held.iter().map(|row| row.ticket.0).peekable();
        tickets.filter(|ticket| kept.next_if_eq(ticket).is_none()).for_each(|ticket| stock.void(ticket));
        if !held.is_empty() {
            return Ok(false);
        }
    }
}

/// Leaves held slots empty.
fn give_up(stock: Stock, held: &[Pick]) {
    let (ring, Some(last)) = (stock.ring, held.last()) else { return };
    ring.note_holes(ring.window().end.min(last.ticket.0 + ring.capacity));
    for row in held {
        row.stamp.free(ring.stamp(row.slot));
        fail_point!("enqueue.slot_given_up");
    }
    ring.reconcile(&held.iter().map(|row| row.slot as u32).collect::<Vec<_>>());
}

/// Marks a held slot's row as coming. False if its ticket has been spent for it, or has expired.
#[inline]
fn announce(stock: Stock, deciding: &mut Deciding, row: Pick) -> bool {
    let generation = stock.ring.generation(row.ticket);
    loop {
        let Some(seen) = stock.ring.settle(row.slot, true) else { return false };
        let is_void = seen.belongs_to(generation) && !stock.rules.reuses_slots;
        if is_void || row.ticket.0 < stock.ring.window().start {
            return false;
        } else if deciding.mark(row.slot, seen, Uses::new(generation, 1)) {
            return true;
        }
    }
}

/// Refuses a write that a queue could never take, and returns the keys of its groups.
pub(super) fn check(settings: &Settings, capacity: u64, parts: &[Flat]) -> Result<Vec<u64>> {
    let Some(queue) = settings.consumption.as_ref().and_then(|rules| rules.queue.as_ref()) else {
        return Ok(Vec::new());
    };
    let rows: usize = parts.iter().map(Flat::rows).sum();
    if rows > (capacity as usize).saturating_sub(queue.history) {
        let frames = match queue.history {
            0 => String::new(),
            history => format!(", {history} of them for earlier frames"),
        };
        refuse!(
            "A write of {rows} rows can never fit this queue, which has {capacity} slots{frames}. Nothing was written. \
             Write fewer rows at a time, or use a larger storage."
        );
    }
    queue.groups.as_ref().map_or(Ok(Vec::new()), |groups| groups.keys(parts))
}

/// A write that its queue had room for a moment ago.
pub(super) struct Admitted<'a> {
    stock: Stock<'a>,
    keys: Vec<u64>,
}

/// None if the table is no queue.
#[inline]
pub(super) fn admit<'a>(ring: Ring<'a>, parts: &[Flat], rows: usize) -> Result<Option<Admitted<'a>>> {
    let Some(stock) = ring.stock().filter(|stock| stock.rules.queue.is_some()) else { return Ok(None) };
    let keys = check(&ring.body.schema.settings, ring.capacity, parts)?;
    // Otherwise nothing is spent on the rows before the slots are taken.
    if stock.rules.reuses_slots
        || ring.layout.has_arena()
        || ring.layout.next != 0
        || ring.layout.position != 0
    {
        stock.require_room(rows)?;
    }
    Ok(Some(Admitted { stock, keys }))
}

impl Admitted<'_> {
    /// Returns each row's slot and, with a plan, its ticket. After an error no row has been written.
    pub fn write(
        self,
        holder: Holder,
        staged: &Staged,
        plan: Option<&Plan>,
        options: &WriteOptions,
    ) -> Result<(Vec<u64>, Vec<Ticket>)> {
        let Self { stock, keys } = self;
        let (ring, rows) = (stock.ring, staged.rows);
        let members =
            stock.rules.grouping().map(|own| Members::of(stock, holder, keys, own.size)).transpose()?;
        let (default, mut held) = (default_priority(ring, staged, options), Vec::with_capacity(rows));
        loop {
            let _busy = ring.table.busy(holder, rows);
            let fresh = match stock.rules.reuses_slots {
                true => match Reuse::new(stock).take_all(holder, rows, &mut held) {
                    Ok(()) => false,
                    // What is missing beyond the unread rows is held by other writers.
                    Err(found) => {
                        let others = (ring.capacity as usize).saturating_sub(stock.len() + found);
                        return Err(if others > 0 { Error::Full(rows) } else { stock.full(rows, rows) });
                    }
                },
                false => take_in_turn(stock, holder, rows, &mut held)?,
            };
            fail_point!("enqueue.held");
            let tickets: Vec<Ticket> =
                plan.map_or(Vec::new(), |_| held.iter().map(|row| row.ticket).collect());
            fill(ring, staged, &held, 0, fresh, plan.map(|plan| (plan, &tickets[..])));
            if members.is_none() {
                staged.set_checksums(ring, &held, 0);
            }
            let mut deciding = Deciding::open(stock, holder, Change::Birth, rows);
            if !held.iter().all(|&row| announce(stock, &mut deciding, row)) {
                deciding.end(false);
                give_up(stock, &held);
                held.iter().filter(|_| members.is_none()).for_each(|row| stock.void(row.ticket.0));
                continue;
            }
            if let Some(members) = &members {
                members.number(stock, &held);
                staged.set_checksums(ring, &held, 0);
            }
            publish(ring, staged, &held, 0, default);
            // Earlier rows must not lead to these until they are sure to stay. A reader who comes between the
            // commit and those links makes them itself. Nothing shows it which episodes this write ends, so their
            // last rows are let go first, or these would overtake them.
            let first = held[0].ticket;
            if let Some(plan) = plan {
                close_links(ring, plan, &tickets, 0, |previous| previous >= first);
                plan.end_episodes(ring);
            }
            let is_committed = deciding.end(true);
            if is_committed {
                plan.inspect(|plan| close_links(ring, plan, &tickets, 0, |previous| previous < first));
            }
            if !is_committed || first.0 < ring.window().start {
                ring.reconcile(&held.iter().map(|row| row.slot as u32).collect::<Vec<_>>());
            }
            if is_committed {
                fail_point!("enqueue.committed");
                members.into_iter().for_each(|members| members.remember(stock));
                ring.header.written.fetch_add(rows as u64, Relaxed);
                if ring.header.consumers.wanted.load(Relaxed) != 0 {
                    ring.header.consumers.wanted.store(0, Relaxed);
                }
                return Ok((held.iter().map(|row| row.slot as u64).collect(), tickets));
            }
        }
    }
}
