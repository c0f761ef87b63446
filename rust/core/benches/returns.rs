//! The return scans without Python around them.

use std::hint::black_box;

use criterion::{BenchmarkId, Criterion, Throughput, criterion_group, criterion_main};
use rand::{RngExt, SeedableRng};
use rand_xoshiro::Xoshiro256PlusPlus;
use rlrs_core::returns::{Estimator, Factor, Inputs, Shape, estimate};

fn scans(criterion: &mut Criterion) {
    let mut rng = Xoshiro256PlusPlus::seed_from_u64(0);
    let mut group = criterion.benchmark_group("returns");
    for (estimator, rows, steps, width) in [
        (Estimator::Gae, 300, 500, 1),
        (Estimator::Gae, 1, 512, 1),
        (Estimator::Gae, 1, 500, 300),
        (Estimator::TdLambda, 300, 500, 1),
        (Estimator::Td0, 300, 500, 1),
        (Estimator::VTrace, 300, 500, 1),
    ] {
        let len = rows * steps * width;
        let [reward, value, next_value]: [Vec<f32>; 3] =
            std::array::from_fn(|_| (0..len).map(|_| rng.random()).collect());
        let done: Vec<u8> = (0..len).map(|_| rng.random_bool(0.1).into()).collect();
        let inputs = Inputs {
            gamma: Factor::All(0.99),
            trace: Factor::All(0.95),
            rho_max: Factor::All(1.0),
            reward: &reward,
            done: &done,
            terminated: &done,
            value: Some(&value),
            next_value: Some(&next_value),
            log_pi: Some(&value),
            log_mu: Some(&next_value),
        };
        let mut out = vec![0.0; len];
        let mut target = vec![0.0; if estimator.has_target() { len } else { 0 }];
        let shape = Shape { rows, steps, width };
        group.throughput(Throughput::Elements(len as u64));
        group.bench_function(
            BenchmarkId::new(format!("{estimator:?}"), format!("{rows}x{steps}x{width}")),
            |b| {
                b.iter(|| estimate(estimator, shape, black_box(&inputs), &mut out, &mut target, 1).unwrap());
            },
        );
    }
    group.finish();
}

criterion_group!(benches, scans);
criterion_main!(benches);
