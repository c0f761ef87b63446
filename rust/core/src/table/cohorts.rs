//! The groups of a grouped queue.
//!
//! Each row has a key and a number in the order of arrival. The unread rows of one key, in that order, make one
//! group after another, and any left over are a *fragment*. Groups leave whole, so every process counts alike.
//! A writer gives a key of its own to a group that it writes whole. While it may have rows in a fragment its seat
//! says so, and if it is then found dead the fragment is dropped before a later row can join it.

use std::collections::{HashMap, HashSet};
use std::sync::atomic::Ordering::*;

use super::file::Table;
use super::marks::State;
use super::ring::{Pick, Ring};
use super::stamp::{Holder, SEATS};
use super::stock::Stock;
use super::uses::Uses;
use crate::error::Result;

/// One process's stay in one seat, as a word that is not zero.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct Signature(pub u64);

impl Signature {
    fn is_alive(self, table: &Table) -> bool {
        let (seat, stay) = (self.0 as usize % SEATS, self.0 / SEATS as u64);
        stay != 0 && table.is_alive(Holder::new(seat, stay - 1))
    }
}

#[derive(Clone, Copy)]
struct Member {
    arrival: u64,
    key: u64,
    ticket: u64,
    writer: Signature,
}

/// The unread rows at one moment. Both lists are oldest first.
pub(crate) struct Cohorts {
    pub groups: Vec<Vec<u64>>,
    fragments: Vec<Vec<Member>>,
}

/// Keeps a copy that is made beside readers and writers from having part of a group, which later rows would join.
pub(super) struct Cut<'a> {
    source: Stock<'a>,
    calm: Option<u64>,
    cohorts: Cohorts,
    /// Each row that the copy has as unread, by its ticket in the source.
    copied: HashMap<u64, Pick>,
}

impl<'a> Cut<'a> {
    /// None unless both are grouped queues.
    pub fn new(source: Ring<'a>, copy: Ring) -> Option<Self> {
        let source = source.stock().filter(|_| source.layout.group != 0 && copy.layout.group != 0)?;
        Some(Self { source, calm: source.calm(), cohorts: source.cohorts(), copied: HashMap::new() })
    }

    pub fn note(&mut self, ticket: u64, copy: Ring, placed: Pick) {
        self.copied.extend(copy.is_unread(placed).then_some((ticket, placed)));
    }

    /// Leaves unread only the groups and fragments that were there at the start, and were copied whole. The caller
    /// counts the rows again.
    pub fn trim(self, copy: Ring) {
        if self.calm.is_some() && self.calm == self.source.calm() {
            return;
        }
        let Cohorts { groups, fragments } = self.cohorts;
        let fragments = fragments.iter().map(|rows| rows.iter().map(|row| row.ticket).collect());
        let is_whole = |tickets: &Vec<u64>| tickets.iter().all(|ticket| self.copied.contains_key(ticket));
        let kept: HashSet<u64> = groups.into_iter().chain(fragments).filter(is_whole).flatten().collect();
        for (_, row) in self.copied.iter().filter(|(ticket, _)| !kept.contains(ticket)) {
            copy.uses(row.slot).store(Uses::new(copy.generation(row.ticket), 0).0, SeqCst);
        }
    }
}

impl Stock<'_> {
    /// The unread rows that had arrived when the call began, with all or none of those of any one decision.
    fn members(&self) -> Vec<Member> {
        let ring = self.ring;
        loop {
            // A write marks its rows before it numbers them, so every row before this has its mark by now.
            let arrived = ring.header.consumers.arrivals.load(SeqCst);
            let (mut members, mut coming) = (Vec::new(), Vec::new());
            for slot in self.occupied() {
                let ticket = ring.ticket(slot).load(SeqCst);
                match self.state(ticket) {
                    State::Unread if ticket % ring.capacity == slot as u64 => {
                        let [key, arrival, writer] =
                            [0, 8, 16].map(|at| ring.word(slot, ring.layout.group + at).load(SeqCst));
                        let member = Member { arrival, key, ticket, writer: Signature(writer) };
                        members.extend((arrival < arrived).then_some(member));
                    }
                    State::Coming => coming.push(ticket),
                    _ => {}
                }
            }
            let is_late = |&ticket: &u64| {
                let slot = (ticket % ring.capacity) as usize;
                self.state(ticket) == State::Unread
                    && ring.word(slot, ring.layout.group + 8).load(SeqCst) < arrived
            };
            if coming.iter().any(is_late) {
                continue;
            }
            let mut before = usize::MAX;
            while std::mem::replace(&mut before, members.len()) != members.len() {
                members.retain(|member| self.state(member.ticket) == State::Unread);
            }
            members.sort_unstable_by_key(|member| member.arrival);
            return members;
        }
    }

    pub fn cohorts(&self) -> Cohorts {
        let size = self.rules.grouping().map_or(1, |grouping| grouping.size);
        let (mut groups, mut open) = (Vec::new(), HashMap::<u64, Vec<Member>>::new());
        for member in self.members() {
            let rows = open.entry(member.key).or_default();
            rows.push(member);
            if rows.len() == size {
                groups.push(rows.drain(..).map(|member| member.ticket).collect());
            }
        }
        let mut fragments: Vec<_> = open.into_values().filter(|rows| !rows.is_empty()).collect();
        fragments.sort_unstable_by_key(|rows| rows[0].arrival);
        Cohorts { groups, fragments }
    }

    fn drop_fragments<'f>(&self, fragments: impl Iterator<Item = &'f Vec<Member>>) -> Result<bool> {
        let tickets: Vec<u64> = fragments.flatten().map(|member| member.ticket).collect();
        self.discard(&tickets, &self.ring.header.consumers.dropped)
    }

    /// Drops the fragments of writers that were killed.
    pub fn drop_orphans(&self) -> Result<()> {
        let table = self.ring.table;
        for seat in table.seats() {
            loop {
                let writer = Signature(seat.fragments.load(SeqCst));
                if writer.0 == 0 || writer.is_alive(table) {
                    break;
                }
                let fragments = self.cohorts().fragments;
                let is_orphan = |rows: &&Vec<Member>| rows.iter().any(|member| member.writer == writer);
                fail_point!("orphans.found");
                if self.drop_fragments(fragments.iter().filter(is_orphan))? {
                    fail_point!("orphans.dropped");
                    let _ = seat.fragments.compare_exchange(writer.0, 0, SeqCst, SeqCst);
                }
            }
        }
        Ok(())
    }

    /// Frees about `slots` slots of a queue that has no whole group, from the oldest fragments whose writers have
    /// all gone.
    pub fn drop_abandoned(&self, mut slots: usize) -> Result<()> {
        let Cohorts { groups, fragments } = self.cohorts();
        let is_abandoned = |rows: &&Vec<Member>| {
            groups.is_empty() && !rows.iter().any(|row| row.writer.is_alive(self.ring.table))
        };
        let is_needed = |rows: &&Vec<Member>| {
            let was_short = slots > 0;
            slots = slots.saturating_sub(rows.len());
            was_short
        };
        self.drop_fragments(fragments.iter().filter(is_abandoned).take_while(is_needed)).map(drop)
    }

    /// Says that this process is about to write part of a group, and returns what its rows carry.
    pub fn sign(&self, holder: Holder) -> Result<Signature> {
        self.drop_orphans()?;
        let seat = &self.ring.header.seats[holder.seat];
        let own =
            seat.incarnation.load(SeqCst).wrapping_add(1).wrapping_mul(SEATS as u64) + holder.seat as u64;
        seat.fragments.store(own, SeqCst);
        fail_point!("fragments.signed");
        Ok(Signature(own))
    }
}

impl Table {
    /// For a writer that has long been waiting to write `rows` rows: drops the abandoned fragments that are in its
    /// way, as a reader would. Returns how many rows are in fragments, if those alone leave it no room, or else 0.
    pub fn unjam(&self, rows: usize) -> Result<usize> {
        let stock = self.ring()?.and_then(|ring| ring.stock());
        let Some(stock) = stock.filter(|stock| stock.rules.grouping().is_some()) else { return Ok(0) };
        let room = (self.capacity() as usize).saturating_sub(rows);
        stock.drop_abandoned(stock.len().saturating_sub(room))?;
        let Cohorts { groups, fragments } = stock.cohorts();
        let unfinished = fragments.iter().map(Vec::len).sum();
        Ok(if groups.is_empty() && unfinished > room { unfinished } else { 0 })
    }

    /// Leaves the groups that this process has begun for others to finish. Without this, its end counts as a kill.
    pub fn hand_over_groups(&self) {
        let Some(own) = self.seating().own.get() else { return };
        let word = &self.header().seats[own.seat].fragments;
        // It may still be that of the seat's last holder.
        if Signature(word.load(SeqCst)).is_alive(self) {
            word.store(0, SeqCst);
        }
    }
}
