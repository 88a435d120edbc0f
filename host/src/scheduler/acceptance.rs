//! Learns how often guesses of each grade are right.

/// The prior counts as this many guesses.
const PRIOR_WEIGHT: f64 = 4.0;
/// What is left of the evidence after each token. A grade that is no longer tried drifts back to
/// its prior, and so is tried again.
const DECAY: f64 = 0.99;

#[derive(Clone, Copy, Debug)]
struct Bucket {
    prior: f64,
    accepted: f64,
    proposed: f64,
}

#[derive(Clone, Debug)]
pub(super) struct AcceptanceRates(Vec<Bucket>);

impl AcceptanceRates {
    pub fn new(priors: &[f64]) -> Self {
        Self(priors.iter().map(|&prior| Bucket { prior, accepted: 0.0, proposed: 0.0 }).collect())
    }

    pub fn rate(&self, bucket: usize) -> f64 {
        let Bucket { prior, accepted, proposed } = self.0[bucket];
        (accepted + prior * PRIOR_WEIGHT) / (proposed + PRIOR_WEIGHT)
    }

    /// For each token: the grade of the guess at it, if there was one, and whether it was right.
    pub fn record(&mut self, outcome: Option<(usize, bool)>) {
        for bucket in &mut self.0 {
            (bucket.accepted, bucket.proposed) = (bucket.accepted * DECAY, bucket.proposed * DECAY);
        }
        if let Some((bucket, is_accepted)) = outcome {
            self.0[bucket].accepted += f64::from(u8::from(is_accepted));
            self.0[bucket].proposed += 1.0;
        }
    }
}
