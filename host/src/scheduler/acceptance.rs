//! Estimates the acceptance rate of draft tokens during a run, as a moving average for each
//! confidence bucket: the length of an n-gram's match, or a range of the draft model's probability.

/// What is left of the evidence after each token. A bucket that is no longer tried drifts back to
/// its prior, and so is tried again.
const DECAY: f64 = 0.99;

#[derive(Clone, Copy, Debug)]
struct Bucket {
    prior: f64,
    prior_weight: f64,
    accepted: f64,
    proposed: f64,
}

/// Whether one draft token equalled the token that was sampled.
#[derive(Clone, Copy, Debug)]
pub(super) struct Verification {
    pub bucket: usize,
    pub is_accepted: bool,
}

#[derive(Clone, Debug)]
pub(super) struct AcceptanceRates(Vec<Bucket>);

impl AcceptanceRates {
    /// Each prior counts as `prior_weight` draft tokens.
    pub fn new(priors: &[f64], prior_weight: f64) -> Self {
        let bucket = |&prior| Bucket { prior, prior_weight, accepted: 0.0, proposed: 0.0 };
        Self(priors.iter().map(bucket).collect())
    }

    pub fn rate(&self, bucket: usize) -> f64 {
        let Bucket { prior, prior_weight, accepted, proposed } = self.0[bucket];
        (accepted + prior * prior_weight) / (proposed + prior_weight)
    }

    /// Called for each sampled token, with the draft tokens that were tried for it, if any.
    pub fn record(&mut self, verifications: impl IntoIterator<Item = Verification>) {
        for bucket in &mut self.0 {
            bucket.accepted *= DECAY;
            bucket.proposed *= DECAY;
        }
        for Verification { bucket, is_accepted } in verifications {
            self.0[bucket].accepted += f64::from(u8::from(is_accepted));
            self.0[bucket].proposed += 1.0;
        }
    }
}
