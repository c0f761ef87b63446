//! Drawing without replacement: one shared cursor over a keyed permutation of the slots.
//!
//! An epoch's id is a 24-bit key, which alone decides the order, under an 8-bit serial number.

use std::sync::atomic::{AtomicU64, Ordering::*};
use std::time::Duration;

use rand::Rng;

use super::draw::nothing_to_draw;
use super::reader::{Patience, Reader};
use super::{Random, nothing_stored};
use crate::buffer::afford;
use crate::error::{Error, Result};
use crate::table::Table;
use crate::table::header::{LANES, Lane};
use crate::table::ring::{Ring, Ticket};

const KEY: u32 = 0xFF_FFFF;

/// An epoch's id, and a number that belongs to that epoch.
#[derive(Clone, Copy, PartialEq)]
struct Tagged(u32, u32);

impl Tagged {
    fn load(word: &AtomicU64) -> Self {
        let word = word.load(SeqCst);
        Self((word >> 32) as u32, word as u32)
    }

    fn bits(self) -> u64 {
        u64::from(self.0) << 32 | u64::from(self.1)
    }

    fn replace(self, word: &AtomicU64, new: Self) -> bool {
        word.compare_exchange(self.bits(), new.bits(), SeqCst, SeqCst).is_ok()
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Progress {
    pub id: u32,
    pub size: usize,
    /// Slots not yet handed out.
    pub left: usize,
}

impl Lane {
    /// The cursor word and the epoch. In this order, the cursor is never of a later epoch.
    fn state(&self) -> (Tagged, Progress) {
        let (cursor, Tagged(id, size)) = (Tagged::load(&self.cursor), Tagged::load(&self.epoch));
        let done = if cursor.0 == id { cursor.1 } else { 0 };
        (cursor, Progress { id, size: size as usize, left: size.saturating_sub(done) as usize })
    }

    /// Starts an epoch over the slots filled now, unless somebody has already replaced `ended`.
    fn begin(&self, ring: Ring, ended: Progress, key: u32) {
        let window = ring.window();
        let mut id = (ended.id | KEY).wrapping_add(1) | key & KEY;
        while [&self.cursor, &self.base].iter().any(|word| Tagged::load(word).0 == id) {
            id = id.wrapping_add(KEY + 1);
        }
        Tagged(ended.id, ended.size as u32)
            .replace(&self.epoch, Tagged(id, (window.end - window.start) as u32));
    }

    /// The epoch's first slot, which whoever asks first fixes. None if the epoch has been replaced.
    fn base(&self, ring: Ring, id: u32) -> Option<usize> {
        loop {
            let base = Tagged::load(&self.base);
            if base.0 == id {
                return Some(base.1 as usize);
            }
            if Tagged::load(&self.epoch).0 != id {
                return None;
            }
            let window = ring.window();
            let full = window.end - window.start == ring.capacity;
            base.replace(
                &self.base,
                Tagged(id, if full { 0 } else { ring.slot_of(Ticket(window.start)) as u32 }),
            );
        }
    }

    /// Hands out up to `count` positions of epoch `id`. None once it has ended.
    fn claim(&self, id: u32, count: usize) -> Option<std::ops::Range<usize>> {
        loop {
            let (cursor, now) = self.state();
            if now.id != id || now.left == 0 {
                return None;
            }
            let start = now.size - now.left;
            let end = start + count.min(now.left);
            if cursor.replace(&self.cursor, Tagged(id, end as u32)) {
                return Some(start..end);
            }
        }
    }

    /// Ends the current epoch.
    pub fn abandon(&self) {
        self.claim(self.state().1.id, usize::MAX);
    }

    /// Replaces the current epoch by none.
    pub fn reset(&self) {
        self.epoch.store(Tagged((self.state().1.id | KEY).wrapping_add(1), 0).bits(), SeqCst);
    }

    pub fn copy_from(&self, other: &Self) {
        let (cursor, saved) = other.state();
        if saved.size > 0 {
            self.cursor.store(cursor.bits(), SeqCst);
            self.base.store(other.base.load(SeqCst), SeqCst);
            self.epoch.store(Tagged(saved.id, saved.size as u32).bits(), SeqCst);
        }
    }
}

/// A bijection on `0..size`: a Feistel network on the next power of two, repeated until it lands inside.
struct Permutation {
    size: u32,
    low_bits: u32,
    high_bits: u32,
    keys: [u32; 6],
}

impl Permutation {
    fn new(size: usize, key: u32) -> Self {
        // Halves of fewer bits would not mix evenly.
        let bits = size.next_power_of_two().ilog2().max(8);
        let mut random = <Random as rand::SeedableRng>::seed_from_u64(key.into());
        Self {
            size: size as u32,
            low_bits: bits / 2,
            high_bits: bits - bits / 2,
            keys: [(); 6].map(|()| random.next_u32()),
        }
    }

    #[inline(always)]
    fn shuffle(&self, value: u32) -> u32 {
        let mix = |half: u32, key: u32, bits: u32| {
            let once = (half ^ key).wrapping_mul(0x9E37_79B1);
            (once ^ once >> 15).wrapping_mul(0x85EB_CA6B) >> (32 - bits)
        };
        let (mut high, mut low) = (value >> self.low_bits, value & ((1 << self.low_bits) - 1));
        for pair in self.keys.as_chunks::<2>().0 {
            high ^= mix(low, pair[0], self.high_bits);
            low ^= mix(high, pair[1], self.low_bits);
        }
        high << self.low_bits | low
    }

    /// Replaces each position by its slot. Each pass is free of branches, so its steps overlap.
    fn apply(&self, values: &mut [u32]) {
        let mut outside: Vec<u32> = (0..values.len() as u32).collect();
        while !outside.is_empty() {
            let mut kept = 0;
            for at in 0..outside.len() {
                let index = outside[at];
                let value = self.shuffle(values[index as usize]);
                (values[index as usize], outside[kept]) = (value, index);
                kept += usize::from(value >= self.size);
            }
            outside.truncate(kept);
        }
    }
}

/// Fills the reader from one epoch. False if the request's epoch has no batch left.
pub(super) fn fill(
    reader: &mut Reader,
    lane: usize,
    shuffle: bool,
    drop_last: bool,
    random: &mut Random,
) -> Result<bool> {
    let (ring, claimed) = (reader.ring, reader.ring.table.claimed(lane % LANES));
    let lane = &ring.header.lanes[lane % LANES];
    reader.patience = Patience::new(Duration::from_millis(2));
    // After a collation that had to be repeated, the reader already has what is left of its rows.
    if reader.missing() < reader.wanted && (!drop_last || reader.missing() == 0) {
        return Ok(true);
    }
    let (mut slots, mut examined) = (Vec::new(), 0);
    loop {
        reader.clear();
        let mut epoch = lane.state().1;
        match reader.request.epoch {
            Some(id) if id != epoch.id || epoch.size > ring.capacity as usize => return Ok(false),
            Some(_) => {}
            None if ring.window().is_empty() => return Err(nothing_stored()),
            // Only in a damaged file is an epoch larger than its table.
            None if epoch.left == 0 || epoch.size > ring.capacity as usize => {
                lane.begin(ring, epoch, random.next_u32());
                epoch = lane.state().1;
            }
            None => {}
        }
        let order = Permutation::new(epoch.size, epoch.id & KEY);
        let base = lane.base(ring, epoch.id);
        while let Some((base, positions)) = base
            .filter(|_| reader.missing() > 0)
            .and_then(|base| Some((base, lane.claim(epoch.id, reader.missing())?)))
        {
            examined += positions.len();
            claimed.fetch_add(positions.len(), SeqCst);
            slots.clear();
            slots.extend(positions.start as u32..positions.end as u32);
            if shuffle {
                order.apply(&mut slots);
            }
            let capacity = ring.capacity as usize;
            for slot in &mut slots {
                let moved = base + *slot as usize;
                *slot = if moved < capacity { moved } else { moved % capacity } as u32;
            }
            reader.take(&slots, &[], random)?;
        }
        if reader.missing() == 0 || (!drop_last && reader.missing() < reader.wanted) {
            return Ok(true);
        }
        if reader.request.epoch.is_some() {
            return Ok(false);
        }
        let window = ring.window();
        if examined >= 3 * (window.end - window.start) as usize {
            let found = reader.wanted - reader.missing();
            if found > 0 {
                return Err(Error::Empty(format!(
                    "With drop_last an epoch must have at least {} to draw, but it has {found}.",
                    reader.wanted
                )));
            }
            afford((window.end - window.start) as usize, 16)?;
            return Err(nothing_to_draw(reader, reader.walk().starts(reader.len, reader.recipe.strict()).1));
        }
    }
}

impl Table {
    pub fn progress(&self, lane: usize) -> Progress {
        self.header().lanes[lane % LANES].state().1
    }

    /// Where a lane's epoch stands, for `rewind`: its id, the slots left, and those this process has taken.
    pub fn bookmark(&self, lane: usize) -> (u32, usize, usize) {
        let progress = self.progress(lane);
        (progress.id, progress.left, self.claimed(lane % LANES).load(SeqCst))
    }

    /// Gives back the slots taken since a `bookmark`, unless another process has taken some too.
    pub fn rewind(&self, lane: usize, (id, left, claimed): (u32, usize, usize)) -> Result<()> {
        self.require_writable()?;
        let ours = self.claimed(lane % LANES).load(SeqCst).wrapping_sub(claimed);
        let lane = &self.header().lanes[lane % LANES];
        let (cursor, now) = lane.state();
        if now.id == id && left <= now.size && left.checked_sub(now.left) == Some(ours) {
            cursor.replace(&lane.cursor, Tagged(id, (now.size - left) as u32));
        }
        Ok(())
    }

    /// The id of the epoch for a new iterator: the current one if it has `needed` slots left, or else a new one.
    ///
    /// The `worker`s of one `DataLoader` pass give the same `key`, and join one epoch even after it has ended.
    /// A worker that has been in that epoch before belongs to a later pass.
    pub fn join_epoch(&self, lane: usize, key: u64, needed: usize, worker: Option<usize>) -> Result<u32> {
        self.require_writable()?;
        let ring = self.ring()?.filter(|ring| !ring.window().is_empty()).ok_or_else(nothing_stored)?;
        let (lane, key) = (
            &ring.header.lanes[lane % LANES],
            <Random as rand::SeedableRng>::seed_from_u64(key).next_u32() & KEY,
        );
        let joined = worker.map(|worker| &lane.joined[worker % lane.joined.len()]);
        let epoch = lane.state().1;
        let fits = match joined {
            Some(joined) => epoch.id & KEY == key && joined.load(SeqCst) != epoch.id,
            None => epoch.left >= needed.max(1) && epoch.size <= ring.capacity as usize,
        };
        if !fits {
            lane.begin(ring, epoch, key);
        }
        let id = if fits { epoch.id } else { lane.state().1.id };
        joined.inspect(|joined| joined.store(id, SeqCst));
        Ok(id)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    proptest::proptest! {
        #![proptest_config(proptest::test_runner::Config {
            rng_seed: proptest::test_runner::RngSeed::Fixed(0),
            failure_persistence: None,
            ..Default::default()
        })]

        #[test]
        fn a_permutation_visits_each_slot_once(size in 1usize..3000, key in 0..=KEY) {
            let order = Permutation::new(size, key);
            let mut slots: Vec<_> = (0..size as u32).collect();
            order.apply(&mut slots);
            slots.sort_unstable();
            proptest::prop_assert!(slots.into_iter().eq(0..size as u32));
        }
    }
}
