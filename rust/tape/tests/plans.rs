//! Random tapes: a plan of a valid one gives what plain loops give, and no other reaches outside its buffers.

mod model;

use std::cell::Cell;

use proptest::collection::vec;
use proptest::prelude::any;
use proptest::test_runner::{Config, RngSeed, TestRunner};
use rlrs_tape::DType;

use model::{Choices, Writer, compare, spoil, survive};

/// The share of the cases for which `test` returns true. `TAPE_ROUNDS` multiplies their number.
fn share(cases: u32, test: impl Fn(&[u8]) -> bool) -> f64 {
    let cases = cases * std::env::var("TAPE_ROUNDS").map_or(1, |rounds| rounds.parse().unwrap());
    let config = Config {
        cases,
        rng_seed: RngSeed::Fixed(0),
        failure_persistence: None,
        max_shrink_iters: 256,
        ..Config::default()
    };
    let count = Cell::new(0);
    let outcome = TestRunner::new(config).run(&vec(any::<u8>(), 600), |bytes| {
        count.set(count.get() + u32::from(test(&bytes)));
        Ok(())
    });
    outcome.unwrap();
    f64::from(count.get()) / f64::from(cases)
}

#[test]
fn any_mixture_of_instructions_gives_what_plain_loops_give() {
    let compared = share(1000, |bytes| {
        let mut writer = Writer::new(bytes);
        writer.mixture();
        compare(&writer.finish(), &[1, 2]).is_some()
    });
    assert!(compared > 0.7, "{compared}");
}

#[test]
fn a_product_is_right_at_every_size_around_its_tiles_and_blocks() {
    let compared = share(150, |bytes| {
        let mut writer = Writer::new(bytes);
        let mut sizes = [1, 0, 0, 0];
        let small = [1, 2, 3, 4, 5, 6, 7, 8, 13, 16, 17, 32, 33, 48, 49, 0];
        sizes[1..].fill_with(|| writer.choices.pick(&small));
        match writer.choices.below(5) {
            0 => sizes[0] = writer.choices.pick(&[2, 3, 0]),
            long => sizes[long.min(3)] = writer.choices.pick(&[64, 130, 256, 257, 264, 265, 531]),
        }
        writer.product(sizes);
        compare(&writer.finish(), &[1]).is_some()
    });
    assert!(compared > 0.9, "{compared}");
}

#[test]
fn a_long_reduction_is_right_in_every_layout() {
    let compared = share(40, |bytes| {
        let mut writer = Writer::new(bytes);
        let shape =
            writer.choices.pick(&[&[17_000][..], &[2, 16_500], &[70, 300], &[5, 13, 270], &[3, 33, 65]]);
        let dtype = writer.choices.pick(&[DType::Float32, DType::Float32, DType::Int64, DType::Bool]);
        (0..3).for_each(|_| writer.reduce(dtype, shape));
        compare(&writer.finish(), &[1]).is_some()
    });
    assert!(compared > 0.9, "{compared}");
}

#[test]
fn threads_that_share_products_and_maps_change_nothing() {
    let shared = share(4, |bytes| {
        let mut writer = Writer::new(bytes);
        let sizes = writer.choices.pick(&[[1, 271, 259, 67], [1, 65, 263, 250], [2, 133, 129, 127]]);
        writer.product(sizes);
        (0..12).for_each(|_| writer.map(&[sizes[0], sizes[1], sizes[3]]));
        compare(&writer.finish(), &[2, 3]) == Some(true)
    });
    assert!(shared >= 0.5, "{shared}");
}

#[test]
fn a_spoiled_tape_is_refused_or_stays_within_its_buffers() {
    let accepted = share(3000, |bytes| {
        let (changes, rest) = bytes.split_at(24);
        let mut writer = Writer::new(rest);
        writer.mixture();
        let mut case = writer.finish();
        spoil(&mut case, &mut Choices(changes));
        survive(&case)
    });
    assert!((0.1..0.9).contains(&accepted), "{accepted}");
}
