//! Turns a draft's logits into candidates, and learns how often those are accepted, by the
//! confidence that the draft had in them.

use super::acceptance::{AcceptanceRates, Verification};
use super::draft::{Candidate, DraftTree};

/// The prior acceptance rate of the likeliest token, for each confidence bucket: a fifth of the
/// range of the probability that the draft model gives it.
const FIRST_PRIORS: [f64; 5] = [0.25, 0.42, 0.65, 0.8, 0.96];
/// The same for a further candidate, once those before it are rejected. Its confidence is its share
/// of the probability that they leave, and each bucket has twice the confidence of the last.
const FURTHER_PRIORS: [f64; 6] = [0.03, 0.07, 0.14, 0.28, 0.48, 0.68];
/// A bucket sees few tokens, and noise in its rate misshapes the tree.
const BUCKET_PRIOR_WEIGHT: f64 = 12.0;
/// Light, so that a draft model that is mostly wrong soon stops running.
const OVERALL_PRIOR_WEIGHT: f64 = 4.0;

pub(super) struct CandidateRates {
    /// The buckets of [`FIRST_PRIORS`], then those of [`FURTHER_PRIORS`].
    by_confidence: AcceptanceRates,
    overall: AcceptanceRates,
}

impl CandidateRates {
    pub fn new(overall_prior: f64) -> Self {
        Self {
            by_confidence: AcceptanceRates::new(
                &[&FIRST_PRIORS[..], &FURTHER_PRIORS].concat(),
                BUCKET_PRIOR_WEIGHT,
            ),
            overall: AcceptanceRates::new(&[overall_prior], OVERALL_PRIOR_WEIGHT),
        }
    }

    /// The rate of a likeliest token that is not drafted yet, and so has no bucket.
    pub fn overall(&self) -> f64 {
        self.overall.rate(0)
    }

    /// Called for each sampled token, with the candidates for its position.
    pub fn learn(&mut self, candidates: &[Candidate], token: u32) {
        let verify =
            |it: &Candidate| Verification { bucket: it.bucket, is_accepted: it.token == token };
        let rejected = candidates.iter().take_while(|it| it.token != token).count();
        self.by_confidence.record(candidates.iter().take(rejected + 1).map(verify));
        self.overall.record(candidates.first().map(|it| Verification { bucket: 0, ..verify(it) }));
    }

    /// Gives `node` up to `count` of the likeliest tokens of `logits` as children.
    pub fn add_children(&self, tree: &mut DraftTree, node: usize, logits: &[f32], count: usize) {
        let mut probability_left = 1.0;
        let mut all_rejected = 1.0;
        for (rank, (token, probability)) in top_tokens(logits, count).into_iter().enumerate() {
            let bucket = bucket(rank, probability / probability_left);
            let rate = all_rejected * self.by_confidence.rate(bucket);
            tree.add(node, token, rate);
            tree.nodes[node].candidates.push(Candidate { token, bucket });
            probability_left -= probability;
            all_rejected -= rate;
        }
    }
}

fn bucket(rank: usize, confidence: f32) -> usize {
    if rank == 0 {
        return ((confidence * FIRST_PRIORS.len() as f32) as usize).min(FIRST_PRIORS.len() - 1);
    }
    let halvings = (-confidence.log2() as usize).min(FURTHER_PRIORS.len() - 1);
    FIRST_PRIORS.len() + FURTHER_PRIORS.len() - 1 - halvings
}

/// Up to `count` of the likeliest tokens, in order, with their probabilities.
fn top_tokens(logits: &[f32], count: usize) -> Vec<(u32, f32)> {
    /// Tokens this far behind add next to nothing, and are nearly all.
    const NEGLIGIBLE: f32 = -12.0;
    let best = logits.iter().copied().fold(f32::NEG_INFINITY, f32::max);
    let mut top = Vec::<(u32, f32)>::with_capacity(count + 1);
    let mut total = 0.0;
    for (token, logit) in logits.iter().enumerate().filter(|&(_, logit)| logit - best > NEGLIGIBLE)
    {
        let weight = (logit - best).exp();
        total += weight;
        if top.get(count - 1).is_none_or(|&(_, least)| weight > least) {
            top.insert(top.partition_point(|&(_, it)| it >= weight), (token as u32, weight));
            top.truncate(count);
        }
    }
    top.into_iter().map(|(token, weight)| (token, weight / total)).collect()
}
