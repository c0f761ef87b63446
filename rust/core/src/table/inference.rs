//! Which row continues which, judged from ids, end flags and observations alone.
//!
//! Rows that were stored without links do not say who wrote them. An id names an episode, unless two writers have
//! given it out; an episode's steps start from the `next` observation before them, unless that was normalized
//! anew. So each is checked against the other, and where they contradict each other there is an [`Ambiguity`].

use std::collections::{HashMap, HashSet};

/// How many `next` values are remembered that no row has started from.
const UNCLAIMED: usize = 1 << 16;

/// What the pairs of entries show of a link. One that agrees is enough.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Evidence {
    Differs,
    /// As a constant would.
    Agrees,
    /// As small integers might by chance.
    Follows,
    SurelyFollows,
}

impl Evidence {
    pub fn of<T: PartialEq>([own, next]: [T; 2], following: T, is_unlikely: bool) -> Self {
        match (next == following, is_unlikely) {
            (false, _) => Self::Differs,
            _ if own == next => Self::Agrees,
            (_, false) => Self::Follows,
            (_, true) => Self::SurelyFollows,
        }
    }
}

/// An observation's name, the hashes of its own and its `next` value, and whether they could hardly recur by chance.
pub(super) type Pair = (u64, [u64; 2], bool);

/// What one row says of itself.
#[derive(Default)]
pub(super) struct Clues {
    pub id: Option<u128>,
    /// None where the row has no such flag.
    pub ends: Option<bool>,
    pub starts: Option<bool>,
    pub pairs: Vec<Pair>,
}

pub(super) enum Finding {
    /// It starts an episode, and so ends the open one that had its id, if there is one.
    Starts(Option<u64>),
    Follows(u64),
    Unknown,
}

#[derive(Clone, Copy, Debug, PartialEq, thiserror::Error)]
pub(super) enum Ambiguity {
    #[error(
        "rows that have one id are not the steps of one episode, as when two writers each count from zero"
    )]
    SharedIds,
    #[error(
        "they have no ids, and do not each start from the next observation of the row before, as when \
         environments take turns"
    )]
    Interleaved,
    #[error("they have no ids, and no next observations that show them to be the steps of one environment")]
    Unproven,
}

/// The newest row with some id.
struct Tail {
    ticket: u64,
    is_open: bool,
    pairs: Vec<Pair>,
}

#[derive(Default)]
pub(super) struct Inference {
    tails: HashMap<Option<u128>, Tail>,
    prune_at: usize,
    /// Rows before this ticket may be missing. None if the table has every row that was ever written.
    lost_until: Option<u64>,
    unclaimed: HashSet<(Option<u128>, u64)>,
    /// Whether rows start from the `next` values of earlier ones.
    keeps_to_rule: bool,
    /// The last row that did not, and whether it had an id.
    differed: Option<(u64, bool)>,
    /// The last row whose link its id alone does not vouch for, and whether it had one.
    unvouched: Option<(u64, bool)>,
    /// The greatest distance between two steps of an episode.
    longest_wait: u64,
    /// Episodes that have ended, less those that have begun since.
    vacancies: u64,
    has_flags: bool,
    /// Rows that start their episode unless its earlier steps are lost, and how far they are from any that are.
    likely_starts: Vec<(u64, u64)>,
}

impl Inference {
    pub fn lose_until(&mut self, ticket: u64) {
        self.lost_until = self.lost_until.max(Some(ticket));
    }

    /// What comes before the row `ticket`. Rows come in the order of their tickets.
    pub fn place(&mut self, ticket: u64, clues: &Clues) -> Finding {
        let found = self.tails.remove(&clues.id);
        let finding = match &found {
            Some(tail) => self.after(tail, ticket, clues),
            None => self.first(ticket, clues),
        };
        let (ends, mut pairs) = (clues.ends == Some(true), found.map(|tail| tail.pairs).unwrap_or_default());
        self.has_flags |= clues.ends.is_some();
        self.vacancies += u64::from(ends);
        pairs.clone_from(&clues.pairs);
        self.tails.insert(clues.id, Tail { ticket, is_open: !ends, pairs });
        finding
    }

    fn after(&mut self, tail: &Tail, ticket: u64, clues: &Clues) -> Finding {
        let (is_near, has_id) =
            (self.lost_until.is_none_or(|until| tail.ticket >= until), clues.id.is_some());
        let starts = clues.starts == Some(true);
        if starts || !tail.is_open {
            self.unvouched = if has_id { Some((ticket, true)) } else { self.unvouched };
            return match is_near || starts {
                true => Finding::Starts((tail.is_open && is_near).then_some(tail.ticket)),
                false => Finding::Unknown,
            };
        }
        let compare = |&(name, values, is_sure): &Pair| {
            let following = clues.pairs.iter().find(|pair| pair.0 == name)?;
            Some(Evidence::of(values, following.1[0], is_sure))
        };
        let evidence = tail.pairs.iter().filter_map(compare).max();
        if !is_near && evidence != Some(Evidence::SurelyFollows) {
            return Finding::Unknown;
        }
        self.keeps_to_rule |= evidence >= Some(Evidence::Follows);
        if evidence == Some(Evidence::Differs) {
            self.differed = Some((ticket, has_id));
            // Where two writers take turns row by row, a row starts from an older one with its id.
            let claims = |pair: &Pair| self.unclaimed.contains(&(clues.id, pair.0 ^ pair.1[0]));
            self.keeps_to_rule |= clues.pairs.iter().any(claims);
            if self.unclaimed.len() >= UNCLAIMED {
                self.unclaimed.clear();
            }
            self.unclaimed.extend(tail.pairs.iter().map(|pair| (clues.id, pair.0 ^ pair.1[1])));
        }
        self.unvouched = if has_id { self.unvouched } else { Some((ticket, false)) };
        self.longest_wait = self.longest_wait.max(ticket - tail.ticket);
        Finding::Follows(tail.ticket)
    }

    /// The first stored row with its id.
    fn first(&mut self, ticket: u64, clues: &Clues) -> Finding {
        let is_expected = self.vacancies > 0 || clues.ends.is_none();
        self.vacancies = self.vacancies.saturating_sub(1);
        match (self.lost_until, clues.starts) {
            (None, _) | (_, Some(true)) => return Finding::Starts(None),
            (Some(until), None) if is_expected && clues.id.is_some() => {
                self.likely_starts.push((ticket, ticket.saturating_sub(until) + 1));
            }
            _ => {}
        }
        Finding::Unknown
    }

    /// The rows that were left unknown and do start an episode: every environment has had two turns between the
    /// lost rows and them. It forgets the episodes from before `oldest`.
    pub fn settle(&mut self, oldest: u64, head: u64) -> Vec<u64> {
        let mut turn = self.longest_wait;
        if turn <= 1 && self.has_flags && !self.likely_starts.is_empty() {
            // An episode that is open and has not gone on may be waiting for its turn still.
            let open = self.tails.values().filter(|tail| tail.is_open && tail.ticket >= oldest);
            turn = open.map(|tail| head - tail.ticket).max().unwrap_or(1);
        }
        if self.tails.len() > self.prune_at {
            let gone = self.tails.extract_if(|_, tail| tail.ticket < oldest);
            if gone.filter(|(_, tail)| tail.is_open).count() > 0 {
                self.lose_until(oldest);
            }
            self.prune_at = 2 * self.tails.len() + 4096;
        }
        let is_far = |&(_, distance): &(u64, u64)| distance > 2 * turn.max(1);
        self.likely_starts.drain(..).filter(is_far).map(|(ticket, _)| ticket).collect()
    }

    /// Why the rows from `oldest` on do not decide their links, and one of them that shows it.
    pub fn ambiguity(&self, oldest: u64) -> Option<(Ambiguity, u64)> {
        let is_live = |&(ticket, _): &(u64, bool)| ticket >= oldest;
        match (self.differed.filter(is_live), self.unvouched.filter(is_live), self.keeps_to_rule) {
            (Some((ticket, false)), ..) => Some((Ambiguity::Interleaved, ticket)),
            (Some((ticket, true)), _, true) | (_, Some((ticket, true)), false) => {
                Some((Ambiguity::SharedIds, ticket))
            }
            (_, Some((ticket, false)), false) => Some((Ambiguity::Unproven, ticket)),
            _ => None,
        }
    }
}
