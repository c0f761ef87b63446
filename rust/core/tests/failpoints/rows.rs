//! Rows that check themselves, and the kinds of table that hold them.

use std::borrow::Cow;
use std::path::Path as Directory;
use std::sync::Arc;

use rlrs_core::row::{Container, DType, Flat, Kind as Leaf, Path, Value};
use rlrs_core::{Compression, Episodes, Origin, Settings, Table, WriteOptions, Writer};
use xxhash_rust::xxh3::xxh3_64_with_seed;

pub const CAPACITY: u64 = 96;
/// More than a writer takes slots for at once.
pub const BATCH: u64 = 10;
/// Room for about 80 rows, so that a heterogeneous table evicts before it wraps.
pub const MAX_BYTES: u64 = 80 * 6200;
const EPISODE: u64 = 17;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    Fixed,
    Heterogeneous,
    StoreOnce,
    Compressed,
}

/// Who writes a row. Its id is this plus its step.
pub const PARENT: u64 = 1000 * EPISODE;
pub const VICTIM: u64 = 2000 * EPISODE;
pub const EARLIER_VICTIM: u64 = 3000 * EPISODE;
pub const SAVED: u64 = 4000 * EPISODE;

pub fn ends_episode(id: u64) -> bool {
    id % EPISODE == EPISODE - 1
}

pub fn priority(id: u64) -> f64 {
    (1 + id % 5) as f64
}

fn pattern(seed: u64, words: u64) -> Vec<u8> {
    seed.wrapping_mul(0x9E37_79B9_7F4A_7C15).to_le_bytes().repeat(words as usize)
}

/// Noise, of which half is the same in every frame: a key frame serves many writes, and is soon in a full segment.
fn scene(seed: u64) -> Vec<u8> {
    let word = |at: u64| xxh3_64_with_seed(&at.to_le_bytes(), if at < 512 { 0 } else { seed });
    (0..1024).map(|at| word(at).to_le_bytes()).collect::<Vec<_>>().into_flattened()
}

const PATHS: [&[&str]; 5] = [&["id"], &["body"], &["frame"], &["next", "frame"], &["next", "done"]];

impl Kind {
    pub const ALL: [Self; 4] = [Self::Fixed, Self::Heterogeneous, Self::StoreOnce, Self::Compressed];

    pub fn create(self, directory: &Directory) -> Arc<Table> {
        let episodes = Episodes {
            end_keys: vec![Path::of(&["next", "done"])],
            init_key: Path::of(&["is_init"]),
            store_once: vec![Path::of(&["frame"])],
            ..Episodes::default()
        };
        let settings = match self {
            Self::Fixed => Settings::default(),
            Self::Heterogeneous => {
                Settings { heterogeneous: true, max_bytes: Some(MAX_BYTES), ..Settings::default() }
            }
            Self::StoreOnce => Settings { episodes: Some(episodes), ..Settings::default() },
            Self::Compressed => {
                let compress = Some(Compression { keys: episodes.store_once, level: 1 });
                Settings { compress, ..Settings::default() }
            }
        };
        let table = Table::in_directory(CAPACITY, settings, directory, false).unwrap();
        table.prioritize(1.0, 0.0).unwrap();
        table
    }

    /// The bytes at each of `PATHS`. A rewrite changes the version, which the id's leaf and the body show.
    pub fn leaves(self, id: u64, version: u64) -> [Vec<u8>; 5] {
        let body = if self == Self::Heterogeneous { 250 + id % 5 * 250 + 40 * version } else { 70 };
        let frame = |seed| match self {
            Self::Compressed => scene(seed),
            _ => pattern(seed, if self == Self::StoreOnce { 600 } else { 2 }),
        };
        [
            [id, version].map(u64::to_le_bytes).concat(),
            pattern(2 * id + version, body),
            frame(id),
            frame(if ends_episode(id) { !id } else { id + 1 }),
            vec![u8::from(ends_episode(id))],
        ]
    }

    pub fn row(self, id: u64, version: u64) -> Flat<'static> {
        let mut row = Flat::new(0);
        row.open(Container::Dict, &[]).unwrap();
        for (path, bytes) in PATHS.into_iter().zip(self.leaves(id, version)) {
            if path == ["next", "frame"] {
                row.text_key("next").and_then(|()| row.open(Container::Dict, &[])).unwrap();
            }
            row.text_key(path[path.len() - 1]).unwrap();
            row.leaf(Leaf::Tensor, DType::U8, &[bytes.len()], Cow::Owned(bytes)).unwrap();
        }
        row.close();
        row.close();
        row
    }

    /// Writes the `BATCH` rows from `first` on.
    pub fn write(self, writer: &Writer, first: u64) {
        let rows: Vec<_> = (first..first + BATCH).map(|id| self.row(id, 0)).collect();
        writer.write(&rows, Some((first..first + BATCH).map(priority).collect()), Origin::default()).unwrap();
    }

    /// Each row's id and version, after checking all its bytes.
    pub fn decode(self, mut value: Value) -> Vec<(u64, u64)> {
        if let Value::Rows(each) = value {
            return each.into_iter().flat_map(|row| self.decode(row)).collect();
        }
        let columns = PATHS.map(|path| match value.get(&Path::of(path).0) {
            Some(Value::Leaf(_, array)) => {
                array.bytes().chunks(*array.shape.last().unwrap()).map(<[u8]>::to_vec).collect::<Vec<_>>()
            }
            _ => panic!("a row lacks {path:?}"),
        });
        let check = |row: usize| {
            let [id, version] = [0, 1].map(|at| u64::from_le_bytes(columns[0][row].as_chunks().0[at]));
            let found = columns.iter().map(|column| &column[row]);
            assert!(version < 2 && found.eq(&self.leaves(id, version)), "row {id} is torn");
            (id, version)
        };
        (0..columns[0].len()).map(check).collect()
    }
}

pub fn writer(table: Arc<Table>) -> Writer {
    Writer::new(table, WriteOptions::default())
}
