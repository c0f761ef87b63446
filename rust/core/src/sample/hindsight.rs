//! What a draw with hindsight asks for, and the rewards that it leaves for its caller to compute.

use std::sync::{Arc, Mutex};

use super::episode_index::EpisodeIndex;
use super::places::places;
use crate::error::{Result, refuse};
use crate::fork::PerProcess;
use crate::row::{DType, Number, Path, Value};

/// Which row's achieved goal becomes a drawn row's goal.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Strategy {
    /// Its own, or that of a later step of its episode.
    Future,
    /// That of its episode's last stored step.
    Final,
    /// That of any stored step of its episode.
    Episode,
    /// That of any stored row.
    Random,
}

/// What a process has learnt of one table's episodes. Its clones share that, and a forked child starts afresh.
#[derive(Clone, Default)]
pub struct KnownEpisodes(pub(super) Arc<PerProcess<Mutex<EpisodeIndex>>>);

impl std::fmt::Debug for KnownEpisodes {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        out.write_str("KnownEpisodes")
    }
}

#[derive(Clone, Debug)]
pub struct Hindsight {
    /// The share of a batch's rows, or of its slices, that get another goal.
    pub ratio: f64,
    pub strategy: Strategy,
    pub goal_key: Path,
    pub achieved_key: Path,
    pub reward_key: Path,
    pub episodes: KnownEpisodes,
}

/// The rows of a batch that have a new goal, and still have the old one's reward.
pub struct Relabelled {
    /// Those rows as single steps, each followed by the rest of its n-step window, all with the new goal.
    pub steps: Value<'static>,
    pub rewards: Rewards,
}

/// Where the rewards of the relabelled steps go.
pub struct Rewards {
    pub(super) key: Path,
    pub(super) batch: Vec<usize>,
    /// Each row's position in the batch, and the steps in its window.
    pub(super) rows: Vec<(usize, usize)>,
    pub(super) gamma: f64,
}

impl Rewards {
    /// Gives each relabelled row of `batch` the discounted sum of its steps' rewards, an array of shape `dims`.
    pub fn write(&self, batch: &mut Value, dims: &[u32], dtype: DType, bytes: &[u8]) -> Result<()> {
        let (key, steps) = (&self.key, self.rows.iter().map(|&(_, window)| window).sum::<usize>());
        let Some(rewards) = dtype.reals(bytes) else {
            refuse!("reward_fn must return real numbers, but returned {}.", dtype.name())
        };
        let (mut places, each, mut rest) =
            (places(batch, &key.0, &self.batch), rewards.len() / steps, &rewards[..]);
        // A `squeeze` leaves one step no dimension.
        let is_by_step = steps == 1 || dims.first().is_some_and(|&size| size as usize == steps);
        for &(position, window) in &self.rows {
            let Some(place) = &mut places[position] else {
                refuse!("reward_key is {key}, but the rows have no tensor there.")
            };
            if !is_by_step || place.count() != each {
                refuse!(
                    "reward_fn returned shape {dims:?} for {steps} steps, but {key} needs {:?}: one reward for \
                     each step.",
                    [&[steps], place.shape].concat()
                );
            }
            let own;
            (own, rest) = rest.split_at(window * each);
            for (element, into) in place.bytes.chunks_exact_mut(place.dtype.size()).enumerate() {
                let latest_first = (0..window).rev().map(|step| own[step * each + element]);
                let sum = latest_first.reduce(|later, reward| reward + self.gamma * later).unwrap_or(0.0);
                if place.dtype.encode(Number::Real(sum), true, into).is_none() {
                    refuse!(
                        "reward_fn gave {sum}, which {key} cannot hold: it is {}. Store rewards as float32.",
                        place.dtype.name()
                    );
                }
            }
        }
        Ok(())
    }
}
