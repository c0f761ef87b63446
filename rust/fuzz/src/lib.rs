//! What the fuzz targets share: small sound tables to damage, and everything that can be done with one.
//! Errors are fine. A panic, a crash, a hang or a huge allocation is a finding.

use std::borrow::Cow;
use std::sync::{Arc, LazyLock};

use rlrs_core::row::{Container, DType, Flat, Kind, Number, Path};
use rlrs_core::{
    Collation, FILE_NAME, Order, Origin, Recipe, Reduction, Request, Slicing, Steps, Table, WriteOptions,
    Writer,
};

pub const HEADER_LEN: usize = 151_552;

const SETTINGS: [&str; 5] = [
    "{}",
    r#"{"heterogeneous": true, "max_bytes": 100000,
        "episodes": {"id_keys": [], "end_keys": [], "init_key": ["i"], "required": [], "store_once": []}}"#,
    r#"{"episodes": {"id_keys": [], "end_keys": [], "init_key": ["i"], "required": [], "store_once": [["o"]]}}"#,
    r#"{"episodes": {"id_keys": [], "end_keys": [], "init_key": ["i"], "required": [], "store_once": [["o"]]},
        "compress": {"keys": [["o"]], "level": 1}}"#,
    r#"{"heterogeneous": true, "max_bytes": 100000, "compress": {"keys": [["o"]], "level": 1}}"#,
];

fn recipes() -> [Recipe; 5] {
    let (truncated_key, init_key) = (Some(Path::of(&["next", "truncated"])), Some(Path::of(&["o"])));
    let slices = Some(Slicing { slice_len: Some(2), truncated_key, init_key, ..Slicing::default() });
    let steps =
        Steps { n_step: Some((2, 0.5)), frame_stack: vec![(Path::of(&["o"]), 2)].into(), ..Steps::default() };
    [
        Recipe::default(),
        Recipe { order: Order::Prioritized, ..Recipe::default() },
        Recipe {
            order: Order::Epoch { lane: 0.into(), shuffle: true, drop_last: false },
            ..Recipe::default()
        },
        Recipe { slices, ..Recipe::default() },
        Recipe { steps, ..Recipe::default() },
    ]
}

fn write(table: &Arc<Table>, steps: u8) {
    let writer = Writer::new(table.clone(), WriteOptions::default());
    let width = if table.settings().is_ok_and(|settings| settings.compress.is_some()) { 200 } else { 3 };
    for step in 0..steps {
        let mut row = Flat::new(0);
        let leaf = |row: &mut Flat, key, byte, len: u8| {
            let bytes = (0..len).map(|at| if at < 3 { byte } else { at }).collect();
            row.text_key(key)
                .and_then(|()| row.leaf(Kind::Tensor, DType::U8, &[len.into()], Cow::Owned(bytes)))
                .unwrap()
        };
        row.open(Container::Dict, &[]).unwrap();
        leaf(&mut row, "o", step, width);
        row.text_key("next").and_then(|()| row.open(Container::Dict, &[])).unwrap();
        leaf(&mut row, "o", step + 1, width);
        leaf(&mut row, "reward", 1, 3);
        row.close();
        row.close();
        let _ = writer.write(&[row], None, Origin::default());
    }
}

/// The files of a fixed, a heterogeneous and a trajectory table, and of the last two compressed.
pub static FILES: LazyLock<[Vec<u8>; 5]> = LazyLock::new(|| {
    SETTINGS.map(|settings| {
        let table = Table::in_memory(20).unwrap();
        table.configure(serde_json::from_str(settings).unwrap()).unwrap();
        table.prioritize(0.5, 1e-8).unwrap();
        write(&table, 27);
        let (checkpoint, mut bytes) = (table.checkpoint(None).unwrap(), Vec::new());
        std::io::Read::read_to_end(&mut checkpoint.file(), &mut bytes).unwrap();
        bytes
    })
});

pub fn word(file: &[u8], offset: usize) -> u64 {
    u64::from_le_bytes(*file[offset..].first_chunk().unwrap())
}

/// Where the current description's prefix is, and where the body starts.
pub fn places(file: &[u8]) -> (usize, usize) {
    let place = word(file, 40) as usize;
    (
        HEADER_LEN + ((place & 0xFFFF_FFFF) - 1) * 64,
        (HEADER_LEN + (place >> 32 & 0x7FFF_FFFF) * 64).next_multiple_of(4096),
    )
}

pub fn description(file: &[u8]) -> &[u8] {
    let start = places(file).0;
    &file[start + 16..][..word(file, start) as usize]
}

pub fn exercise(file: &[u8]) {
    static DIRECTORY: LazyLock<tempfile::TempDir> = LazyLock::new(|| tempfile::tempdir().unwrap());
    let path = DIRECTORY.path().join(FILE_NAME);
    std::fs::write(&path, file).unwrap();
    if let Ok((table, _)) = Table::open(DIRECTORY.path(), true) {
        let _ = (table.verify(), table.summary(), table.len());
        let layouts =
            [Collation::Stacked, Collation::Jagged, Collation::Padded { value: Number::Int(1), left: true }];
        for (recipe, collation) in recipes().iter().flat_map(|recipe| layouts.map(|layout| (recipe, layout)))
        {
            let _ = table.sample(recipe, Request { size: 20, beta: 0.5, collation, ..Request::default() });
        }
        let _ = table.update_priorities(&[0, 19], None, vec![2.0], Reduction::Max);
        write(&table, 3);
        let _ = (table.checkpoint(None), table.clear(true));
    }
    std::fs::remove_file(path).unwrap();
}
