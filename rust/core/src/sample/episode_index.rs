//! One process's list of the stored steps of each episode, so that any step of a row's episode is one look away.
//!
//! Links lead only to neighbours, and a walk along them would cost as much as the episode is long. Each row is
//! added once, from its link to the row before it. The index holds tickets alone: a row is still checked when it
//! is read.

use std::collections::{BTreeMap, VecDeque};

use crate::buffer::afford;
use crate::error::Result;
use crate::table::follow::{Event, Follower};
use crate::table::ring::{Ring, Ticket};

/// Where a row is listed. Steps are numbered modulo 2³², which is more than a table has rows.
#[derive(Clone, Copy, PartialEq)]
struct Listing {
    episode: u32,
    step: u32,
}

const UNLISTED: Listing = Listing { episode: u32::MAX, step: 0 };

#[derive(Default)]
struct Episode {
    /// The number of its oldest stored step.
    first: u32,
    tickets: VecDeque<Ticket>,
}

/// A row among the stored steps of its episode, which are in order.
#[derive(Clone, Copy)]
pub(super) struct Step<'a> {
    pub episode: u32,
    pub tickets: &'a VecDeque<Ticket>,
    pub position: usize,
}

#[derive(Default)]
pub(super) struct StoredEpisodes {
    /// One for each ticket from `oldest` on.
    listings: VecDeque<Listing>,
    oldest: u64,
    episodes: Vec<Episode>,
    unused: Vec<u32>,
    /// For a ticket that was in flight when the next row of its episode was added: that row.
    awaited: BTreeMap<Ticket, Ticket>,
}

#[derive(Default)]
pub(super) struct EpisodeIndex {
    follower: Follower,
    episodes: StoredEpisodes,
}

impl EpisodeIndex {
    /// The episodes as they are now, at a cost that follows the rows written since the last call.
    pub fn current(&mut self, ring: Ring) -> Result<&StoredEpisodes> {
        let (episodes, window) = (&mut self.episodes, ring.window());
        episodes.expire(window.start);
        afford(((window.end - window.start) as usize).saturating_sub(episodes.listings.len()), 32)?;
        self.follower.catch_up(ring, |event| {
            match event {
                Event::Reset => {
                    *episodes = StoredEpisodes { oldest: ring.window().start, ..StoredEpisodes::default() }
                }
                Event::Row(row) => {
                    episodes.expire((row.ticket.0 + 1).saturating_sub(ring.capacity));
                    let (is_linked, previous) = (ring.is_linked(row), ring.previous_ticket(row));
                    if !is_linked || !ring.is_intact(&[row]) {
                        return Ok(false);
                    }
                    episodes.add(row.ticket, previous);
                }
                _ => {}
            }
            Ok(true)
        })?;
        Ok(episodes)
    }
}

impl StoredEpisodes {
    #[inline]
    fn listing(&self, ticket: Ticket) -> Option<Listing> {
        self.listings.get(ticket.0.checked_sub(self.oldest)? as usize).copied().filter(|&own| own != UNLISTED)
    }

    #[inline]
    pub fn step(&self, ticket: Ticket) -> Option<Step<'_>> {
        let Listing { episode, step } = self.listing(ticket)?;
        let Episode { first, tickets } = &self.episodes[episode as usize];
        Some(Step { episode, tickets, position: step.wrapping_sub(*first) as usize })
    }

    /// Forgets the tickets before `oldest`.
    #[inline]
    fn expire(&mut self, oldest: u64) {
        if oldest <= self.oldest {
            return;
        }
        let count = self.listings.len().min((oldest - self.oldest) as usize);
        for listing in self.listings.drain(..count).filter(|&listing| listing != UNLISTED) {
            let episode = &mut self.episodes[listing.episode as usize];
            episode.tickets.pop_front();
            episode.first = episode.first.wrapping_add(1);
            if episode.tickets.is_empty() {
                *episode = Episode::default();
                self.unused.push(listing.episode);
            }
        }
        self.oldest = oldest;
        while let Some(gone) = self.awaited.first_entry().filter(|entry| entry.key().0 < oldest) {
            gone.remove();
        }
    }

    fn add(&mut self, ticket: Ticket, previous: Option<Ticket>) {
        let Some(place) = ticket.0.checked_sub(self.oldest).filter(|_| self.listing(ticket).is_none()) else {
            return;
        };
        self.listings.resize(self.listings.len().max(place as usize + 1), UNLISTED);
        // Only in a damaged file do two rows follow the same one.
        let before = previous.and_then(|previous| self.step(previous));
        let episode = before.filter(|step| step.position + 1 == step.tickets.len()).map(|step| step.episode);
        if before.is_none() {
            self.awaited.extend(previous.filter(|previous| previous.0 >= self.oldest).zip(Some(ticket)));
        }
        let episode = episode.or_else(|| self.unused.pop()).unwrap_or_else(|| {
            self.episodes.push(Episode::default());
            self.episodes.len() as u32 - 1
        });
        self.append(episode, ticket);
        if let Some(next) = self.awaited.remove(&ticket).and_then(|next| self.listing(next)) {
            self.join(episode, next.episode);
        }
    }

    fn append(&mut self, episode: u32, ticket: Ticket) {
        let Episode { first, tickets } = &mut self.episodes[episode as usize];
        let step = first.wrapping_add(tickets.len() as u32);
        self.listings[(ticket.0 - self.oldest) as usize] = Listing { episode, step };
        tickets.push_back(ticket);
    }

    fn prepend(&mut self, episode: u32, ticket: Ticket) {
        let Episode { first, tickets } = &mut self.episodes[episode as usize];
        *first = first.wrapping_sub(1);
        self.listings[(ticket.0 - self.oldest) as usize] = Listing { episode, step: *first };
        tickets.push_front(ticket);
    }

    /// Makes one episode of two parts, by moving the shorter.
    fn join(&mut self, earlier: u32, later: u32) {
        let len = |episode: u32| self.episodes[episode as usize].tickets.len();
        let moved = if len(earlier) < len(later) { earlier } else { later };
        let tickets = std::mem::take(&mut self.episodes[moved as usize]).tickets;
        match moved == later {
            true => tickets.into_iter().for_each(|ticket| self.append(earlier, ticket)),
            false => tickets.into_iter().rev().for_each(|ticket| self.prepend(later, ticket)),
        }
        self.unused.push(moved);
    }
}

#[cfg(test)]
mod tests {
    use rand::seq::SliceRandom;
    use rand::{RngExt, SeedableRng};

    use super::*;
    use crate::random::Random;

    #[test]
    fn rows_that_come_in_any_order_end_up_in_their_episodes() {
        for seed in 0..200 {
            let random = &mut Random::seed_from_u64(seed);
            // Each ticket's episode, in three streams whose episodes end now and then.
            let mut names = [0, 1, 2];
            let truth: Vec<u32> = (0..120)
                .map(|_| {
                    let name = &mut names[random.random_range(0..3)];
                    *name += 3 * u32::from(random.random_bool(0.1));
                    *name
                })
                .collect();
            let members = |of: u64, among: std::ops::Range<u64>| -> Vec<Ticket> {
                among.filter(|&other| truth[other as usize] == truth[of as usize]).map(Ticket).collect()
            };
            let mut episodes = StoredEpisodes::default();
            for end in (20..=120u64).step_by(20) {
                let (mut arrivals, oldest): (Vec<_>, _) = ((end - 20..end).collect(), end.saturating_sub(45));
                arrivals.shuffle(random);
                episodes.expire(oldest);
                for ticket in arrivals {
                    episodes.add(Ticket(ticket), members(ticket, 0..ticket).pop());
                }
                for ticket in oldest..end {
                    let step = episodes.step(Ticket(ticket)).unwrap();
                    assert_eq!(*step.tickets, members(ticket, oldest..end));
                    assert_eq!(step.tickets[step.position], Ticket(ticket));
                }
                assert!(episodes.awaited.is_empty());
            }
        }
    }
}
