//! A description with any text spliced into it, under a right checksum.
#![no_main]

use rlrs_fuzz::{FILES, description, exercise, places};

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let Some((&[kind, high, low, cut], text)) = data.split_first_chunk() else { return };
    let mut file = FILES[usize::from(kind) % FILES.len()].clone();
    let (mut json, (start, body)) = (description(&file).to_vec(), places(&file));
    let at = usize::from(u16::from_be_bytes([high, low])) % json.len();
    json.splice(at..json.len().min(at + usize::from(cut)), text.iter().copied());
    json.truncate(body - start - 16);
    let prefix = [(json.len() as u64).to_le_bytes(), xxhash_rust::xxh3::xxh3_64(&json).to_le_bytes()];
    file[start..][..16 + json.len()].copy_from_slice(&[prefix.as_flattened(), &json].concat());
    exercise(&file);
});
