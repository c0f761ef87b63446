use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use rand::{RngExt, SeedableRng};
use rand_xoshiro::Xoshiro256PlusPlus;

use super::*;

const ALL: [Estimator; 5] =
    [Estimator::Gae, Estimator::Td0, Estimator::TdLambda, Estimator::VTrace, Estimator::RewardToGo];

struct Case {
    shape: Shape,
    /// Gamma, reward, value, next value and the two log-probabilities.
    numbers: [Vec<f64>; 6],
    done: Vec<u8>,
    terminated: Vec<u8>,
}

impl Case {
    fn random(shape: Shape, seed: u64) -> Self {
        let len = shape.rows * shape.steps * shape.width;
        let mut rng = Xoshiro256PlusPlus::seed_from_u64(seed);
        let mut numbers: [Vec<f64>; 6] = std::array::from_fn(|_| (0..len).map(|_| rng.random()).collect());
        let done: Vec<u8> = (0..len).map(|_| if rng.random_bool(0.1) { 255 } else { 0 }).collect();
        let terminated: Vec<u8> = done.iter().map(|&done| u8::from(done != 0 && rng.random())).collect();
        for (next, _) in numbers[3].iter_mut().zip(&terminated).filter(|(_, terminated)| **terminated != 0) {
            *next = f64::NAN;
        }
        Self { shape, numbers, done, terminated }
    }

    fn run<T: Real + Into<f64>>(&self, estimator: Estimator, threads: usize) -> Vec<f64> {
        let [gamma, reward, value, next, pi, mu] =
            self.numbers.each_ref().map(|all| all.iter().map(|&x| T::from_f64(x)).collect::<Vec<_>>());
        let inputs = Inputs {
            gamma: Factor::Each(&gamma),
            trace: Factor::All(T::from_f64(0.9)),
            rho_max: Factor::All(T::from_f64(1.1)),
            reward: &reward,
            done: &self.done,
            terminated: &self.terminated,
            value: estimator.has_target().then_some(&value),
            next_value: Some(&next),
            log_pi: Some(&pi),
            log_mu: Some(&mu),
        };
        let mut all = vec![T::ZERO; reward.len() * (1 + usize::from(estimator.has_target()))];
        let (out, target) = all.split_at_mut(reward.len());
        estimate(estimator, self.shape, &inputs, out, target, threads).unwrap();
        all.into_iter().map(Into::into).collect()
    }

    fn plain_loop(&self, estimator: Estimator) -> Vec<f64> {
        let [gamma, r, v, next, pi, mu] = &self.numbers;
        let Shape { steps, width, .. } = self.shape;
        let (mut out, mut target) = (vec![0.0; r.len()], vec![0.0; r.len()]);
        for i in (0..r.len()).rev() {
            let later = (self.done[i] == 0 && i / width % steps + 1 < steps).then_some(i + width);
            let n = if self.terminated[i] == 0 { next[i] } else { 0.0 };
            let (g, delta) = (gamma[i], r[i] + gamma[i] * n - v[i]);
            match estimator {
                Estimator::Td0 => out[i] = r[i] + g * n,
                Estimator::RewardToGo => out[i] = r[i] + later.map_or(0.0, |j| g * out[j]),
                Estimator::TdLambda => out[i] = r[i] + g * later.map_or(n, |j| 0.1 * n + 0.9 * out[j]),
                Estimator::Gae => {
                    out[i] = delta + later.map_or(0.0, |j| g * 0.9 * out[j]);
                    target[i] = out[i] + v[i];
                }
                Estimator::VTrace => {
                    let ratio = (pi[i] - mu[i]).exp();
                    let trace = later.map_or(0.0, |j| g * ratio.min(0.9) * (target[j] - v[j]));
                    target[i] = v[i] + ratio.min(1.1) * delta + trace;
                    out[i] = ratio.min(1.1) * (r[i] + g * later.map_or(n, |j| target[j]) - v[i]);
                }
            }
        }
        if estimator.has_target() { [out, target].concat() } else { out }
    }
}

fn close(got: &[f64], expected: &[f64], tolerance: f64) -> bool {
    got.len() == expected.len()
        && got.iter().zip(expected).all(|(a, b)| (a - b).abs() <= tolerance || (a.is_nan() && b.is_nan()))
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(0), ..ProptestConfig::default() })]

    #[test]
    fn agrees_with_a_plain_loop(
        rows in 0..4usize,
        steps in 0..70usize,
        width in prop_oneof![Just(1), 0..20usize],
        seed: u64,
        spoiled: Option<prop::sample::Index>,
    ) {
        let mut case = Case::random(Shape { rows, steps, width }, seed);
        // A NaN reward must spoil the earlier steps of its own episode, and nothing else.
        if let Some(index) = spoiled.filter(|_| !case.done.is_empty()) {
            *index.get_mut(&mut case.numbers[1]) = f64::NAN;
        }
        for estimator in ALL {
            let expected = case.plain_loop(estimator);
            prop_assert!(close(&case.run::<f64>(estimator, 1), &expected, 1e-12), "{estimator:?} in f64");
            prop_assert!(close(&case.run::<f32>(estimator, 1), &expected, 1e-5), "{estimator:?} in f32");
        }
    }
}

#[test]
fn threads_do_not_change_the_result() {
    let case = Case::random(Shape { rows: 1001, steps: 803, width: 1 }, 0);
    assert_eq!(useful_threads(case.done.len()), 3);
    for estimator in ALL {
        assert!(case.run::<f32>(estimator, 3) == case.run::<f32>(estimator, 1), "{estimator:?}");
    }
}

#[test]
fn short_and_missing_arrays_are_refused() {
    let (one, shape) = (Factor::All(1.0f32), Shape { rows: 1, steps: 2, width: 1 });
    let inputs = Inputs {
        gamma: one,
        trace: one,
        rho_max: one,
        reward: &[0.0; 2],
        done: &[0; 2],
        terminated: &[0; 2],
        value: None,
        next_value: None,
        log_pi: None,
        log_mu: None,
    };
    let run = |estimator, inputs| estimate(estimator, shape, &inputs, &mut [0.0; 2], &mut [], 1);
    assert_eq!(
        run(Estimator::Td0, inputs),
        Err(Error::Missing { estimator: Estimator::Td0, name: "next_value" })
    );
    assert_eq!(
        run(Estimator::RewardToGo, Inputs { done: &[0], ..inputs }),
        Err(Error::Length { name: "done", got: 1, expected: 2 })
    );
}
