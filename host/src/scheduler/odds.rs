//! Learns how often guesses of each grade are right.

/// The prior counts as this many guesses.
const PRIOR_WEIGHT: f64 = 4.0;
/// What is left of the evidence after each token. A grade that is no longer tried drifts back to
/// its prior, and so is tried again.
const MEMORY: f64 = 0.99;

#[derive(Clone, Copy, Debug)]
struct Grade {
    prior: f64,
    right: f64,
    tried: f64,
}

#[derive(Clone, Debug)]
pub(super) struct Odds(Vec<Grade>);

impl Odds {
    pub fn new(priors: &[f64]) -> Self {
        Self(priors.iter().map(|&prior| Grade { prior, right: 0.0, tried: 0.0 }).collect())
    }

    pub fn chance(&self, grade: usize) -> f64 {
        let Grade { prior, right, tried } = self.0[grade];
        (right + prior * PRIOR_WEIGHT) / (tried + PRIOR_WEIGHT)
    }

    /// For each token: the grade of the guess at it, if there was one, and whether it was right.
    pub fn note(&mut self, outcome: Option<(usize, bool)>) {
        for grade in &mut self.0 {
            (grade.right, grade.tried) = (grade.right * MEMORY, grade.tried * MEMORY);
        }
        if let Some((grade, is_right)) = outcome {
            self.0[grade].right += f64::from(u8::from(is_right));
            self.0[grade].tried += 1.0;
        }
    }
}
