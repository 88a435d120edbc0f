//! The sampler: greedy decoding, temperature, top-k, top-p (nucleus) and min-p sampling. It is the
//! last link of a request's [`chain`] of logit processors.
//!
//! A seed gives the same tokens on every machine and in every release. So the generator is fixed
//! (SplitMix64), `exp` comes from `libm`, and probabilities are integers, whose sums do not depend
//! on the order in which a selection happens to leave them.

mod chain;
mod logprobs;
mod penalties;
mod processor;
mod settings;

use std::hash::{BuildHasher, RandomState};

pub(crate) use self::chain::Chain;
pub use self::logprobs::{Token, TokenKind};
pub use self::processor::{LogitsProcessor, ProcessorError};
pub use self::settings::Sampling;

/// Why no token could be chosen.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub(crate) enum SampleError {
    /// The temperature is negative, infinite or not a number.
    #[error("a temperature of {0} has no meaning; give 0 for greedy decoding, or more")]
    Temperature(f32),
    /// `top_p` is not a probability.
    #[error("a top-p of {0} has no meaning; give a number from 0 to 1")]
    TopP(f32),
    /// Nor is `min_p`.
    #[error("a min-p of {0} has no meaning; give a number from 0 to 1")]
    MinP(f32),
    /// It is not a positive number.
    #[error("a repetition penalty of {0} has no meaning; give more than 0, and 1 for none")]
    RepetitionPenalty(f32),
    /// A presence or frequency penalty is infinite or not a number.
    #[error("a {name} penalty of {penalty} has no meaning; give a finite number, and 0 for none")]
    Penalty { name: &'static str, penalty: f32 },
    /// The chain left no token.
    #[error("the logit bias, grammar or logits processors allow no token here")]
    AllMasked,
    /// The chain made a NaN or an infinity.
    #[error("a logit bias, penalty or logits processor made a logit infinite or not a number")]
    EditedNotFinite,
    /// A processor forced an id beyond the vocabulary.
    #[error("a logits processor forces token {0}, which the model does not have")]
    UnknownForced(u32),
    /// The model gave a NaN or an infinity.
    #[error("the model's logits are not finite numbers; its weights may be damaged")]
    NotFinite,
}

/// A token and its weight (its unnormalised probability) in one word. Sorted upwards, the
/// likeliest comes first, and the lower id of two that tie.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Candidate(u64);

impl Candidate {
    /// The weight of the likeliest token.
    const FULL_WEIGHT: f32 = (1u32 << 31) as f32;
    /// Below this exponent a weight rounds to 0.
    const MIN_EXPONENT: f32 = -21.4;

    fn new(token: u32, exponent: f32) -> Self {
        let weight = (libm::expf(exponent) * Self::FULL_WEIGHT) as u32;
        Self(u64::from(!weight) << 32 | u64::from(token))
    }

    fn token(self) -> u32 {
        self.0 as u32
    }

    fn weight(self) -> u64 {
        !self.0 >> 32
    }
}

/// Scratch space for a draw, which all samplers share: eight bytes for each token at most, and none
/// when greedy.
#[derive(Debug, Default)]
pub(crate) struct Candidates(Vec<Candidate>);

impl Candidates {
    pub(crate) fn with_capacity(vocabulary: usize) -> Self {
        Self(Vec::with_capacity(vocabulary))
    }
}

/// Draws the tokens of one sequence.
#[derive(Debug)]
struct Sampler {
    sampling: Sampling,
    state: u64,
}

impl Sampler {
    fn new(sampling: Sampling) -> Self {
        let state = sampling.seed.unwrap_or_else(|| RandomState::new().hash_one(()));
        Self { sampling, state }
    }

    fn sample(
        &mut self,
        logits: &[f32],
        Candidates(candidates): &mut Candidates,
    ) -> Result<u32, SampleError> {
        self.sampling.check_ranges()?;
        let Sampling { temperature, top_k, top_p, min_p, .. } = self.sampling;
        let best = argmax(logits).ok_or(SampleError::NotFinite)?;
        if temperature == 0.0 || top_k == 1 {
            return Ok(best as u32);
        }
        let random = self.next_random();

        candidates.clear();
        candidates.extend(logits.iter().zip(0..).filter_map(|(logit, token)| {
            let exponent = (logit - logits[best]) / temperature;
            (exponent > Candidate::MIN_EXPONENT).then(|| Candidate::new(token, exponent))
        }));
        let mut kept = candidates.as_mut_slice();
        if (1..kept.len()).contains(&top_k) {
            kept = kept.select_nth_unstable(top_k).0;
        }
        if top_p < 1.0 {
            let wanted = (total_weight(kept) as f64 * f64::from(top_p)).ceil() as u64;
            let last = select_by_weight(kept, wanted.saturating_sub(1));
            kept = &mut kept[..=last];
        }
        if min_p > 0.0 {
            let count = kept.len();
            let min_weight = (min_p * Candidate::FULL_WEIGHT) as u64;
            candidates.truncate(count);
            candidates.retain(|candidate| candidate.weight() >= min_weight);
            kept = candidates;
        }
        let point = (u128::from(random) * u128::from(total_weight(kept))) >> 64;
        let drawn = select_by_weight(kept, point as u64);
        Ok(kept[drawn].token())
    }

    /// Uses up the random number of one draw.
    fn skip_draw(&mut self) {
        self.next_random();
    }

    /// SplitMix64, with the constants of Steele, Lea and Flood.
    fn next_random(&mut self) -> u64 {
        self.state = self.state.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.state ^ self.state >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ mixed >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        mixed ^ mixed >> 31
    }
}

/// A model's own logits must all be finite. The sampler takes minus infinity for a masked token.
pub(crate) fn check_finite(logits: &[f32]) -> Result<(), SampleError> {
    // With no early exit, the loop is vectorised.
    let are_finite = logits.iter().fold(true, |all, logit| all & logit.is_finite());
    are_finite.then_some(()).ok_or(SampleError::NotFinite)
}

/// The index of the first largest logit, if that is finite and none is NaN.
///
/// Tracking an index would keep the loop scalar, so it finds the best block and then looks inside.
fn argmax(logits: &[f32]) -> Option<usize> {
    const BLOCK: usize = 256;
    let mut best = f32::NEG_INFINITY;
    let mut best_block = 0;
    for (index, block) in logits.chunks(BLOCK).enumerate() {
        let largest = largest(block)?;
        if largest > best {
            best = largest;
            best_block = index;
        }
    }
    let start = best_block * BLOCK;
    let within = logits[start..].iter().position(|&logit| logit == best)?;
    best.is_finite().then_some(start + within)
}

/// The largest value, or `None` if one is NaN.
fn largest(values: &[f32]) -> Option<f32> {
    const LANES: usize = 16;
    let (vectors, tail) = values.as_chunks::<LANES>();
    let mut lanes = [f32::NEG_INFINITY; LANES];
    for vector in vectors {
        for (lane, &value) in lanes.iter_mut().zip(vector) {
            *lane = if value > *lane { value } else { *lane };
        }
    }
    let any_nan = values.iter().fold(false, |any, value| any | value.is_nan());
    (!any_nan).then(|| lanes.iter().chain(tail).copied().fold(f32::NEG_INFINITY, f32::max))
}

fn total_weight(candidates: &[Candidate]) -> u64 {
    candidates.iter().map(|candidate| candidate.weight()).sum()
}

/// A weighted quickselect: finds, in linear time, the index at which the cumulative weight of the
/// sorted candidates would exceed `point`. It leaves that candidate at that index, and all likelier
/// ones before it.
fn select_by_weight(candidates: &mut [Candidate], mut point: u64) -> usize {
    let mut start = 0;
    let mut end = candidates.len();
    while end - start > 1 {
        let half = (end - start) / 2;
        let likelier = total_weight(candidates[start..end].select_nth_unstable(half).0);
        if point < likelier {
            end = start + half;
        } else {
            point -= likelier;
            start += half;
        }
    }
    start
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn draws(sampling: Sampling, logits: &[f32], count: usize) -> Vec<u32> {
        let mut sampler = Sampler::new(sampling);
        (0..count).map(|_| sampler.sample(logits, &mut Candidates::default()).unwrap()).collect()
    }

    #[test]
    fn draws_follow_the_filtered_distribution() {
        let logits = [0.1f32, 0.4, 0.0, 0.2, 0.3].map(f32::ln);
        let warm = Sampling::default().temperature(1.0).seed(1);
        for (sampling, weights) in [
            (warm, [1.0, 4.0, 0.0, 2.0, 3.0]),
            (warm.temperature(0.5), [1.0, 16.0, 0.0, 4.0, 9.0]),
            (warm.top_k(3), [0.0, 4.0, 0.0, 2.0, 3.0]),
            (warm.top_k(99).top_p(0.75), [0.0, 4.0, 0.0, 2.0, 3.0]),
            (warm.top_k(3).top_p(0.75), [0.0, 4.0, 0.0, 0.0, 3.0]),
            (warm.min_p(0.45), [0.0, 4.0, 0.0, 2.0, 3.0]),
            (warm.min_p(0.45).temperature(0.5), [0.0, 16.0, 0.0, 0.0, 9.0]),
            (warm.min_p(0.45).top_p(0.75), [0.0, 4.0, 0.0, 2.0, 3.0]),
            (warm.min_p(0.1).top_k(2), [0.0, 4.0, 0.0, 0.0, 3.0]),
            (warm.min_p(1.0), [0.0, 1.0, 0.0, 0.0, 0.0]),
            (warm.top_p(0.0), [0.0, 1.0, 0.0, 0.0, 0.0]),
        ] {
            let tokens = draws(sampling, &logits, 20_000);
            for (token, weight) in (0..).zip(weights) {
                let share = tokens.iter().filter(|&&drawn| drawn == token).count() as f64 / 2e4;
                let expected = weight / weights.iter().sum::<f64>();
                let slack = if weight == 0.0 { 0.0 } else { 0.015 };
                assert!((share - expected).abs() <= slack, "{sampling:?}: {token} had {share}");
            }
        }
    }

    #[test]
    fn a_seed_gives_the_published_splitmix_stream() {
        // Among 256 equal logits a draw is the top byte of the generator's output, which for seed 0
        // is e220a839..., 6e789e6a..., 06c45d18..., f88bb8a8...
        let sampling = Sampling::default().temperature(0.7).seed(0);
        assert_eq!(draws(sampling, &[1.5; 256], 4), [0xe2, 0x6e, 0x06, 0xf8]);
    }

    #[test]
    fn runs_without_a_seed_differ() {
        let run = || draws(Sampling::default().temperature(1.0), &[0.0; 256], 16);
        assert_ne!(run(), run());
    }

    #[test]
    fn logits_that_are_not_finite_give_no_token() {
        let spoiled = |index: usize, value| {
            let mut logits = vec![1.0; 1000];
            logits[index] = value;
            logits
        };
        let nans = [0, 300, 999].map(|index| spoiled(index, f32::NAN));
        let others = [spoiled(7, f32::INFINITY), vec![f32::NEG_INFINITY; 40], vec![]];
        for logits in nans.iter().chain(&others) {
            for temperature in [0.0, 1.0] {
                let mut sampler = Sampler::new(Sampling::default().temperature(temperature));
                assert_eq!(
                    sampler.sample(logits, &mut Candidates::default()),
                    Err(SampleError::NotFinite)
                );
            }
        }
    }

    #[test]
    fn meaningless_settings_are_refused() {
        let sample = |sampling| Sampler::new(sampling).sample(&[0.0], &mut Candidates::default());
        let greedy = Sampling::default();
        assert_eq!(sample(greedy.temperature(-1.0)), Err(SampleError::Temperature(-1.0)));
        assert_eq!(sample(greedy.top_p(1.5)), Err(SampleError::TopP(1.5)));
        assert!(sample(greedy.temperature(f32::NAN)).is_err());
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn greedy_takes_the_lowest_id_among_the_largest(
            levels in prop::collection::vec(-200i16..200, 1..900),
        ) {
            let first = levels.iter().position(|level| Some(level) == levels.iter().max());
            let logits: Vec<f32> = levels.iter().map(|&level| level.into()).collect();
            prop_assert_eq!(Some(draws(Sampling::default(), &logits, 1)[0] as usize), first);
        }

        #[test]
        fn selecting_by_weight_agrees_with_a_full_sort(
            exponents in prop::collection::vec(-4i8..=0, 1..200),
            share in 0.0..1.0f64,
        ) {
            let mut candidates: Vec<_> =
                (0..).zip(exponents).map(|(token, x)| Candidate::new(token, x.into())).collect();
            let point = (total_weight(&candidates) as f64 * share) as u64;
            let mut sorted = candidates.clone();
            sorted.sort();
            let expected = (0..sorted.len()).find(|&at| total_weight(&sorted[..=at]) > point);
            let found = select_by_weight(&mut candidates, point);
            prop_assert_eq!(Some(found), expected);
            candidates[..found].sort();
            prop_assert_eq!(&candidates[..=found], &sorted[..=found]);
        }
    }
}
