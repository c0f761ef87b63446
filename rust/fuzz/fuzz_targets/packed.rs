//! Any bytes spliced into a compressed value or its key frame, under right hashes, so that zstd gets them.
#![no_main]

use rlrs_fuzz::{FILES, description, exercise, places, word};
use xxhash_rust::xxh3::xxh3_64_with_seed;

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let Some((&[kind, slot, at, cut], text)) = data.split_first_chunk() else { return };
    let mut file = FILES[3 + usize::from(kind % 2)].clone();
    let layout = &serde_json::from_slice::<serde_json::Value>(description(&file)).unwrap()["layout"];
    let [packed, stride, arena] =
        ["packed", "stride", "arena"].map(|name| layout[name].as_u64().unwrap() as usize);
    let (body, mut seed) = (places(&file).1, 0);
    let reference = body + usize::from(slot % 20) * stride + packed;
    // The key frame first, since its length and hash are the seed of the value's.
    for (words, position, is_chosen) in
        [(reference + 16, 30_000, kind & 2 != 0), (reference, 40_000, kind & 2 == 0)]
    {
        let (old, len) = (body + arena + word(&file, words) as usize, word(&file, words + 8) as u32 as usize);
        let mut coded = file[old..][..len].to_vec();
        if is_chosen {
            let at = usize::from(at) % (len + 1);
            coded.splice(at..len.min(at + usize::from(cut)), text.iter().copied().take(4000));
        }
        if !coded.is_empty() {
            seed = xxh3_64_with_seed(&coded, seed) << 32 | coded.len() as u64;
            file[body + arena + position..][..coded.len()].copy_from_slice(&coded);
            file[words..][..16].copy_from_slice([position as u64, seed].map(u64::to_le_bytes).as_flattened());
        }
    }
    exercise(&file);
});
