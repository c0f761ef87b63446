//! Slices: runs of consecutive steps of one episode, found by following links.

use rand::RngExt;

use super::steps::Walk;
use crate::error::{Result, refuse};
use crate::random::Random;
use crate::row::{Array, Key, Kind, Path, Value};
use crate::table::ring::{Pick, Ticket};

#[derive(Clone, Debug, Default)]
pub struct Slicing {
    /// Exactly one of these two is set.
    pub num_slices: Option<usize>,
    pub slice_len: Option<usize>,
    /// Episodes shorter than a slice are never drawn. Otherwise each is one short slice.
    pub strict: bool,
    /// A short slice repeats its last step.
    pub pad: bool,
    /// The batch is `[slices, time]`.
    pub batch_time: bool,
    /// Where to flag each slice's last step as truncated (and done), its first, its last, and its real steps.
    pub truncated_key: Option<Path>,
    pub init_key: Option<Path>,
    pub slice_end_key: Option<Path>,
    pub mask_key: Option<Path>,
}

impl Slicing {
    /// The number of slices in a batch of `size` rows, and their length.
    pub(super) fn shape(&self, size: usize) -> Result<(usize, usize)> {
        match (self.num_slices, self.slice_len) {
            (Some(count), None) if size > 0 && size.is_multiple_of(count) => Ok((count, size / count)),
            (None, Some(len)) if size > 0 && size.is_multiple_of(len) => Ok((size / len, len)),
            (Some(count), None) => {
                refuse!("The batch size, {size}, must be a multiple of num_slices, {count}.")
            }
            (None, Some(len)) => refuse!("The batch size, {size}, must be a multiple of slice_len, {len}."),
            _ => refuse!("Give exactly one of num_slices and slice_len."),
        }
    }

    pub(super) fn pads(&self) -> bool {
        self.pad || self.batch_time
    }

    /// Writes the flags that show where the slices start and end.
    pub(super) fn write_flags(
        &self,
        value: &mut Value,
        shape: &[usize],
        lengths: &[usize],
        len: usize,
        each_row: bool,
    ) -> Result<()> {
        let flags = |is_set: fn(usize, usize) -> bool| -> Vec<bool> {
            let slice = |&length: &usize| {
                (0..if self.pads() { len } else { length }).map(move |step| is_set(step, length))
            };
            lengths.iter().flat_map(slice).collect()
        };
        let (first, last, real) = (
            flags(|step, _| step == 0),
            flags(|step, length| step + 1 == length),
            flags(|step, length| step < length),
        );
        match value {
            Value::Rows(rows) if each_row => (rows.iter_mut().enumerate()).try_for_each(|(i, row)| {
                self.flag_rows(row, &[], [&first[i..=i], &last[i..=i], &real[i..=i]])
            }),
            _ => self.flag_rows(value, shape, [&first, &last, &real]),
        }
    }

    fn flag_rows(&self, value: &mut Value, shape: &[usize], [first, last, real]: [&[bool]; 3]) -> Result<()> {
        let raise = |value: &mut Value, key: &[Key], flags: &[bool]| match value.get(key) {
            Some(Value::Leaf(_, array)) => {
                array.raise(flags);
                Some(array.shape.clone())
            }
            _ => None,
        };
        let kind = if shape.is_empty() { Kind::Tensor } else { Kind::Batch };
        let create = |value: &mut Value, key: &[Key], shape: &[usize], flags: &[bool]| {
            let each = shape.iter().product::<usize>() / flags.len().max(1);
            let all: Vec<_> = flags.iter().flat_map(|&flag| std::iter::repeat_n(flag, each)).collect();
            Array::flags(shape, &all).map(|array| _ = value.insert(key, Value::Leaf(kind, array)))
        };
        let column = [shape, &[1]].concat();
        if let Some((_, parent)) = self.truncated_key.as_ref().and_then(|key| key.0.split_last()) {
            let beside = |name: &str| [parent, &[Key::Text(name.into())]].concat();
            let (done, terminated) = (beside("done"), beside("terminated"));
            let stored = raise(value, &done, last);
            let shape = stored.as_ref().unwrap_or(&column);
            if stored.is_none() {
                create(value, &done, shape, last)?;
            }
            for key in self
                .truncated_key
                .iter()
                .filter(|key| raise(value, &key.0, last).is_none())
                .collect::<Vec<_>>()
            {
                create(value, &key.0, shape, last)?;
            }
            if value.get(&terminated).is_none() {
                create(value, &terminated, shape, &vec![false; last.len()])?;
            }
        }
        self.init_key.as_ref().map(|key| raise(value, &key.0, first));
        self.slice_end_key.iter().try_for_each(|key| create(value, &key.0, &column, last))?;
        self.mask_key.iter().try_for_each(|key| create(value, &key.0, shape, real))
    }
}

impl Walk<'_> {
    #[inline(always)]
    fn step(&self, row: Pick) -> Option<Pick> {
        let next = self.ring.successor(row, self.oldest)?;
        // A stream's rows are usually evenly spaced, so this is likely a row that the walk will reach.
        self.ring.prefetch(next.slot + 4 * next.slot.saturating_sub(row.slot));
        self.is_usable(next).then_some(next)
    }

    /// Whether no usable row leads to this one.
    fn is_head(&self, row: Pick) -> bool {
        let before = self.ring.predecessor(row, self.oldest).filter(|&before| self.is_usable(before));
        before
            .and_then(|before| self.ring.successor(before, self.oldest))
            .is_none_or(|next| next.ticket != row.ticket)
    }

    /// Appends the slice that starts at `row`. False if none does.
    pub fn slice(&self, row: Pick, len: usize, strict: bool, rows: &mut Vec<Pick>) -> bool {
        let start = rows.len();
        rows.extend(
            std::iter::successors(Some(row).filter(|&row| self.is_usable(row)), |&row| self.step(row))
                .take(len),
        );
        let found = rows.len() - start;
        found == len || (!strict && found > 0 && self.is_head(row))
    }

    /// Appends a random slice of the episode that starts at `row`. False if none starts there.
    pub fn slice_of_episode(
        &self,
        row: Pick,
        len: usize,
        strict: bool,
        random: &mut Random,
        rows: &mut Vec<Pick>,
    ) -> bool {
        let start = rows.len();
        if !self.is_head(row) || !self.slice(row, usize::MAX, false, rows) {
            return false;
        }
        let Some(spare) = (rows.len() - start).checked_sub(len) else { return !strict };
        rows.drain(start..start + random.random_range(0..=spare));
        rows.truncate(start + len);
        true
    }

    /// The rows that give a unit in an epoch: the usable ones, or with slices the first of each episode that
    /// has one. `strict` is None where units are single rows.
    pub fn epoch_units(&self, len: usize, strict: Option<bool>) -> impl Iterator<Item = Pick> {
        let mut rows = Vec::new();
        self.ring.window().filter_map(|ticket| self.ring.find(Ticket(ticket), 0)).filter(move |&row| {
            rows.clear();
            (strict.is_none() || self.is_head(row)) && self.slice(row, len, strict != Some(false), &mut rows)
        })
    }

    /// Every slot that can start a unit of `len` rows, and the longest run of usable steps. `strict` is None
    /// where units are single rows.
    pub fn starts(&self, len: usize, strict: Option<bool>) -> (Vec<u32>, usize) {
        let window = self.ring.window();
        // How many usable steps each ticket starts. A successor always has a later ticket.
        let mut runs = vec![0u32; (window.end - window.start) as usize];
        let mut starts = Vec::new();
        for ticket in window.clone().rev() {
            let Some(row) = self.ring.find(Ticket(ticket), 0).filter(|&row| self.is_usable(row)) else {
                continue;
            };
            let next = strict.and_then(|_| self.ring.successor(row, self.oldest));
            let run =
                1 + next.and_then(|next| runs.get((next.ticket.0 - window.start) as usize)).unwrap_or(&0);
            runs[(ticket - window.start) as usize] = run;
            if run as usize >= len || (strict == Some(false) && self.is_head(row)) {
                starts.push(row.slot as u32);
            }
        }
        (starts, runs.into_iter().max().unwrap_or(0) as usize)
    }
}
