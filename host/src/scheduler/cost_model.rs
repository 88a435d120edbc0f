//! What a guess costs, in the tokens that its time would otherwise have bought.
//!
//! A guess is worth making if its chance is above that price. While a dense model streams, one more
//! row hides behind the disk and is nearly free. In a mixture of experts it brings experts of its
//! own. Neither is assumed for long: bytes and busy time are fitted to the rows of recent passes.

use std::time::Duration;

use forebay_driver::engine::Totals;

/// What is left of the evidence after each pass.
const DECAY: f64 = 0.95;
/// Even a row that seems free delays the pass a little.
const MIN_ROW_COST: f64 = 0.04;
/// The prior slope counts as this much spread of the rows: two passes that differ by two.
const PRIOR_VARIANCE: f64 = 2.0;
/// A row's share of a lone row's busy time, until that is measured.
const PRIOR_BUSY_SHARE: f64 = 0.2;
const PRIOR_DRAFT_COST: f64 = 0.1;

/// What one pass of decoding took. Times are in seconds.
#[derive(Clone, Copy, Debug)]
pub(super) struct StepCost {
    pub rows: f64,
    /// With the guessing.
    pub whole: f64,
    pub busy: f64,
    pub stalled: f64,
    pub bytes: f64,
    pub reading: f64,
}

impl StepCost {
    pub fn between(before: &Totals, after: &Totals, rows: usize, whole: Duration) -> Self {
        let grown = |of: fn(&Totals) -> Duration| of(after).saturating_sub(of(before));
        let stalled = grown(|totals| totals.stalled);
        Self {
            rows: rows as f64,
            whole: whole.as_secs_f64(),
            busy: grown(|totals| totals.running).saturating_sub(stalled).as_secs_f64(),
            stalled: stalled.as_secs_f64(),
            bytes: after.disk.streamed_bytes.saturating_sub(before.disk.streamed_bytes) as f64,
            reading: grown(|totals| totals.disk.busy).as_secs_f64(),
        }
    }
}

/// Least squares of some cost against rows, with fading weights.
#[derive(Clone, Copy, Debug, Default)]
struct Trend {
    steps: f64,
    rows: f64,
    squares: f64,
    cost: f64,
    probe: f64,
}

impl Trend {
    fn record(&mut self, rows: f64, cost: f64) {
        decay_and_add(&mut self.steps, 1.0);
        decay_and_add(&mut self.rows, rows);
        decay_and_add(&mut self.squares, rows * rows);
        decay_and_add(&mut self.cost, cost);
        decay_and_add(&mut self.probe, rows * cost);
    }

    /// The cost of one more row, drawn towards `prior_share` of a lone row's.
    fn slope(&self, prior_share: f64) -> f64 {
        let (rows, cost) = (self.rows / self.steps, self.cost / self.steps);
        let prior = prior_share * cost / (1.0 + prior_share * (rows - 1.0));
        let (variance, moment) = (self.squares - rows * self.rows, self.probe - rows * self.cost);
        ((moment + prior * PRIOR_VARIANCE) / (variance + PRIOR_VARIANCE)).max(0.0)
    }
}

fn decay_and_add(sum: &mut f64, value: f64) {
    *sum = *sum * DECAY + value;
}

#[derive(Clone, Debug, Default)]
pub(super) struct CostModel {
    /// The share of a lone row's bytes that one more row is thought to add.
    prior_bytes_share: f64,
    bytes: Trend,
    busy: Trend,
    seconds: f64,
    stalled: f64,
    reading: f64,
    tokens: f64,
    draft_seconds: Option<f64>,
    #[cfg(test)]
    fixed: Option<f64>,
}

impl CostModel {
    pub fn new(prior_bytes_share: f64) -> Self {
        Self { prior_bytes_share, ..Self::default() }
    }

    #[cfg(test)]
    pub fn fix(&mut self, marginal_cost: f64) {
        self.fixed = Some(marginal_cost);
    }

    pub fn record_step(&mut self, cost: &StepCost) {
        self.bytes.record(cost.rows, cost.bytes);
        self.busy.record(cost.rows, cost.busy);
        decay_and_add(&mut self.seconds, cost.whole);
        decay_and_add(&mut self.stalled, cost.stalled);
        decay_and_add(&mut self.reading, cost.reading);
        decay_and_add(&mut self.tokens, 0.0);
        // A draft that once seemed too slow, as when it loads, grows cheap enough to try again.
        self.draft_seconds = self.draft_seconds.map(|seconds| seconds * DECAY);
    }

    /// The last pass yielded a token.
    pub fn record_token(&mut self) {
        self.tokens += 1.0;
    }

    pub fn record_draft_step(&mut self, time: Duration) {
        let seconds = time.as_secs_f64();
        self.draft_seconds =
            Some(self.draft_seconds.map_or(seconds, |last| last.midpoint(seconds)));
    }

    /// Of one more row in a pass.
    pub fn row(&self) -> f64 {
        #[cfg(test)]
        if let Some(marginal_cost) = self.fixed {
            return marginal_cost;
        }
        let Some(speed) = self.speed() else {
            return self.prior_bytes_share.max(PRIOR_BUSY_SHARE);
        };
        let reading =
            self.bytes.slope(self.prior_bytes_share) * self.reading / self.bytes.cost.max(1.0);
        let busy = self.busy.slope(PRIOR_BUSY_SHARE.max(self.prior_bytes_share));
        ((reading + busy * self.exposed_share()) * speed).max(MIN_ROW_COST)
    }

    /// Of one step of the draft.
    pub fn draft_step(&self) -> f64 {
        #[cfg(test)]
        if let Some(marginal_cost) = self.fixed {
            return marginal_cost;
        }
        self.speed().zip(self.draft_seconds).map_or(PRIOR_DRAFT_COST, |(speed, time)| speed * time)
    }

    /// The share of more arithmetic that would lengthen a pass.
    fn exposed_share(&self) -> f64 {
        let running = self.busy.cost + self.stalled;
        // Dense weights are read ahead, so arithmetic hides for as long as the board has waits to
        // spare. Experts are read only once chosen, so what counts is how long the disk stood idle.
        let scheduled = match self.prior_bytes_share {
            0.0 => self.busy.cost / running,
            _ => (running - self.reading) / self.busy.cost,
        };
        if scheduled.is_finite() { scheduled.clamp(0.0, 1.0) } else { 1.0 }
    }

    fn speed(&self) -> Option<f64> {
        (self.tokens > 0.0 && self.seconds > 0.0).then(|| self.tokens / self.seconds)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The price of a row on a disk of 1 GB/s, after passes that each yield one token.
    fn marginal_cost(prior: f64, bytes: impl Fn(f64) -> f64, busy: impl Fn(f64) -> f64) -> f64 {
        let mut cost_model = CostModel::new(prior);
        for rows in [1.0, 1.0, 3.0].repeat(20) {
            let (bytes, busy) = (bytes(rows), busy(rows));
            let (reading, whole) = (bytes / 1e9, busy.max(bytes / 1e9));
            cost_model.record_step(&StepCost {
                rows,
                whole,
                busy,
                stalled: whole - busy,
                bytes,
                reading,
            });
            cost_model.record_token();
        }
        cost_model.row()
    }

    #[test]
    fn a_row_costs_what_it_adds_in_bytes_or_in_arithmetic() {
        assert_eq!(marginal_cost(0.0, |_| 1e9, |rows| 0.1 + 0.02 * rows), MIN_ROW_COST);
        // A mean pass of 5/3 rows takes 5/3 s, so a row of 1 s is worth 0.6 tokens.
        assert!((marginal_cost(0.5, |rows| 1e9 * rows, |_| 0.0) - 0.6).abs() < 0.06);
        assert!((marginal_cost(0.0, |_| 0.0, |rows| rows) - 0.6).abs() < 0.06);
        // The experts turn out to be in the cache.
        assert!(marginal_cost(0.5, |_| 1e9, |_| 0.0) < 0.1);
    }
}
