//! Giving some units of a drawn batch a goal that was really achieved.
//!
//! Writers go on meanwhile. A unit is relabelled whole or not at all: one whose rows can no longer be found
//! as they were drawn keeps its own goal and reward, which are true of it too.

use std::ops::Range;

use rand::RngExt;

use super::collate::Collator;
use super::episode_index::{Step, StoredEpisodes};
use super::gather::Gather;
use super::goals::Goals;
use super::hindsight::{Hindsight, Relabelled, Rewards, Strategy};
use super::places::select;
use super::ragged::Ragged;
use super::request::{Collation, Recipe};
use super::steps::{Context, Steps, Walk};
use crate::buffer::afford;
use crate::error::{Result, refuse};
use crate::fork::lock;
use crate::random::Random;
use crate::row::Value;
use crate::table::ring::{Pick, Ring, Ticket};

/// A batch that has been gathered.
#[derive(Clone, Copy)]
pub(super) struct Drawn<'a> {
    pub ring: Ring<'a>,
    pub recipe: &'a Recipe,
    pub shape: &'a [usize],
    pub rows: &'a [Pick],
    /// The real steps in each slice.
    pub lengths: &'a [usize],
}

/// Rows that get one goal: a unit, or as much of a slice as is in one episode.
struct Run<'a> {
    /// The first position of its unit.
    unit: usize,
    positions: Range<usize>,
    last: Option<Step<'a>>,
    chosen: Ticket,
}

#[derive(Clone, Copy)]
struct Row {
    unit: usize,
    position: usize,
    goal: usize,
    /// The steps in its n-step window.
    window: usize,
}

/// The rows to relabel, and the steps of their windows, end to end.
#[derive(Default)]
struct Plan {
    rows: Vec<Row>,
    steps: Vec<Pick>,
}

impl Drawn<'_> {
    /// Puts the new goals into `batch`. None if no row gets one.
    pub fn relabel(self, batch: &mut Value, random: &mut Random) -> Result<Option<Relabelled>> {
        let Some(hindsight) = &self.recipe.hindsight else { return Ok(None) };
        afford(self.rows.len(), 256)?;
        let units = self.choose_units(hindsight.ratio, random);
        if units.is_empty() {
            return Ok(None);
        }
        let mut goals = Goals::new(self.ring, hindsight, units.len())?;
        let mut plan = match hindsight.strategy {
            Strategy::Random => self.plan(&units, None, &mut goals, random)?,
            _ => {
                self.require_boundaries(hindsight, batch)?;
                let mut index = lock(hindsight.episodes.0.get());
                self.plan(&units, Some(index.current(self.ring)?), &mut goals, random)?
            }
        };
        let (steps, mut gathered) = (&self.recipe.steps, None);
        // Rows of fixed fields that are single steps are copied from the batch, and not read or unpacked again.
        if steps.n_step.is_some() || self.ring.body.schema.settings.heterogeneous {
            let Some(mut single) = plan.gather(self.ring, &Steps { n_step: None, ..steps.clone() })? else {
                return Ok(None);
            };
            let of_steps = plan.rows.iter().flat_map(|row| std::iter::repeat_n(row.goal, row.window));
            goals.write(&mut single, &[plan.steps.len()], steps, of_steps.enumerate())?;
            gathered = Some(single);
        }
        goals.write(batch, self.shape, steps, plan.rows.iter().map(|row| (row.position, row.goal)))?;
        let steps = match gathered {
            Some(single) => single,
            None if plan.rows.is_empty() => return Ok(None),
            None => {
                select(batch, self.shape.len(), &Vec::from_iter(plan.rows.iter().map(|row| row.position)))?
            }
        };
        let rewards = Rewards {
            key: hindsight.reward_key.clone(),
            batch: self.shape.to_vec(),
            rows: plan.rows.iter().map(|row| (row.position, row.window)).collect(),
            gamma: self.recipe.steps.n_step.map_or(1.0, |(_, gamma)| gamma),
        };
        Ok(Some(Relabelled { steps, rewards }))
    }

    /// Refuses rows in which nothing shows where an episode ends: they would all count as one.
    fn require_boundaries(&self, hindsight: &Hindsight, batch: &mut Value) -> Result<()> {
        let settings = &self.ring.body.schema.settings;
        let Some(links) = settings.episodes.as_ref().or(self.recipe.steps.keys.as_ref()) else {
            refuse!("Goals for {} are found along links, but this table has none.", hindsight.goal_key)
        };
        // Heterogeneous rows may have a flag only where it is set, and a slice sampler's are not in the batch yet.
        let mut keys = links.end_keys.iter().chain(&links.id_keys).chain([&links.init_key]);
        if !settings.heterogeneous && !keys.any(|key| batch.get(&key.0).is_some()) {
            refuse!(
                "Cannot tell this buffer's episodes apart: its rows have no (\"next\", \"done\"), no other end flag \
                 and no episode id. Store one, or name your flag with end_key."
            );
        }
        Ok(())
    }

    /// The positions of the units to relabel, in order. Every choice of that many is as likely.
    fn choose_units(&self, ratio: f64, random: &mut Random) -> Vec<Range<usize>> {
        let slices = self.recipe.slices.as_ref();
        let count = slices.map_or(self.rows.len(), |_| self.lengths.len());
        // A batch has few slices, so rounding them down would fall well short of the share.
        let share = count as f64 * ratio + slices.map_or(0.0, |_| random.random());
        let (mut missing, mut start) = (count.min(share as usize), 0);
        let mut units = Vec::with_capacity(missing);
        for unit in 0..count {
            let len =
                slices.map_or(1, |own| if own.pads() { self.rows.len() / count } else { self.lengths[unit] });
            if random.random_range(0..count - unit) < missing {
                units.push(start..start + len);
                missing -= 1;
            }
            start += len;
        }
        units
    }

    /// Finds the goals and the windows of these units, and leaves out those that lack any.
    fn plan(
        &self,
        units: &[Range<usize>],
        episodes: Option<&StoredEpisodes>,
        goals: &mut Goals,
        random: &mut Random,
    ) -> Result<Plan> {
        let ring = self.ring;
        // All are chosen before any is read, so that their cache misses overlap.
        let mut runs = Vec::with_capacity(units.len());
        for unit in units {
            let step = |position: usize| episodes?.step(self.rows[position].ticket);
            if episodes.is_some() && unit.clone().any(|position| step(position).is_none()) {
                continue;
            }
            let (mut start, episode) = (unit.start, |position| step(position).map(|step| step.episode));
            for end in (start + 1..unit.end).filter(|&end| episode(end - 1) != episode(end)).chain([unit.end])
            {
                let last = step(end - 1);
                let chosen = goals.choose(last, 0, random);
                ring.prefetch(ring.slot_of(chosen));
                runs.push(Run { unit: unit.start, positions: start..end, last, chosen });
                start = end;
            }
        }
        let walk = Walk { ring, steps: &self.recipe.steps, oldest: ring.window().start };
        let mut plan = Plan { rows: Vec::with_capacity(units.len()), steps: Vec::with_capacity(units.len()) };
        let mut context = Context::default();
        for unit in runs.chunk_by(|one, other| one.unit == other.unit) {
            let before = (plan.rows.len(), plan.steps.len());
            let mut is_whole = true;
            for run in unit {
                let goal = goals.fetch(run.chosen, run.last, random)?;
                let mut positions = run.positions.clone();
                is_whole &= goal.is_some_and(|goal| {
                    positions.all(|position| {
                        let row = Row { unit: run.unit, position, goal, window: 1 };
                        plan.add(row, self.rows[position], walk, &mut context)
                    })
                });
            }
            if !is_whole {
                plan.rows.truncate(before.0);
                plan.steps.truncate(before.1);
            } else if plan.steps.len() >> 16 > before.1 >> 16 {
                afford(plan.steps.len(), 128)?;
            }
        }
        Ok(plan)
    }
}

impl Plan {
    /// False if some of the row's window has gone.
    #[inline]
    fn add(&mut self, row: Row, first: Pick, walk: Walk, context: &mut Context) -> bool {
        let window = match walk.steps.n_step {
            None => std::slice::from_ref(&first),
            Some(_) if walk.surround(first, context) => &context.rows[context.own..],
            Some(_) => return false,
        };
        self.rows.push(Row { window: window.len(), ..row });
        self.steps.extend(window);
        true
    }

    /// A batch of the steps, less those of units that have changed. None if all have.
    fn gather(&mut self, ring: Ring, single: &Steps) -> Result<Option<Value<'static>>> {
        if !ring.body.schema.settings.heterogeneous {
            let mut gather = Gather::new(ring, single, &[self.steps.len()], None, None)?;
            let any = self.keep_whole(|start, steps| gather.read(start, steps))?;
            return any.then(|| gather.finish(&[self.steps.len()])).transpose();
        }
        let mut ragged = Ragged::new(ring);
        while self.keep_whole(|start, steps| ragged.read(start, steps))? {
            let shape = [self.steps.len()];
            let collate = |rows: &Ragged| Collator::new(rows, &shape, Collation::Stacked).run();
            if let Some((steps, _)) = ragged.finish(&self.steps, collate)? {
                return Ok(Some(steps));
            }
        }
        Ok(None)
    }

    /// Keeps the units whose steps `read` copies whole, and returns whether there are any.
    fn keep_whole(&mut self, mut read: impl FnMut(usize, &[Pick]) -> Result<bool>) -> Result<bool> {
        if !read(0, &self.steps)? {
            let all = std::mem::take(self);
            let mut rest = &all.steps[..];
            for unit in all.rows.chunk_by(|one, other| one.unit == other.unit) {
                let steps;
                (steps, rest) = rest.split_at(unit.iter().map(|row| row.window).sum());
                if read(self.steps.len(), steps)? {
                    self.rows.extend(unit);
                    self.steps.extend(steps);
                }
            }
        }
        Ok(!self.rows.is_empty())
    }
}
