//! Linking rows that were written without links, at a cost that follows the rows written since the last look.
//!
//! An episode's rows must be met in order, so it stops before a ticket in flight. One that stays so, as under a
//! stopped writer, counts as a hole after a moment.

use std::time::{Duration, Instant};

use xxhash_rust::xxh3::xxh3_64;

use super::cell::{Cell, Found};
use super::file::Table;
use super::inference::{Clues, Finding};
use super::links::{Back, Next};
use super::overlay::{Overlay, Progress};
use super::ring::{Pick, Ring, Ticket};
use super::schema::Episodes;
use crate::error::{Result, refuse};
use crate::fork::lock;
use crate::row::Path;
use crate::row::skeleton::Skeleton;

const LONGEST_STALL: Duration = Duration::from_millis(50);
const WAY_OUT: &str = "Build the buffer that needs links on a new storage, and extend it with these rows, oldest \
                       first, saying which environment each is from with stream=.";

impl Table {
    /// Refuses rows that neither have nor decide the links that `keys` ask for.
    pub fn require_links(&self, keys: &Episodes) -> Result<()> {
        self.ring()?.map_or(Ok(()), |ring| ring.linked_by(keys).map(drop))
    }

    /// For each slot, a name for its row's episode (with `keys.across`, its stream) and the row's number there.
    /// Where earlier steps may be lost, the numbers start at one.
    pub fn places_in_episodes(&self, keys: &Episodes) -> Result<Vec<[i64; 2]>> {
        let Some(ring) = self.ring()? else { return Ok(Vec::new()) };
        let ring = ring.linked_by(keys)?;
        let (window, mut places) = (ring.window(), vec![[-1, 1]; self.used()?]);
        for row in window.clone().filter_map(|ticket| ring.find(Ticket(ticket), 0)) {
            let across = || keys.across.then(|| ring.before_reset(row, window.start))?;
            let before = ring.predecessor(row, window.start).or_else(across);
            let place = match before.and_then(|before| places.get(before.slot)) {
                Some(&[name, step]) if name >= 0 => [name, step + 1],
                _ => [row.ticket.0 as i64, (!ring.starts_episode(row)).into()],
            };
            if let Some(own) = places.get_mut(row.slot) {
                *own = place;
            }
        }
        Ok(places)
    }
}

impl<'a> Ring<'a> {
    /// The same rows with links: their own, or else those that their ids and flags decide.
    pub fn linked_by(self, keys: &Episodes) -> Result<Self> {
        let settings = &self.body.schema.settings;
        if keys.across && !settings.episodes.as_ref().is_some_and(|own| own.across) {
            refuse!(
                "These rows were written without across_episodes, and do not say which environment goes on after \
                 a reset. {WAY_OUT}"
            );
        } else if self.layout.next != 0 {
            return Ok(self);
        } else if self.reuses_slots() {
            refuse!(
                "A table that ranks or consumes its rows has lost their order, so they cannot be linked."
            );
        }
        let overlay = self.table.overlays.get().by(keys, self.capacity as usize)?;
        let progress = &mut *lock(&overlay.progress);
        self.catch_up(overlay, keys, progress)?;
        if let Some((why, ticket)) = progress.inference.ambiguity(self.window().start) {
            refuse!(
                "These rows were written without links between the steps of an episode, and do not decide them: \
                 {why} (see slot {}). {WAY_OUT}",
                self.slot_of(Ticket(ticket))
            );
        }
        Ok(self.with_overlay(overlay))
    }

    /// Whether links are kept beside the slots, and this ticket's turn to get them has not come.
    pub fn awaits_links(&self, ticket: u64) -> bool {
        self.overlay.is_some_and(|overlay| ticket >= lock(&overlay.progress).next)
    }

    /// Ends an open episode at its `last` row, wherever the links are kept. False if that row has no open link.
    pub fn cut_short(&self, last: Pick) -> bool {
        let _alone = self.overlay.map(|overlay| lock(&overlay.progress));
        let is_open = self.is_linked(last) && self.next(last.slot) == Next::Open(last.ticket);
        match self.overlay {
            _ if !is_open => {}
            Some(overlay) => self.change_links(overlay, last.ticket.0, |_, back| (Next::End.encode(), back)),
            None => self.close_link(last.ticket, Next::End),
        }
        is_open
    }

    fn catch_up(&self, overlay: &Overlay, keys: &Episodes, progress: &mut Progress) -> Result<()> {
        let (origin, written, window) = (self.table.origin(), self.table.written(), self.window());
        if progress.origin != Some(origin) {
            *progress = Progress { origin: Some(origin), ..Progress::default() };
            // A checkpoint's rows may start at ticket zero, whatever came before them.
            if written > window.end - window.start {
                progress.inference.lose_until(window.start);
            }
        }
        if progress.next < window.start {
            progress.inference.lose_until(window.start);
            progress.next = window.start;
        }
        let (mut clues, mut cell) = (Clues::default(), Cell::default());
        let mut read = |ticket: u64, clues: &mut Clues| match self.find(Ticket(ticket), 0) {
            Some(row) => self.read_clues(row, keys, clues, &mut cell).map(|whole| whole.then_some(row)),
            None => Ok(None),
        };
        // A long write, such as a load, has not stalled while its rows keep coming.
        progress.stalled = progress.stalled.filter(|_| self.find(Ticket(progress.next), 0).is_none());
        while progress.next < window.end {
            let ticket = progress.next;
            self.prefetch(self.slot_of(Ticket(ticket + 8)));
            let mut row = read(ticket, &mut clues)?;
            if row.is_none() {
                if ticket >= self.window().start && self.is_awaited(ticket, window.end, progress)? {
                    break;
                }
                row = read(ticket, &mut clues)?;
            }
            match row {
                Some(row) => self.add_links(overlay, row, progress.inference.place(ticket, &clues), &clues),
                None => progress.inference.lose_until(ticket + 1),
            }
            progress.next += 1;
        }
        for ticket in progress.inference.settle(window.start, progress.next) {
            self.change_links(overlay, ticket, |next, _| (next, 0));
        }
        Ok(())
    }

    /// Whether a ticket without a row may be about to get one.
    fn is_awaited(&self, ticket: u64, head: u64, progress: &mut Progress) -> Result<bool> {
        let stalled = progress.stalled.filter(|&(until, _)| ticket < until);
        if stalled.is_some_and(|(_, since)| since.elapsed() >= LONGEST_STALL)
            || self.table.repair()?.is_none()
        {
            return Ok(false);
        }
        progress.stalled = stalled.or_else(|| Some((head, Instant::now())));
        Ok(true)
    }

    /// False if the row changed meanwhile.
    fn read_clues(&self, row: Pick, keys: &Episodes, clues: &mut Clues, cell: &mut Cell) -> Result<bool> {
        let skeleton = match self.body.schema.settings.heterogeneous {
            true => self.read_head(self.blob(row.slot)).map(|head| head.skeleton),
            false => Skeleton::cached(&self.body.schema.form.skeleton),
        };
        if !self.is_intact(&[row]) {
            return Ok(false);
        }
        let (skeleton, mut is_whole) = (skeleton?, true);
        let is_named = |key: &&Path| keys.id_keys.contains(key) || keys.end_keys.contains(key);
        if let Some(key) = keys.required.iter().filter(is_named).find(|key| skeleton.find(key).is_none()) {
            refuse!("This buffer needs {key} in its rows, and those that are stored lack it.");
        }
        let mut has = |path: &Path, cell: &mut Cell| -> Result<bool> {
            let found = skeleton.find(path).map(|_| self.read_cell(row, path, cell)).transpose()?;
            is_whole &= found != Some(Found::Changed);
            Ok(found == Some(Found::Entry))
        };
        (clues.id, clues.ends) = (None, None);
        if let Some(key) = keys.id_keys.iter().find(|key| skeleton.find(key).is_some()) {
            clues.id = has(key, cell)?.then(|| cell.identity());
        }
        for key in &keys.end_keys {
            clues.ends = clues.ends.max(has(key, cell)?.then(|| cell.any()));
        }
        clues.starts = has(&keys.init_key, cell)?.then(|| cell.any());
        clues.pairs.clear();
        for pair in skeleton.next_pairs() {
            let mut hashes = [None; 2];
            for (hash, leaf) in hashes.iter_mut().zip(pair.leaves) {
                *hash = has(&skeleton.paths()[leaf].0, cell)?.then(|| xxh3_64(&cell.bytes));
            }
            if let [Some(own), Some(next)] = hashes {
                clues.pairs.push((pair.name, [own, next], pair.is_float || cell.bytes.len() >= 64));
            }
        }
        Ok(is_whole)
    }

    fn add_links(&self, overlay: &Overlay, row: Pick, finding: Finding, clues: &Clues) {
        let following = Next::Row { ticket: row.ticket, same: false };
        let (back, closed) = match finding {
            Finding::Starts(open) => (0, open.map(|open| (open, Next::End))),
            Finding::Follows(before) if row.ticket.0 - before < self.capacity => {
                ((row.ticket.0 - before) as u32, Some((before, following)))
            }
            _ => (Back::UNKNOWN.0, None),
        };
        let next = if clues.ends == Some(true) { Next::End } else { Next::Open(row.ticket) };
        overlay.set(row.slot, self.generation(row.ticket), next.encode(), back);
        if let Some((ticket, next)) = closed {
            self.change_links(overlay, ticket, |_, back| (next.encode(), back));
        }
    }

    fn change_links(&self, overlay: &Overlay, ticket: u64, change: impl FnOnce(u64, u32) -> (u64, u32)) {
        let (slot, generation) = (self.slot_of(Ticket(ticket)), self.generation(Ticket(ticket)));
        if let Some((next, back)) = overlay.get(slot, generation).map(|(next, back)| change(next, back)) {
            overlay.set(slot, generation, next, back);
        }
    }
}
