//! Which lanes belong to a live sampler, in any process. The kernel's locks say so, since they end with it.

use std::sync::Arc;

use crate::error::{Contention, During, Error, Result};
use crate::os::Share;
use crate::table::{LANES, Lane, Table, locks};

/// Keeps a lane from being given to another sampler.
pub struct Lease {
    // Dropped before the table, whose descriptor it may use.
    share: Share,
    table: Arc<Table>,
    pub lane: Lane,
}

impl Lease {
    /// Joins whoever has `lane`.
    pub fn join(table: &Arc<Table>, lane: Lane) -> Result<Self> {
        let share = Share::new(table.file(), locks::lane(lane.index()))
            .during(|| "Cannot lock an epoch of the table".into())?;
        Ok(Self { share, table: table.clone(), lane })
    }

    /// The first lane that nobody has, counting round from `first`.
    pub fn take(table: &Arc<Table>, first: Lane) -> Result<Self> {
        for lane in (0..LANES).map(|step| Lane::from(first.index() + step)) {
            // Locking comes before looking, so two that race can both pass a lane over, but not both keep it.
            let lease = Self::join(table, lane)?;
            if lease.share.is_alone() {
                return Ok(lease);
            }
        }
        Err(Error::Busy(Contention::LanesHeld(LANES)))
    }

    /// Forgets the epoch of the lane's last sampler.
    pub fn reset(&self) -> Result<()> {
        self.table.require_writable().map(|()| self.table.epoch(self.lane).reset())
    }
}
