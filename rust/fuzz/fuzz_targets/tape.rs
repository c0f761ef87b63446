//! A valid tape must give what plain loops give. Spoiled, it must be refused or stay within its buffers.
#![no_main]

#[path = "../../tape/tests/model/mod.rs"]
mod model;

use model::{Choices, Writer, compare, spoil, survive};

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let Some((changes, rest)) = data.split_at_checked(24) else { return };
    let mut writer = Writer::new(rest);
    writer.mixture();
    let mut case = writer.finish();
    if changes[0] % 4 == 0 {
        compare(&case, &[1]);
    } else {
        spoil(&mut case, &mut Choices(&changes[1..]));
        survive(&case);
    }
});
