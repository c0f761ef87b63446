//! Any bytes in the header's counters, the first lane and seats, the slots, the tree and the arena's start.
#![no_main]

use rlrs_fuzz::{FILES, exercise, places};

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let Some((&kind, changes)) = data.split_first() else { return };
    let mut file = FILES[usize::from(kind) % FILES.len()].clone();
    let body = places(&file).1;
    for &[area, high, low, byte] in changes.as_chunks().0 {
        let areas = [(0, 384), (4096, 24), (20_480, 128), (body, 2560), (body + 4096, 2048)];
        let (start, len) = areas[usize::from(area) % areas.len()];
        if let Some(place) = file.get_mut(start + usize::from(u16::from_be_bytes([high, low])) % len) {
            *place = byte;
        }
    }
    file.truncate(file.len() - usize::from(kind / 3).saturating_sub(80) * 20_000);
    exercise(&file);
});
