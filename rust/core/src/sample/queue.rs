//! Drawing from a queue: the oldest unread rows, or the oldest whole groups, but for those that are stale.

use std::time::Duration;

use super::reader::Reader;
use super::request::Recipe;
use super::steps::Walk;
use crate::error::{Error, NothingToDraw, Result, refuse};
use crate::fork::lock;
use crate::row::Path;
use crate::table::cell::{Cell, Found};
use crate::table::marks::State;
use crate::table::patience::Patience;
use crate::table::ring::{Pick, Ring, Ticket};
use crate::table::stock::Stock;

/// How long an unread row that is in a writer's way may be hidden by an update.
const HIDDEN: Duration = Duration::from_millis(250);

/// Keeps rows that cannot be given from holding up a plain queue's writers for ever. One that only lacks later
/// steps has its window cut short, and any other is dropped. Returns whether it changed anything.
pub(super) fn make_way(walk: Walk, stock: Stock) -> Result<bool> {
    let is_plain = stock.rules.queue.is_some() && !stock.rules.reuses_slots;
    let Some(blocker) = is_plain.then(|| stock.blocker()).flatten() else { return Ok(false) };
    stock.ring.table.require_writable()?;
    let (ring, steps) = (walk.ring, walk.steps.n_step.map_or(1, |(steps, _)| steps));
    let (mut patience, mut is_changed) = (Patience::new(HIDDEN), false);
    let mut is_stuck = |&ticket: &u64| loop {
        let (is_due, row) = (!ring.awaits_links(ticket), ring.find(Ticket(ticket), walk.oldest));
        if !is_due || stock.state(ticket) != State::Unread || row.is_some_and(|row| walk.is_usable(row)) {
            break false;
        }
        match std::iter::successors(row, |&row| ring.successor(row, 0)).take(steps).enumerate().last() {
            Some((later, last)) if later + 1 < steps && ring.cut_short(last) => is_changed = true,
            _ => break true,
        }
    };
    // An update hides a row for a moment. So one is lost only if it is stuck at every look, of which the last was
    // undisturbed or came after a long wait.
    let mut lost: Vec<u64> = (ring.window().start..=blocker).filter(&mut is_stuck).collect();
    while !lost.is_empty() && stock.undisturbed(|| lost.retain(&mut is_stuck)).is_none() && patience.pauses()
    {
        ring.table.repair()?;
        lost.retain(&mut is_stuck);
    }
    stock.discard(&lost, &ring.header.consumers.dropped)?;
    Ok(is_changed || !lost.is_empty())
}

/// One look at a queue.
struct Look<'a> {
    stock: Stock<'a>,
    walk: Walk<'a>,
    /// Where a row's version is, and the least that is not stale.
    fresh: Option<(&'a Path, f64)>,
    cell: Cell,
    rows: Vec<Pick>,
    stale: Vec<u64>,
}

impl Look<'_> {
    /// None if the row changed meanwhile.
    #[inline]
    fn is_stale(&mut self, row: Pick) -> Result<Option<bool>> {
        let Some((key, least)) = self.fresh else { return Ok(Some(false)) };
        let versions = match self.stock.ring.read_cell(row, key, &mut self.cell)? {
            Found::Changed => return Ok(None),
            Found::Entry => {
                self.cell.reals().filter(|all| !all.is_empty() && !all.iter().any(|each| each.is_nan()))
            }
            Found::Nothing => None,
        };
        let Some(versions) = versions else {
            refuse!(
                "max_staleness needs each row's version at {key}, but the row in slot {} has no number there. Nothing \
                 was consumed. Give the right version_key, or set max_staleness to -1.",
                row.slot
            )
        };
        Ok(Some(versions.into_iter().any(|version| version < least)))
    }

    /// The unread row of this ticket, if it can be given now.
    #[inline]
    fn usable(&self, ticket: u64) -> Option<Pick> {
        self.stock
            .ring
            .find(Ticket(ticket), self.walk.oldest)
            .filter(|&row| row.ticket.0 == ticket && self.walk.is_usable(row))
    }

    /// Lists up to `size` rows. False if some that it passed over have turned up since, and should come first.
    fn oldest_rows(&mut self, size: usize) -> Result<bool> {
        let (stock, window) = (self.stock, self.stock.ring.window());
        let backlog = &mut *lock(&stock.ring.table.consumer.get().backlog);
        // If this look fails, the next starts again from the window's first ticket.
        let (earlier, next) = (std::mem::take(&mut backlog.passed), std::mem::take(&mut backlog.next));
        let (mut earlier, mut later) = (earlier.into_iter(), next.max(window.start)..window.end);
        let (mut passed, mut skipped, mut overtaken) =
            (Vec::with_capacity(self.rows.capacity()), Vec::new(), 0);
        while self.rows.len() < size
            && let Some(ticket) = earlier.next().or_else(|| later.next())
        {
            let row = match stock.state(ticket) {
                State::Spent => continue,
                State::Coming => None,
                State::Unread => {
                    // The rows that this one completes have been passed over, and must come first.
                    if !skipped.is_empty() {
                        stock.ring.finish_link(Ticket(ticket));
                    }
                    self.usable(ticket)
                }
            };
            passed.push(ticket);
            match (row, row.map_or(Ok(None), |row| self.is_stale(row))?) {
                (_, Some(true)) => self.stale.push(ticket),
                (Some(row), Some(false)) => {
                    self.rows.push(row);
                    overtaken = skipped.len();
                }
                _ => skipped.push(ticket),
            }
        }
        passed.extend(earlier);
        (backlog.passed, backlog.next) = (passed, later.start);
        let has_come = |&ticket: &u64| stock.state(ticket) == State::Unread && self.usable(ticket).is_some();
        Ok(!skipped[..overtaken].iter().any(has_come))
    }

    /// Lists up to `size` rows of whole groups. It looks at every unread row only when the groups that it found
    /// last time are too few.
    fn oldest_groups(&mut self, size: usize) -> Result<bool> {
        let stock = self.stock;
        let groups = &mut lock(&stock.ring.table.consumer.get().backlog).groups;
        for is_current in [false, true] {
            if is_current {
                *groups = stock.cohorts().groups.into();
            }
            self.rows.clear();
            self.stale.clear();
            let mut place = 0;
            while let Some(group) = groups.get(place).filter(|_| self.rows.len() < size) {
                if group.iter().any(|&ticket| stock.state(ticket) != State::Unread) {
                    groups.remove(place);
                    continue;
                }
                let start = self.rows.len();
                let (mut is_whole, mut is_stale) = (true, false);
                for &ticket in group {
                    let row = self.usable(ticket);
                    let verdict = row.map_or(Ok(None), |row| self.is_stale(row))?;
                    (is_whole, is_stale) = (is_whole && verdict.is_some(), is_stale || verdict == Some(true));
                    self.rows.extend(row);
                }
                if is_stale || !is_whole {
                    self.rows.truncate(start);
                    self.stale.extend(group.iter().filter(|_| is_stale));
                }
                place += 1;
            }
            if self.rows.len() == size {
                break;
            }
        }
        Ok(true)
    }
}

/// The rows of the next batch, after dropping those that are stale. With `whole`, fewer than `size` will do only if
/// no more can come before these have gone.
fn choose(ring: Ring, recipe: &Recipe, size: usize, whole: bool) -> Result<Vec<Pick>> {
    let Some(stock) = ring.stock().filter(|stock| stock.rules.queue.is_some()) else {
        refuse!("This table's first write did not make it a queue, so a QueueSampler cannot draw from it.")
    };
    let group = stock.rules.grouping().map(|groups| groups.size);
    if let Some(group) = group.filter(|&group| !size.is_multiple_of(group)) {
        refuse!("The batch size, {size}, counts rows, so it must be a multiple of group_size, {group}.");
    }
    let fresh = recipe
        .queue
        .as_ref()
        .map(|own| (&own.version_key, own.cutoff.get()))
        .filter(|own| own.1 > f64::NEG_INFINITY);
    loop {
        let walk = Walk { ring, steps: &recipe.steps, oldest: ring.window().start };
        let rows = Vec::with_capacity(size.min(ring.used()));
        let mut look = Look { stock, walk, fresh, cell: Cell::default(), rows, stale: Vec::new() };
        let is_in_order = if group.is_some() { look.oldest_groups(size) } else { look.oldest_rows(size) }?;
        if !is_in_order || !stock.discard(&look.stale, &ring.header.consumers.stale)? {
            continue;
        } else if look.rows.len() == size {
            return Ok(look.rows);
        }
        ring.table.repair_if_due()?;
        let is_in_the_way = if group.is_some() {
            stock.drop_orphans()?;
            if look.rows.is_empty() && stock.shortfall() > 0 {
                stock.drop_abandoned(stock.shortfall())?;
            }
            stock.shortfall() > 0
        } else if make_way(walk, stock)? {
            continue;
        } else {
            stock.blocker().is_some()
        };
        return match stock.len() {
            _ if !look.rows.is_empty() && (is_in_the_way || !whole) => Ok(look.rows),
            0 => Err(Error::Empty(NothingToDraw::NothingUnread)),
            unread => Err(Error::Empty(NothingToDraw::UnreadIncomplete(unread))),
        };
    }
}

/// Refuses a sampler that would leave rows in a queue for ever, or take its groups apart.
#[inline]
pub(super) fn require_fit(ring: Ring, recipe: &Recipe) -> Result<()> {
    if ring.layout.uses == 0 {
        return Ok(());
    } else if recipe.slices.is_some() && recipe.steps.reach.span[0] > 0 {
        refuse!(
            "This table consumes its rows, so its slices cannot have a left span: two would start at one row."
        );
    }
    let queue = ring.body.schema.settings.consumption.as_ref().and_then(|rules| rules.queue.as_ref());
    if queue
        .is_some_and(|queue| recipe.slices.is_some() || (queue.groups.is_some() && recipe.queue.is_none()))
    {
        refuse!(
            "This table is a queue, and this sampler would not take all its rows or whole groups. Use a QueueSampler."
        );
    }
    Ok(())
}

pub(super) fn has_rows(ring: Ring, recipe: &Recipe) -> Result<bool> {
    let least = ring.stock().and_then(|stock| stock.rules.grouping()).map_or(1, |groups| groups.size);
    match choose(recipe.steps.linked(ring)?, recipe, least, false) {
        Err(Error::Empty(_)) => Ok(false),
        other => other.map(|_| true),
    }
}

pub(super) fn fill(reader: &mut Reader) -> Result<()> {
    loop {
        reader.clear();
        let rows = choose(reader.ring, reader.recipe, reader.wanted, reader.request.whole)?;
        // Another reader may have taken some, and a writer their slots.
        if reader.take_exactly(&rows)? {
            return Ok(());
        }
    }
}
