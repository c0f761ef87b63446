//! Drawing without replacement: one shared cursor over a keyed permutation of the slots.

use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use rand::Rng;

use super::draw::nothing_to_draw;
use super::reader::Reader;
use super::request::nothing_stored;
use crate::buffer::afford;
use crate::error::{Error, NothingToDraw, Result};
use crate::random::Random;
use crate::table::epoch::KEY;
use crate::table::patience::Patience;
use crate::table::{Lane, Table};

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
    lane: Lane,
    shuffle: bool,
    drop_last: bool,
    random: &mut Random,
) -> Result<bool> {
    let (ring, claimed) = (reader.ring, reader.ring.table.claimed(lane));
    let lane = ring.table.epoch(lane);
    reader.patience = Patience::new(Duration::from_millis(2));
    // After a collation that had to be repeated, the reader already has what is left of its rows.
    if reader.missing() < reader.wanted && (!drop_last || reader.missing() == 0) {
        return Ok(true);
    }
    let (mut slots, mut examined) = (Vec::new(), 0);
    loop {
        reader.clear();
        let mut epoch = lane.progress();
        match reader.request.epoch {
            Some(id) if id != epoch.id || epoch.size > ring.capacity as usize => return Ok(false),
            Some(_) => {}
            None if ring.window().is_empty() => return Err(nothing_stored()),
            // Only in a damaged file is an epoch larger than its table.
            None if epoch.left == 0 || epoch.size > ring.capacity as usize => {
                lane.begin(ring, epoch, random.next_u32());
                epoch = lane.progress();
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
            if ring.layout.uses != 0 {
                slots.retain(|&slot| ring.has_unread(slot));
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
                return Err(Error::Empty(NothingToDraw::ShortEpoch { wanted: reader.wanted, found }));
            }
            afford((window.end - window.start) as usize, 16)?;
            return Err(nothing_to_draw(reader, reader.walk().starts(reader.len, reader.recipe.strict()).1));
        }
    }
}

impl Table {
    /// Begins an epoch, unless there is no row or the current one is no longer the one that has `ended`.
    pub fn begin_epoch(&self, lane: Lane, ended: u32, key: u64) -> Result<()> {
        self.require_writable()?;
        let (epoch, ring) = (self.progress(lane), self.ring()?);
        if let Some(ring) = ring.filter(|ring| epoch.id == ended && !ring.window().is_empty()) {
            self.epoch(lane).begin(ring, epoch, key as u32);
        }
        Ok(())
    }

    /// The id of the epoch for a new iterator: the current one if it has `needed` slots left, or else a new one.
    ///
    /// The `worker`s of one `DataLoader` pass give the same `key`, and join one epoch even after it has ended.
    /// A worker that has been in that epoch before belongs to a later pass.
    pub fn join_epoch(&self, lane: Lane, key: u64, needed: usize, worker: Option<usize>) -> Result<u32> {
        self.require_writable()?;
        let ring = self.ring()?.filter(|ring| !ring.window().is_empty()).ok_or_else(nothing_stored)?;
        let (lane, key) =
            (ring.table.epoch(lane), <Random as rand::SeedableRng>::seed_from_u64(key).next_u32() & KEY);
        let joined = worker.map(|worker| &lane.joined[worker % lane.joined.len()]);
        let epoch = lane.progress();
        let fits = match joined {
            Some(joined) => epoch.id & KEY == key && joined.load(SeqCst) != epoch.id,
            None => epoch.left >= needed.max(1) && epoch.size <= ring.capacity as usize,
        };
        if !fits {
            lane.begin(ring, epoch, key);
        }
        let id = if fits { epoch.id } else { lane.progress().id };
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
