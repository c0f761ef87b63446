//! Finding a row by environment and time, in a table whose batches are `[envs, time]`.
//!
//! Slots follow the order of writing, so each row keeps its *position*: its environment, and how many steps of
//! every environment had been written before it. Time goes round, as slots do.

use std::sync::atomic::Ordering::*;

use super::file::Table;
use super::follow::{Event, Follower};
use super::ring::{Ring, Ticket};
use crate::buffer::afford;
use crate::error::{Result, refuse};

const ENV_BITS: u32 = 24;
/// In place of the number of environments, once two writes have differed in it.
const MIXED: u64 = u64::MAX;

impl Ring<'_> {
    /// The position words of a new batch, environment by environment. Zero is for a row that has none.
    pub fn new_positions(&self, rows: usize, steps: Option<usize>) -> Vec<u64> {
        let Some(steps) = steps.filter(|&steps| steps > 0 && self.layout.position != 0) else {
            return vec![0; if self.layout.position == 0 { 0 } else { rows }];
        };
        let envs = Some((rows / steps) as u64).filter(|envs| envs >> ENV_BITS == 0).unwrap_or(MIXED);
        if self.header.envs.compare_exchange(0, envs, SeqCst, SeqCst).is_err_and(|known| known != envs) {
            self.header.envs.store(MIXED, SeqCst);
        }
        let first = self.header.steps.fetch_add(steps as u64, SeqCst);
        let env = |env: u64| (1..=steps as u64).map(move |step| first.wrapping_add(step) << ENV_BITS | env);
        (0..(rows / steps) as u64).flat_map(env).collect()
    }
}

/// One process's index of a table's positions.
#[derive(Default)]
pub struct Grid {
    follower: Follower,
    /// For each environment and time: the position word and ticket of the newest row there.
    cells: Vec<(u64, u64)>,
    /// The times that have been used.
    times: usize,
}

impl Grid {
    /// Catches up with the table, and returns its environments and the times used.
    pub fn shape(&mut self, table: &Table) -> Result<(usize, usize)> {
        let Some(ring) = table.ring()? else { return Ok((0, 0)) };
        let envs = ring.header.envs.load(SeqCst);
        if ring.layout.position == 0 || envs > ring.capacity {
            refuse!(
                "Rows have an environment and a time only if all were written as [envs, time] batches with the same \
                 number of environments, to a table of format 2 or later. Index these by slot."
            );
        }
        let (envs, times) = (envs as usize, ring.capacity.div_ceil(envs.max(1)) as usize);
        let Self { follower, cells, times: used } = self;
        if envs == 0 {
            return Ok((0, 0));
        }
        follower.catch_up(ring, |event| {
            match event {
                Event::Reset => (*cells, *used) = (Vec::new(), 0),
                Event::Row(row) => {
                    let word = ring.word(row.slot, ring.layout.position).load(Relaxed);
                    let (env, step) = (word as usize % (1 << ENV_BITS), (word >> ENV_BITS) as usize);
                    if !ring.is_intact(&[row]) {
                        return Ok(false);
                    } else if let Some(time) =
                        step.checked_sub(1).filter(|_| env < envs).map(|step| step % times)
                    {
                        *used = (time + 1).max(*used);
                        afford((*used * envs).saturating_sub(cells.capacity()), 32)?;
                        cells.resize(cells.len().max(*used * envs), (0, 0));
                        cells[time * envs + env] = cells[time * envs + env].max((word, row.ticket.0));
                    }
                }
                _ => {}
            }
            Ok(true)
        })?;
        Ok((envs, *used))
    }

    /// The slot at each `time * envs + env`, or None where the row has gone.
    pub fn locate(&self, table: &Table, cells: &[i64]) -> Result<Vec<Option<usize>>> {
        let ring = table.ring()?;
        let locate = |&cell: &i64| {
            let (ring, &(_, ticket)) = (ring?, self.cells.get(cell as usize).filter(|found| found.0 != 0)?);
            let slot = ring.slot_of(Ticket(ticket));
            (ticket >= ring.window().start && ring.ticket(slot).load(Relaxed) == ticket).then_some(slot)
        };
        Ok(cells.iter().map(locate).collect())
    }
}
