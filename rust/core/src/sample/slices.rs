//! Slices: runs of consecutive steps of one episode, or of one stream, found by following links.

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

    /// Writes the flags that show where the slices start and end. Across episodes, `starts` says of each row whether
    /// it starts one.
    pub(super) fn write_flags(
        &self,
        value: &mut Value,
        shape: &[usize],
        lengths: &[usize],
        len: usize,
        starts: Option<&[bool]>,
        each_row: bool,
    ) -> Result<()> {
        let flags = |is_set: fn(usize, usize) -> bool| -> Vec<bool> {
            let slice = |&length: &usize| {
                (0..if self.pads() { len } else { length }).map(move |step| is_set(step, length))
            };
            lengths.iter().flat_map(slice).collect()
        };
        let (mut first, last, real) = (
            flags(|step, _| step == 0),
            flags(|step, length| step + 1 == length),
            flags(|step, length| step < length),
        );
        for ((first, &real), &starts) in first.iter_mut().zip(&real).zip(starts.unwrap_or_default()) {
            *first |= real && starts;
        }
        let across = starts.is_some();
        match value {
            Value::Rows(rows) if each_row => (rows.iter_mut().enumerate()).try_for_each(|(i, row)| {
                self.flag_rows(row, &[], [&first[i..=i], &last[i..=i], &real[i..=i]], across)
            }),
            _ => self.flag_rows(value, shape, [&first, &last, &real], across),
        }
    }

    fn flag_rows(
        &self,
        value: &mut Value,
        shape: &[usize],
        [first, last, real]: [&[bool]; 3],
        across: bool,
    ) -> Result<()> {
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
        if let Some(key) =
            self.init_key.as_ref().filter(|key| raise(value, &key.0, first).is_none() && across)
        {
            create(value, &key.0, &column, first)?;
            if value.get(&key.0).is_none() {
                refuse!("across_episodes needs rows that are TensorDicts or dicts, to add {key} to.");
            }
        }
        self.slice_end_key.iter().try_for_each(|key| create(value, &key.0, &column, last))?;
        self.mask_key.iter().try_for_each(|key| create(value, &key.0, shape, real))
    }
}

/// A *run* is usable rows that follow each other: in one episode, or with `across` in one stream.
impl Walk<'_> {
    #[inline(always)]
    fn following(&self, row: Pick) -> Option<Pick> {
        let across = || self.steps.reach.across.then(|| self.ring.after_reset(row, self.oldest))?;
        self.ring.successor(row, self.oldest).or_else(across)
    }

    #[inline(always)]
    fn step(&self, row: Pick) -> Option<Pick> {
        let next = self.following(row)?;
        // A stream's rows are usually evenly spaced, so this is likely a row that the walk will reach.
        self.ring.prefetch(next.slot + 4 * next.slot.saturating_sub(row.slot));
        self.is_usable(next).then_some(next)
    }

    fn step_back(&self, row: Pick) -> Option<Pick> {
        let across = || self.steps.reach.across.then(|| self.ring.before_reset(row, self.oldest))?;
        let before = self.ring.predecessor(row, self.oldest).or_else(across)?;
        (self.following(before)?.ticket == row.ticket && self.is_usable(before)).then_some(before)
    }

    /// The rows of its run from `row` on, if that is usable.
    #[inline(always)]
    fn run(&self, row: Pick) -> impl Iterator<Item = Pick> {
        std::iter::successors(Some(row).filter(|&row| self.is_usable(row)), |&row| self.step(row))
    }

    /// The rows of its run before `row`, nearest first.
    fn behind(&self, row: Pick) -> impl Iterator<Item = Pick> {
        std::iter::successors(self.step_back(row), |&row| self.step_back(row))
    }

    /// Whether no usable row of its episode leads to this one.
    fn is_head(&self, row: Pick) -> bool {
        self.ring.starts_episode(row) || self.step_back(row).is_none()
    }

    /// Whether a slice may start `found` rows before the end of its run. `behind` counts the rows before it, up to
    /// the number that it is given.
    #[inline(always)]
    fn may_start(&self, found: usize, len: usize, strict: bool, behind: impl FnOnce(usize) -> usize) -> bool {
        let (Some(missing @ 1..), right) = (len.checked_sub(found), self.steps.reach.span[1]) else {
            return true;
        };
        match strict {
            _ if found == 0 => false,
            true => missing <= right && behind(missing) == missing,
            // A run that is shorter than a slice makes slices of its own length.
            false => missing <= right || behind(right + 1) <= right,
        }
    }

    /// Appends the slice that starts at `row`. False if none does.
    pub fn slice(&self, row: Pick, len: usize, strict: bool, rows: &mut Vec<Pick>) -> bool {
        let start = rows.len();
        rows.extend(self.run(row).take(len));
        self.may_start(rows.len() - start, len, strict, |most| self.behind(row).take(most).count())
    }

    /// Appends the slice that hangs over the start of its run and ends at `row`. False if none does.
    fn overhanging(&self, row: Pick, len: usize, strict: bool, rows: &mut Vec<Pick>) -> bool {
        let start = rows.len();
        rows.extend(self.run(row).take(1).chain(self.behind(row)).take(len));
        rows[start..].reverse();
        let found = rows.len() - start;
        let over = self.run(row).skip(1).take(len - found).count();
        (1..=self.steps.reach.span[0]).contains(&over) && (!strict || found + over == len)
    }

    /// Appends a slice that `row` stands for. Every slice has one row that does, and the same chance from it.
    #[inline]
    pub fn slice_for(
        &self,
        row: Pick,
        len: usize,
        strict: bool,
        random: &mut Random,
        rows: &mut Vec<Pick>,
    ) -> bool {
        match self.steps.reach.span[0] > 0 && random.random() {
            true => self.overhanging(row, len, strict, rows),
            false => self.slice(row, len, strict, rows),
        }
    }

    /// Whether one slice starts at the row in `slot`, and another, which hangs over, ends there.
    pub fn stands_for_two(&self, slot: usize, len: usize, strict: bool) -> bool {
        let rows = &mut Vec::new();
        let does = |row| self.overhanging(row, len, strict, rows) && self.slice(row, len, strict, rows);
        self.steps.reach.span[0] > 0 && self.ring.observe(slot, self.oldest).is_some_and(does)
    }

    /// Appends a random one of the slices that start in the episode that starts at `row`. False if there is none.
    pub fn slice_of_episode(
        &self,
        row: Pick,
        len: usize,
        strict: bool,
        random: &mut Random,
        rows: &mut Vec<Pick>,
    ) -> bool {
        if !self.is_head(row) {
            return false;
        }
        let (start, mut run) = (rows.len(), self.run(row).peekable());
        rows.extend(run.next());
        rows.extend(std::iter::from_fn(|| run.next_if(|&next| !self.ring.starts_episode(next))));
        let own = rows.len() - start;
        rows.extend(run.take(len - 1));
        let (found, behind) = (rows.len() - start, self.behind(row).take(len).count());
        if !self.may_start(found, len, strict, |most| behind.min(most)) {
            return false;
        }
        let len = len.min(behind + found);
        let [left, right] = self.steps.reach.span.map(|steps| steps.min(len - 1));
        let left = if behind == 0 { left } else { 0 };
        // Counted from the first step that a slice could hang over.
        let first = random.random_range(0..=left + (own - 1).min(found + right - len));
        rows.truncate(start + first + len - left);
        rows.drain(start..start + first.saturating_sub(left));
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

    /// Every slot that stands for a unit of `len` rows, and the longest run. `strict` is None where units are
    /// single rows.
    pub fn starts(&self, len: usize, strict: Option<bool>) -> (Vec<u32>, usize) {
        let window = self.ring.window();
        // For each ticket, the rows of its run before it, and from it on. A row's successor has a later ticket.
        let mut runs = vec![[0u32; 2]; (window.end - window.start) as usize];
        let rows = || window.clone().filter_map(|ticket| self.ring.find(Ticket(ticket), 0));
        let place = |row: Pick| (row.ticket.0 - window.start) as usize;
        let after = |row: Pick| strict.and_then(|_| self.following(row)).map(place);
        for row in rows().rev().filter(|&row| self.is_usable(row)) {
            runs[place(row)][1] = 1 + after(row).and_then(|next| runs.get(next)).map_or(0, |run| run[1]);
        }
        let (mut starts, strict) = (Vec::new(), strict != Some(false));
        for row in rows() {
            let [behind, found] = runs[place(row)].map(|count| count as usize);
            if let Some(next) = after(row).filter(|_| found > 1).and_then(|next| runs.get_mut(next)) {
                next[0] = behind as u32 + 1;
            }
            let over = len.min(behind + found).saturating_sub(behind + 1);
            let overhangs =
                (1..=self.steps.reach.span[0]).contains(&over) && (!strict || behind + found >= len);
            if overhangs || self.may_start(found, len, strict, |most| behind.min(most)) {
                starts.push(row.slot as u32);
            }
        }
        (starts, runs.into_iter().map(|run| run[1]).max().unwrap_or(0) as usize)
    }
}
