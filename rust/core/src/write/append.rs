//! Putting staged rows into the ring: claim tickets, take their slots, copy, publish.

use std::ops::Range;
use std::sync::atomic::Ordering::*;
use std::time::Duration;

use super::options::WriteOptions;
use super::reuse::Reuse;
use super::staged::Staged;
use super::streams::Plan;
use crate::error::{Contention, Error, Result};
use crate::memory::HUGE_PAGE;
use crate::table::links::{Before, Next};
use crate::table::ring::{Pick, Ring, Ticket};
use crate::table::schema::TREE_BLOCK;
use crate::table::stamp::Holder;
use crate::table::tree::Leaf;

const CHUNK_ROWS: usize = 256;
const CHUNK_BYTES: usize = 1 << 20;
/// Writers that are merely descheduled can hold every slot of a very small table for a moment.
const FRUITLESS_LAPS: u32 = 500;
const PAUSE: Duration = Duration::from_millis(1);

/// Returns each row's slot and, with a plan, its ticket.
pub(super) fn append(
    ring: Ring,
    holder: Holder,
    staged: &Staged,
    plan: Option<&Plan>,
    options: &WriteOptions,
) -> Result<(Vec<u64>, Vec<Ticket>)> {
    let stock = ring.stock();
    // All writers together hide at most a quarter of the table.
    let share = ring.capacity as usize / (4 * ring.table.seats().len().max(1));
    let row_bytes = staged.columns.iter().map(|column| column.len()).sum::<usize>() / staged.rows;
    let chunk = share.min(CHUNK_ROWS).min(CHUNK_BYTES / row_bytes.max(1)).max(1);
    let default = default_priority(ring, staged, options);
    let mut reuse = stock.filter(|stock| stock.rules.reuses_slots).map(Reuse::new);

    let (mut slots, mut tickets) = (Vec::with_capacity(staged.rows), Vec::new());
    let mut held = Vec::with_capacity(chunk.min(staged.rows));
    let (mut skipped, mut laps) = (0, 0);
    while slots.len() < staged.rows {
        if skipped >= ring.capacity {
            (skipped, laps) = (0, laps + 1);
            if laps > FRUITLESS_LAPS {
                return Err(Error::Busy(Contention::SlotsHeld {
                    capacity: ring.capacity,
                    written: slots.len(),
                    rows: staged.rows,
                }));
            }
            std::thread::sleep(PAUSE);
        }
        let (done, count) = (slots.len(), chunk.min(staged.rows - slots.len()));
        let _busy = ring.table.busy(holder, count);
        fail_point!("append.flagged");
        let fresh = match &mut reuse {
            Some(reuse) => {
                reuse.take_any(holder, count, &slots, &mut held);
                false
            }
            None => take(ring, ring.claim(count), holder, &mut held),
        };
        if held.is_empty() {
            skipped += count as u64;
            continue;
        }
        skipped = 0;
        slots.extend(held.iter().map(|row| row.slot as u64));
        if plan.is_some() {
            tickets.extend(held.iter().map(|row| row.ticket));
        }
        fail_point!("append.held");
        fill(ring, staged, &held, done, fresh, plan.map(|plan| (plan, &tickets[..])));
        stock.iter().for_each(|stock| held.iter().for_each(|&row| stock.renew(row)));
        fail_point!("append.copied");
        staged.set_checksums(ring, &held, done);
        fail_point!("append.checksummed");
        publish(ring, staged, &held, done, default);
        stock.inspect(|stock| stock.recount(held.iter().map(|row| row.slot)));
        if let Some(plan) = plan {
            close_links(ring, plan, &tickets, done, |_| true);
        }
        fail_point!("append.linked");
        ring.header.written.fetch_add(held.len() as u64, Relaxed);
        ring.evict();
    }
    Ok((slots, tickets))
}

/// The priority of those rows that come without one.
#[inline]
pub(super) fn default_priority(ring: Ring, staged: &Staged, options: &WriteOptions) -> f32 {
    let is_needed =
        staged.priorities.is_empty() || staged.priorities.iter().any(|priority| priority.is_nan());
    if is_needed { options.default_priority(ring, staged.rows) } else { 1.0 }
}

/// Puts the rows from `done` on into the held slots. `links` has the tickets of the write so far.
#[inline]
pub(super) fn fill(
    ring: Ring,
    staged: &Staged,
    held: &[Pick],
    done: usize,
    fresh: bool,
    links: Option<(&Plan, &[Ticket])>,
) {
    staged.copy(ring, held, done, fresh);
    for (row, &blob) in held.iter().zip(staged.blobs.get(done..).unwrap_or_default()) {
        ring.set_blob(row.slot, blob);
        ring.count_bytes(row.slot, blob);
    }
    if let Some((plan, tickets)) = links {
        for (index, &row) in (done..).zip(held) {
            ring.start_links(row, plan.previous(index, tickets), plan.steps[index].ends);
        }
    }
}

/// Leads to each of the rows from `done` on from the one before it, if that is `meant`.
#[inline]
pub(super) fn close_links(
    ring: Ring,
    plan: &Plan,
    tickets: &[Ticket],
    done: usize,
    meant: impl Fn(Ticket) -> bool,
) {
    for (index, &ticket) in tickets.iter().enumerate().skip(done) {
        if let Before::Row(previous) = plan.previous(index, tickets)
            && meant(previous)
        {
            ring.close_link(previous, Next::Row { ticket, same: plan.steps[index].repeats });
        }
    }
}

/// Takes those slots of claimed `tickets` that are free. Returns whether the slots are new.
#[inline]
pub(super) fn take(ring: Ring, tickets: Range<u64>, holder: Holder, held: &mut Vec<Pick>) -> bool {
    let count = (tickets.end - tickets.start) as usize;
    if tickets.start < ring.header.origin.get() + ring.capacity && !ring.table.is_on_disk() {
        let start = ring.slot_of(Ticket(tickets.start));
        enlarge_pages(ring, start..(ring.capacity as usize).min(start + count));
    }
    ring.take_all(tickets, holder, held)
}

/// Prepares the memory of slots that are being filled for the first time.
fn enlarge_pages(ring: Ring, slots: Range<usize>) {
    let (layout, capacity) = (ring.layout, ring.capacity as usize);
    let region = |offset: usize, stride: usize, entered: &Range<usize>, count: usize| {
        // A table that is barely used takes no more memory than its rows.
        if entered.end * stride >= HUGE_PAGE / 2 {
            ring.map.enlarge_pages(
                offset + entered.start * stride..offset + entered.end * stride,
                offset + count * stride,
            );
        }
    };
    region(0, layout.stride, &slots, capacity);
    for field in layout.fields.iter().filter(|field| field.is_column()) {
        region(field.offset, field.stride, &slots, capacity);
    }
    if ring.tree().is_some() {
        region(
            layout.tree,
            TREE_BLOCK,
            &(slots.start.div_ceil(16)..slots.end.div_ceil(16)),
            (layout.arena - layout.tree) / TREE_BLOCK,
        );
    }
}

/// Sets the rows' priorities and then lets readers see them.
#[inline]
pub(super) fn publish(ring: Ring, staged: &Staged, held: &[Pick], done: usize, default: f32) {
    let slots = || held.iter().map(|row| row.slot as u32).collect::<Vec<_>>();
    let tree = ring.tree();
    if let Some(tree) = tree {
        let mut greatest = 0f32;
        for (index, row) in (done..).zip(held) {
            let priority =
                staged.priorities.get(index).copied().filter(|given| !given.is_nan()).unwrap_or(default);
            greatest = greatest.max(priority);
            tree.leaf(row.slot).store(Leaf::new(ring.generation(row.ticket), priority).0, Release);
            fail_point!("append.leaf_set");
        }
        ring.note_priority(greatest);
        tree.refresh(&slots());
    }
    for row in held {
        row.stamp.publish(ring.stamp(row.slot));
        fail_point!("append.row_published");
    }
    // Whoever expired these rows, or began to keep priorities, while they were held had to pass them over.
    std::sync::atomic::fence(SeqCst);
    let has_expired = || held.iter().map(|row| row.ticket.0).min() < Some(ring.window().start);
    if (tree.is_none() && ring.tree().is_some())
        || ((tree.is_some() || ring.layout.uses != 0) && has_expired())
    {
        ring.reconcile(&slots());
    }
}
