//! Drawing ranks without replacement, at a cost that follows how many are drawn.

use std::collections::HashMap;
use std::hash::{BuildHasherDefault, Hasher};
use std::ops::Range;

use rand::RngExt;

use crate::random::Random;

/// The keys are random numbers of our own, so one multiplication spreads them well enough.
#[derive(Default)]
struct Spread(u64);

impl Hasher for Spread {
    fn write(&mut self, bytes: &[u8]) {
        bytes.iter().for_each(|&byte| self.write_u32(byte.into()));
    }

    fn write_u32(&mut self, number: u32) {
        self.0 = (self.0 ^ u64::from(number)).wrapping_mul(0x9E37_79B9_7F4A_7C15);
    }

    fn finish(&self) -> u64 {
        self.0
    }
}

/// Fisher and Yates's shuffle of ranges that do not overlap. It records only the places whose rank has moved.
pub(super) struct Shuffle(HashMap<u32, u32, BuildHasherDefault<Spread>>);

impl Shuffle {
    pub fn for_about(draws: usize) -> Self {
        Self(HashMap::with_capacity_and_hasher(draws, Default::default()))
    }

    /// The rank that is now in `place`.
    #[inline]
    pub fn at(&self, place: u32) -> u32 {
        self.0.get(&place).copied().unwrap_or(place)
    }

    /// Takes the rank out of `place`, which is among the places `left`.
    #[inline]
    pub fn remove(&mut self, left: &mut Range<u32>, place: u32) -> u32 {
        left.end -= 1;
        self.0.insert(place, self.at(left.end)).unwrap_or(place)
    }

    /// Takes out any of the ranks that are `left`.
    pub fn draw(&mut self, left: &mut Range<u32>, random: &mut Random) -> Option<u32> {
        let place = (left.start < left.end).then(|| random.random_range(left.clone()))?;
        Some(self.remove(left, place))
    }
}

/// Weights to draw by, each of which can change. A node is the sum of its two children, and the root is node 1.
pub(super) struct Weights(Vec<f64>);

impl Weights {
    pub fn new(weights: impl ExactSizeIterator<Item = f64>) -> Self {
        let leaves = weights.len().next_power_of_two();
        let mut nodes = vec![0.0; 2 * leaves];
        nodes[leaves..].iter_mut().zip(weights).for_each(|(node, weight)| *node = weight);
        (1..leaves).rev().for_each(|node| nodes[node] = nodes[2 * node] + nodes[2 * node + 1]);
        Self(nodes)
    }

    #[inline]
    pub fn set(&mut self, index: usize, mut weight: f64) {
        let mut node = self.0.len() / 2 + index;
        while node > 0 {
            self.0[node] = weight;
            (weight, node) = (weight + self.0[node ^ 1], node / 2);
        }
    }

    /// None if all are zero. However the sums were rounded, it never gives one that is.
    #[inline]
    pub fn draw(&self, random: &mut Random) -> Option<usize> {
        let (mut node, mut point, leaves) = (1, random.random::<f64>() * self.0[1], self.0.len() / 2);
        while node < leaves {
            let left = self.0[2 * node];
            let goes_right = (point >= left) & (self.0[2 * node + 1] > 0.0);
            (node, point) = (2 * node + usize::from(goes_right), point - left * f64::from(goes_right));
        }
        (self.0[1] > 0.0).then_some(node - leaves)
    }
}
