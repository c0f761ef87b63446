//! Any bytes as a heterogeneous row, among sound ones. Sampling checks no checksum, so it parses them.
#![no_main]

use rlrs_fuzz::{FILES, description, exercise, places};

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let Some((&[dims, skeleton], rest)) = data.split_first_chunk() else { return };
    let mut file = FILES[1].clone();
    let layout = &serde_json::from_slice::<serde_json::Value>(description(&file)).unwrap()["layout"];
    let [blob, arena] =
        ["blob", "arena"].map(|name| places(&file).1 + layout[name].as_u64().unwrap() as usize);
    let counts = [u32::from(skeleton).to_le_bytes(), u32::from(dims % 8).to_le_bytes()];
    let row = [counts.as_flattened(), &rest[..rest.len().min(4000)]].concat();
    file[arena + 30_000..][..row.len()].copy_from_slice(&row);
    file[blob..][..16]
        .copy_from_slice([30_000u64.to_le_bytes(), (row.len() as u64).to_le_bytes()].as_flattened());
    exercise(&file);
});
