//! The table through its Rust interface, which is also what runs on platforms that have no torch here.

use std::borrow::Cow;
use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use proptest::prelude::*;
use rlrs_core::row::{Container, DType, Flat, Kind, Path, Value};
use rlrs_core::{
    Collation, Destination, Episodes, Error, Order, Origin, Recipe, Reduction, Request, Settings, Steps,
    Table, WriteOptions, Writer,
};
use xxhash_rust::xxh3::xxh3_64;

fn write(writer: &Writer, byte: u8, len: usize, priority: f64) -> u64 {
    let mut row = Flat::new(0);
    row.leaf(Kind::Tensor, DType::U8, &[len], Cow::Owned(vec![byte; len])).unwrap();
    writer.write(&[row], Some(vec![priority]), Origin::default()).unwrap()[0]
}

fn writer(table: Arc<Table>, heterogeneous: bool) -> Writer {
    table.configure(Settings { heterogeneous, ..Settings::default() }).unwrap();
    table.prioritize(1.0, 0.0).unwrap();
    Writer::new(table, WriteOptions::default())
}

fn rows(value: Value) -> Vec<Vec<u8>> {
    match value {
        Value::Leaf(Kind::Batch, array) => array.bytes().chunks(array.shape[1]).map(<[u8]>::to_vec).collect(),
        Value::Leaf(_, array) => vec![array.bytes().to_vec()],
        Value::Rows(each) => each.into_iter().flat_map(rows).collect(),
        _ => panic!("these tests write only arrays"),
    }
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 40,
        rng_seed: proptest::test_runner::RngSeed::Fixed(0),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn a_reopened_table_equals_a_list(
        capacity in 1usize..40,
        heterogeneous: bool,
        written in prop::collection::vec((any::<u8>(), 1usize..90_000, 1u8..9), 1..120),
    ) {
        let directory = tempfile::tempdir().unwrap();
        let writer = writer(Table::in_directory(capacity as u64, Settings::default(), directory.path(), false).unwrap(), heterogeneous);
        let mut model = Vec::new();
        for (number, &(byte, len, priority)) in written.iter().enumerate() {
            let len = if heterogeneous { len } else { 700 };
            prop_assert_eq!(write(&writer, byte, len, priority.into()) as usize, number % capacity);
            model.resize(model.len().max(number % capacity + 1), (Vec::new(), 0));
            model[number % capacity] = (vec![byte; len], priority);
        }
        drop(writer);
        let (table, _) = Table::open(directory.path(), true).unwrap();
        let slots: Vec<_> = (0..model.len() as i64).collect();
        let found = rows(table.read(&slots, false, &Recipe::default(), Request::default()).unwrap().value);
        prop_assert!(found.iter().eq(model.iter().map(|(row, _)| row)));
        prop_assert_eq!(table.priorities().unwrap().unwrap().mass, model.iter().map(|&(_, p)| f64::from(p)).sum::<f64>());
        prop_assert_eq!(table.verify().unwrap().fault_count, 0);
    }
}

#[test]
fn an_outline_draws_the_slots_of_its_source() {
    let [source, outline] = [(); 2].map(|()| writer(Table::in_memory(7).unwrap(), false));
    (1..=10).for_each(|byte| _ = write(&source, byte, 3, byte.into()));
    assert!(matches!(outline.table().outline(source.table()), Err(Error::Refused(_))));
    let mut stub = Flat::new(0);
    stub.leaf(Kind::Tensor, DType::U8, &[0], Cow::Borrowed(&[])).unwrap();
    outline.seal(&[stub]).unwrap();
    let mut slots = [0; 5000];
    assert!(!outline.table().uniform_slots(3, &mut slots).unwrap());

    outline.table().outline(source.table()).unwrap();
    let drawn = |writer: &Writer, order| {
        let request = Request { size: 5000, seed: 3, ..Request::default() };
        let batch = writer.table().sample(&Recipe { order, ..Recipe::default() }, request).unwrap().unwrap();
        (batch.index.bytes().to_vec(), batch.generation.map(|each| each.bytes().to_vec()))
    };
    assert_eq!(drawn(&outline, Order::Prioritized), drawn(&source, Order::Prioritized));
    assert!(outline.table().uniform_slots(3, &mut slots).unwrap());
    assert_eq!(slots.map(i64::to_le_bytes).as_flattened(), drawn(&source, Order::Uniform).0);
}

#[test]
fn threads_tear_no_row_and_leave_the_tree_right() {
    for heterogeneous in [false, true] {
        let (writer, done) = (writer(Table::in_memory(32).unwrap(), heterogeneous), AtomicBool::new(false));
        let table = writer.table();
        let len = |byte: u8| if heterogeneous { 600 + 97 * usize::from(byte) } else { 600 };
        write(&writer, 0, 600, 1.0);
        std::thread::scope(|scope| {
            for _ in 0..2 {
                scope.spawn(|| {
                    for byte in (0..=255).cycle().take_while(|_| !done.load(Relaxed)) {
                        write(&writer, byte, len(byte), 2.0);
                    }
                });
            }
            let recipe = Recipe { order: Order::Prioritized, ..Recipe::default() };
            let (mut batches, mut bytes) = (0, BTreeSet::new());
            // Writers can hide all of so small a table for a moment, and may be slow to start.
            let whole = (0..1_000_000).find_map(|seed| {
                let request = Request { size: 16, seed, collation: Collation::Rows, ..Request::default() };
                match table.sample(&recipe, request) {
                    Ok(Some(batch)) => {
                        let rows = rows(batch.value);
                        let is_whole = |row: &Vec<u8>| *row == vec![row[0]; len(row[0])];
                        let priority = vec![(seed % 7) as f64 + 1.0];
                        let sound = rows.len() == 16
                            && rows.iter().all(is_whole)
                            && table.update_priorities(&[0], None, priority, Reduction::Max).is_ok();
                        batches += 1;
                        bytes.extend(rows.iter().map(|row| row[0]));
                        // More rows than the table holds, so some were overwritten between the draws.
                        (!sound || (batches >= 3000 && bytes.len() > 64)).then_some(sound)
                    }
                    Err(Error::Empty(_)) if seed - batches < 300 => None,
                    _ => Some(false),
                }
            });
            done.store(true, Relaxed);
            assert_eq!(whole, Some(true), "after {batches} batches of {} different rows", bytes.len());
        });
        assert_eq!(table.verify().unwrap().faults, Vec::<String>::new());
    }
}

/// The error for a checkpoint's bytes after `change`.
fn refusal(change: impl FnOnce(&mut Vec<u8>)) -> String {
    let (checkpoint, mut bytes) = (Table::in_memory(4).unwrap().checkpoint(None).unwrap(), Vec::new());
    std::io::Read::read_to_end(&mut checkpoint.file(), &mut bytes).unwrap();
    change(&mut bytes);
    Table::from_bytes(&bytes).err().unwrap().to_string()
}

#[test]
fn an_unknown_flag_is_from_a_newer_release_only_if_the_checksum_agrees() {
    assert!(refusal(|bytes| bytes[15] = 1).contains("fails its checksum"));
    let signed = refusal(|bytes| {
        bytes[15] = 1;
        let checksum = xxh3_64(&bytes[..24]);
        bytes[24..32].copy_from_slice(&checksum.to_le_bytes());
    });
    assert!(signed.contains("newer rlrs: its header has the flags 0x1000001"), "{signed}");
}

#[test]
fn an_unknown_key_in_the_description_is_from_a_newer_release() {
    for key in ["layout", "max_bytes"] {
        let error = refusal(|bytes| {
            let (prefix, text) = bytes[151_552..].split_at_mut(16);
            let text = &mut text[..u64::from_le_bytes(*prefix.first_chunk().unwrap()) as usize];
            let at = text.windows(key.len()).position(|found| found == key.as_bytes()).unwrap();
            text[at] = b'Z';
            prefix[8..].copy_from_slice(&xxh3_64(text).to_le_bytes());
        });
        assert!(error.contains("newer rlrs") && error.contains(&format!("Z{}", &key[1..])), "{error}");
    }
}

#[test]
fn window_lengths_replace_a_stored_field_of_their_name_in_a_destination_too() {
    let steps = |count: usize| {
        let mut rows = Flat::new(usize::from(count > 1));
        let number = |rows: &mut Flat, key, dtype: DType, bytes: &[u8]| {
            rows.text_key(key).unwrap();
            rows.leaf(Kind::Tensor, dtype, &[count, 1], bytes.repeat(count).into()).unwrap();
        };
        rows.open(Container::Dict, &[]).unwrap();
        number(&mut rows, "steps_to_next_obs", DType::I64, &99i64.to_le_bytes());
        rows.text_key("next").unwrap();
        rows.open(Container::Dict, &[]).unwrap();
        number(&mut rows, "reward", DType::F32, &1f32.to_le_bytes());
        rows.close();
        rows.close();
        rows
    };
    let table = Table::in_memory(8).unwrap();
    let episodes = Episodes { init_key: Path::of(&["is_init"]), ..Episodes::default() };
    table.configure(Settings { episodes: Some(episodes), ..Settings::default() }).unwrap();
    Writer::new(table.clone(), WriteOptions::default()).write(&[steps(8)], None, Origin::default()).unwrap();

    let (mut length, mut reward) = ([0; 8], [0; 4]);
    let into = Some(Destination::new(steps(1), [&mut length[..], &mut reward[..]]));
    let recipe = Recipe { steps: Steps { n_step: Some((3, 0.5)), ..Steps::default() }, ..Recipe::default() };
    table.sample(&recipe, Request { size: 1, into, ..Request::default() }).unwrap();
    assert_eq!((i64::from_le_bytes(length), f32::from_le_bytes(reward)), (3, 1.75));
}
