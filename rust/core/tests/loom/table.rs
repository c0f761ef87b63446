//! The engine's ring, seats, arena and decisions, in a stand-in for the table around them. A `Table` is one process.

#[path = "../../src/table/arena.rs"]
pub mod arena;
#[path = "../../src/table/count.rs"]
mod count;
#[path = "../../src/table/decide.rs"]
pub mod decide;
#[path = "../../src/table/guarded.rs"]
mod guarded;
#[path = "../../src/table/links.rs"]
mod links;
#[path = "../../src/table/local.rs"]
pub mod local;
#[path = "../../src/table/locks.rs"]
mod locks;
#[path = "../../src/table/marks.rs"]
pub mod marks;
#[path = "../../src/table/refresh.rs"]
pub mod refresh;
#[path = "../../src/table/repair.rs"]
mod repair;
#[path = "../../src/table/ring.rs"]
pub mod ring;
#[path = "../../src/table/seat.rs"]
mod seat;
#[path = "../../src/table/stamp.rs"]
pub mod stamp;
#[path = "../../src/table/uses.rs"]
pub mod uses;

use std::sync::Arc;

use crate::error::Result;
use crate::sync::AtomicU64;
use crate::system::{File, Lock, Mapping, try_lock};
use header::Header;
use local::{ArenaMaps, Local, SEGMENT};
use ring::Ring;
use schema::{Layout, Schema, Settings};

/// A slot is its stamp, its ticket, and two words: a row's halves, or where its blob is.
pub const ROW: usize = 16;
/// Where the words of uses are, in a table that consumes.
const USES: usize = 2048;
const ARENA: usize = 4096;
const SEGMENTS: usize = 6;
/// Where a segment's bytes start.
pub const DATA: usize = 64;

fn stride(packs: usize) -> usize {
    32 + 16 * packs
}

mod file {
    pub use super::{Body, Table};
}

mod header {
    use super::guarded::Rising;
    use crate::sync::AtomicU64;

    pub const LANES: usize = 0;

    #[derive(Default)]
    pub struct Header {
        pub origin: Rising,
        pub evicted: Rising,
        pub highest: Rising,
        pub holes_until: Rising,
        pub hole_reports: AtomicU64,
        pub seats_used: AtomicU64,
        pub head: AtomicU64,
        pub written: AtomicU64,
        pub sampled: AtomicU64,
        pub starved: AtomicU64,
        pub largest: AtomicU64,
        pub envs: AtomicU64,
        pub steps: AtomicU64,
        pub segments: AtomicU64,
        pub search_from: AtomicU64,
        pub slots_touched: AtomicU64,
        pub consumers: Consumers,
        pub epochs: [Epoch; LANES],
        pub seats: [Seat; 4],
    }

    #[derive(Default)]
    pub struct Consumers {
        pub stale: AtomicU64,
        pub dropped: AtomicU64,
    }

    pub struct Epoch;

    impl Epoch {
        pub fn abandon(&self) {}
    }

    #[derive(Default)]
    pub struct Seat {
        pub incarnation: AtomicU64,
        pub busy: AtomicU64,
        pub segment: AtomicU64,
        pub decision: AtomicU64,
    }
}

mod overlay {
    pub enum Overlay {}

    impl Overlay {
        pub fn get(&self, _slot: usize, _generation: u64) -> Option<(u64, u32)> {
            None
        }
    }
}

/// The models have no clock, so nobody waits for another's decision.
mod patience {
    pub struct Patience;

    impl Patience {
        pub fn new(_allowance: std::time::Duration) -> Self {
            Self
        }

        pub fn pauses(&mut self) -> bool {
            false
        }
    }
}

/// It has the words alone, and no tree that counts them.
pub mod stock {
    #[derive(Clone, Copy)]
    pub struct Stock<'a> {
        pub(crate) ring: super::Ring<'a>,
    }

    impl Stock<'_> {
        pub fn len(&self) -> usize {
            unreachable!("the models read the words")
        }

        pub fn recount(&self, _slots: impl Iterator<Item = usize>) {}
    }
}

#[derive(Default)]
struct Consumer {
    deciding: std::sync::Mutex<()>,
}

impl Consumer {
    fn get(&self) -> &Self {
        self
    }
}

mod schema {
    pub struct Schema {
        pub settings: Settings,
        pub layout: Layout,
    }

    pub struct Settings {
        pub heterogeneous: bool,
    }

    impl Settings {
        pub fn reuses_slots(&self) -> bool {
            false
        }
    }

    #[derive(Default)]
    pub struct Layout {
        pub next: usize,
        pub check: usize,
        pub blob: usize,
        pub packed: usize,
        pub packs: usize,
        pub used: usize,
        pub uses: usize,
        pub stride: usize,
        pub fields: [Field; 0],
        pub arena: usize,
    }

    impl Layout {
        pub fn has_arena(&self) -> bool {
            self.blob != 0 || self.packs != 0
        }
    }

    pub struct Field {
        pub width: usize,
    }

    impl Field {
        pub fn at(&self, _slot: usize) -> usize {
            0
        }

        pub fn is_column(&self) -> bool {
            false
        }
    }
}

pub struct Body {
    schema: Schema,
    start: usize,
    map: Mapping,
    arena: ArenaMaps,
}

#[derive(Clone, Copy)]
struct Identity {
    capacity: u64,
    checksums: bool,
    version: u32,
}

impl Local {
    fn get(&self) -> &Self {
        self
    }
}

pub struct Table {
    file: Arc<File>,
    header: Arc<Header>,
    identity: Identity,
    writable: bool,
    body: Body,
    local: Local,
    consumer: Consumer,
}

impl Table {
    pub fn new(capacity: u64, heterogeneous: bool) -> Arc<Self> {
        Self::with_packs(capacity, heterogeneous, 0)
    }

    /// With `packs`, a slot has no blob of its own, but those of a compressed value and of its key frame.
    pub fn with_packs(capacity: u64, heterogeneous: bool, packs: usize) -> Arc<Self> {
        let segments = (0..SEGMENTS * usize::from(heterogeneous)).map(|segment| ARENA + segment * SEGMENT);
        let offsets = (0..capacity as usize * stride(packs)).step_by(8).chain(segments.flat_map(|start| {
            [0, 8, 16, DATA].into_iter().chain((packs > 0).then_some(24)).map(move |offset| start + offset)
        }));
        let uses = (0..capacity as usize).map(|slot| USES + 8 * slot);
        let words = offsets.chain(uses).map(|offset| (offset, AtomicU64::default())).collect();
        Self::map(
            Arc::new(File { words, locks: Default::default() }),
            Arc::default(),
            capacity,
            heterogeneous,
            packs,
        )
    }

    fn map(
        file: Arc<File>,
        header: Arc<Header>,
        capacity: u64,
        heterogeneous: bool,
        packs: usize,
    ) -> Arc<Self> {
        let blob = if heterogeneous && packs == 0 { ROW } else { 0 };
        let layout = Layout {
            blob,
            packed: ROW,
            packs,
            stride: stride(packs),
            uses: USES,
            arena: ARENA,
            ..Layout::default()
        };
        let schema = Schema { settings: Settings { heterogeneous }, layout };
        let map = Mapping::new(&file, 0, ARENA, true).unwrap();
        let body = Body { schema, start: 0, map, arena: ArenaMaps::default() };
        let identity = Identity { capacity, checksums: false, version: 2 };
        Arc::new(Self {
            file,
            header,
            identity,
            writable: true,
            body,
            local: Local::default(),
            consumer: Consumer::default(),
        })
    }

    /// The same table in another process, which has no seat yet.
    pub fn visitor(&self) -> Arc<Self> {
        let heterogeneous = self.body.schema.settings.heterogeneous;
        Self::map(
            self.file.clone(),
            self.header.clone(),
            self.capacity(),
            heterogeneous,
            self.body.schema.layout.packs,
        )
    }

    /// The same table in another process, which has taken a seat.
    pub fn writer(&self) -> Arc<Self> {
        let table = self.visitor();
        table.holder().unwrap();
        table
    }

    /// What the kernel does when a process ends.
    pub fn die(&self) {
        try_lock(&self.file, locks::seat(self.holder().unwrap().seat), Lock::Released).unwrap();
    }

    pub fn rows(&self) -> Ring<'_> {
        Ring::new(self, &self.body)
    }

    pub fn segment_stamp(&self, segment: usize) -> &AtomicU64 {
        &self.file.words[&(ARENA + segment * SEGMENT)]
    }

    fn body(&self) -> Result<Option<&Body>> {
        Ok(Some(&self.body))
    }

    fn seal(&self, _propose: impl Fn(Settings) -> Result<Schema>) -> Result<()> {
        unreachable!("the models' tables are sealed from the start")
    }

    fn header(&self) -> &Header {
        &self.header
    }

    fn capacity(&self) -> u64 {
        self.identity.capacity
    }

    fn require_writable(&self) -> Result<()> {
        Ok(())
    }

    fn file_len(&self) -> Result<usize> {
        Ok(ARENA + SEGMENTS * SEGMENT)
    }

    fn grow(&self, _start: usize, end: usize) -> Result<()> {
        assert!(end <= self.file_len()?, "the arena has outgrown the model");
        Ok(())
    }
}

impl<'a> Ring<'a> {
    pub fn stock(&self) -> Option<stock::Stock<'a>> {
        Some(stock::Stock { ring: *self })
    }

    fn tree(&self) -> Option<()> {
        None
    }

    fn reconcile(&self, _slots: &[u32]) {}

    /// The models keep no priorities.
    fn rebuild_priorities(&self, _slots: usize) {}
}
