//! The cost model of speculative decoding: the marginal cost of verifying one more draft token.
//!
//! Costs are in tokens: the time that something adds, times the current decode speed. So a draft
//! token pays if its acceptance rate is above its cost. While a dense model streams, one more row
//! hides behind the disk and is nearly free, until the cores take as long as the disk. In a mixture of
//! experts (MoE) it needs experts of its own. Both are only priors: disk bytes and compute time are
//! fitted to the rows of recent steps.

use std::time::Duration;

use forebay_driver::engine::Totals;

/// What is left of the evidence after each step.
const DECAY: f64 = 0.95;
/// Even a row that seems free delays the step a little.
const MIN_ROW_COST: f64 = 0.01;
/// A dense step's time is taken as this norm of its compute time and its disk time: the longer of
/// the two, and up to 9% more where they are close, since they never overlap perfectly.
const OVERLAP_NORM: f64 = 8.0;
/// Reads take memory bandwidth and, from a virtual disk, time of the cores. So a share of a row's
/// compute time shows even behind the disk: the disk's speed over this one, within these bounds.
const CONTENDED_BYTES_PER_SECOND: f64 = 10e9;
const CONTENDED_SHARES: (f64, f64) = (0.1, 0.5);
/// A step that stalls for less than this share of its time only bounds the time of its pages.
const MIN_TELLING_STALL: f64 = 0.1;
/// That bound, as a share of its compute time.
const HIDDEN_PAGING_SHARE: f64 = 0.75;
/// The prior slope counts as at least this much variance of the rows: two steps that differ by two.
const PRIOR_VARIANCE: f64 = 2.0;
/// The share of a one-row step's compute time that one more row adds, until that is measured.
const PRIOR_COMPUTE_SHARE: f64 = 0.2;
const PRIOR_DRAFT_COST: f64 = 0.1;
/// The share of a one-row step of the draft model that one more row adds.
const DRAFT_ROW_SHARE: f64 = 0.15;

/// What one decode step took. Times are in seconds.
#[derive(Clone, Copy, Debug)]
pub(super) struct StepCost {
    pub rows: f64,
    /// With the drafting.
    pub elapsed: f64,
    pub compute: f64,
    /// While the board waited for pages.
    pub stalled: f64,
    pub disk_bytes: f64,
    /// While the disk had reads in flight.
    pub disk_busy: f64,
}

impl StepCost {
    pub fn between(before: &Totals, after: &Totals, rows: usize, elapsed: Duration) -> Self {
        let delta = |of: fn(&Totals) -> Duration| of(after).saturating_sub(of(before));
        let stalled = delta(|totals| totals.stalled);
        Self {
            rows: rows as f64,
            elapsed: elapsed.as_secs_f64(),
            compute: delta(|totals| totals.running).saturating_sub(stalled).as_secs_f64(),
            stalled: stalled.as_secs_f64(),
            disk_bytes: after.disk.streamed_bytes.saturating_sub(before.disk.streamed_bytes) as f64,
            disk_busy: delta(|totals| totals.disk.busy).as_secs_f64(),
        }
    }
}

/// Exponentially weighted least squares of some cost against rows. Each field is a decayed sum.
#[derive(Clone, Copy, Debug, Default)]
struct LinearFit {
    steps: f64,
    rows: f64,
    rows_squared: f64,
    cost: f64,
    rows_times_cost: f64,
}

impl LinearFit {
    fn record(&mut self, rows: f64, cost: f64) {
        decay_and_add(&mut self.steps, 1.0);
        decay_and_add(&mut self.rows, rows);
        decay_and_add(&mut self.rows_squared, rows * rows);
        decay_and_add(&mut self.cost, cost);
        decay_and_add(&mut self.rows_times_cost, rows * cost);
    }

    /// The cost of one more row, regularised towards `prior_share` of the cost of a one-row step.
    fn slope(&self, prior_share: f64) -> f64 {
        let mean_rows = self.rows / self.steps;
        let mean_cost = self.cost / self.steps;
        let prior = prior_share * mean_cost / (1.0 + prior_share * (mean_rows - 1.0));
        let variance = self.rows_squared - mean_rows * self.rows;
        let covariance = self.rows_times_cost - mean_rows * self.cost;
        // A step's noise grows with its rows. A slope that it inflates keeps the trees too small to
        // correct it.
        let prior_variance = PRIOR_VARIANCE * (mean_rows - 1.0).max(1.0).powi(2);
        ((covariance + prior * prior_variance) / (variance + prior_variance)).max(0.0)
    }
}

fn decay_and_add(sum: &mut f64, value: f64) {
    *sum = *sum * DECAY + value;
}

#[derive(Clone, Debug, Default)]
pub(super) struct CostModel {
    /// The share of a one-row step's disk bytes that one more row adds, until that is measured.
    prior_bytes_share: f64,
    disk_bytes: LinearFit,
    compute: LinearFit,
    elapsed: f64,
    stalled: f64,
    disk_busy: f64,
    tokens: f64,
    /// The time that a step's pages alone would take.
    paging_seconds: Option<f64>,
    draft_seconds: Option<f64>,
    /// The cost of a row and of a draft step, in place of what the clock says.
    fixed: Option<f64>,
}

impl CostModel {
    pub fn new(prior_bytes_share: f64) -> Self {
        Self { prior_bytes_share, ..Self::default() }
    }

    pub fn fix(&mut self, marginal_cost: f64) {
        self.fixed = Some(marginal_cost);
    }

    pub fn record_step(&mut self, cost: &StepCost) {
        self.disk_bytes.record(cost.rows, cost.disk_bytes);
        self.compute.record(cost.rows, cost.compute);
        decay_and_add(&mut self.elapsed, cost.elapsed);
        decay_and_add(&mut self.stalled, cost.stalled);
        decay_and_add(&mut self.disk_busy, cost.disk_busy);
        decay_and_add(&mut self.tokens, 0.0);
        self.record_paging(cost);
        // A draft model that once seemed too slow, as when it loads, is in time tried again.
        self.draft_seconds = self.draft_seconds.map(|seconds| seconds * DECAY);
    }

    /// Infers the pages' time from the stalls. The time for which the disk was busy would not do: one
    /// whose rate is capped answers at once, until its allowance is spent.
    fn record_paging(&mut self, &StepCost { compute, stalled, .. }: &StepCost) {
        let running = compute + stalled;
        let seconds = (running.powf(OVERLAP_NORM) - compute.powf(OVERLAP_NORM))
            .powf(OVERLAP_NORM.recip())
            .max(HIDDEN_PAGING_SHARE * compute);
        let last = self.paging_seconds;
        if stalled > MIN_TELLING_STALL * running || last.is_some_and(|last| seconds < last) {
            self.paging_seconds = Some(last.map_or(seconds, |last| last.midpoint(seconds)));
        }
    }

    /// The last step yielded a token.
    pub fn record_token(&mut self) {
        self.tokens += 1.0;
    }

    pub fn record_draft_step(&mut self, rows: usize, time: Duration) {
        let seconds = time.as_secs_f64() / (1.0 + DRAFT_ROW_SHARE * (rows - 1) as f64);
        self.draft_seconds =
            Some(self.draft_seconds.map_or(seconds, |last| last.midpoint(seconds)));
    }

    /// The marginal cost of one more row in a step that has `rows`.
    pub fn row_cost(&self, rows: usize) -> f64 {
        if let Some(marginal_cost) = self.fixed {
            return marginal_cost;
        }
        let Some(speed) = self.speed() else {
            return self.prior_bytes_share.max(PRIOR_COMPUTE_SHARE);
        };
        let disk = self.disk_bytes.slope(self.prior_bytes_share) * self.disk_busy
            / self.disk_bytes.cost.max(1.0);
        let compute = self.compute.slope(PRIOR_COMPUTE_SHARE.max(self.prior_bytes_share));
        let more_rows = rows as f64 - self.compute.rows / self.compute.steps;
        ((disk + compute * self.exposed_share(compute * more_rows)) * speed).max(MIN_ROW_COST)
    }

    /// The cost of a one-row step of the draft model.
    pub fn draft_step_cost(&self) -> f64 {
        if let Some(marginal_cost) = self.fixed {
            return marginal_cost;
        }
        self.speed().zip(self.draft_seconds).map_or(PRIOR_DRAFT_COST, |(speed, time)| speed * time)
    }

    /// The marginal cost of one more row in such a step.
    pub fn draft_row_cost(&self) -> f64 {
        self.draft_step_cost() * DRAFT_ROW_SHARE
    }

    /// The share of extra compute time that disk reads would not hide, in a step that computes for
    /// `beyond_mean` seconds longer than recent ones.
    fn exposed_share(&self, beyond_mean: f64) -> f64 {
        // Dense weights are read ahead, so compute hides for as long as the pages take. Experts are
        // read only once chosen, so what counts is how long the disk stood idle.
        let share = if self.prior_bytes_share == 0.0 {
            let compute = (self.compute.cost / self.compute.steps + beyond_mean).max(0.0);
            let paging = self.paging_seconds.unwrap_or(0.0);
            let slope =
                (1.0 + (paging / compute).powf(OVERLAP_NORM)).powf(OVERLAP_NORM.recip() - 1.0);
            let disk_speed = self.disk_bytes.cost / self.disk_bytes.steps / paging;
            let (least, most) = CONTENDED_SHARES;
            slope.max((disk_speed / CONTENDED_BYTES_PER_SECOND).clamp(least, most))
        } else {
            (self.compute.cost + self.stalled - self.disk_busy) / self.compute.cost
        };
        if share.is_finite() { share.clamp(0.0, 1.0) } else { 1.0 }
    }

    /// Tokens a second, once there has been one.
    fn speed(&self) -> Option<f64> {
        (self.tokens > 0.0 && self.elapsed > 0.0).then(|| self.tokens / self.elapsed)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The cost of a row on a disk of 1 GB/s, after steps that each yield one token.
    fn marginal_cost(prior: f64, bytes: impl Fn(f64) -> f64, compute: impl Fn(f64) -> f64) -> f64 {
        marginal_cost_at(1, prior, bytes, compute)
    }

    fn marginal_cost_at(
        rows: usize,
        prior: f64,
        bytes: impl Fn(f64) -> f64,
        compute: impl Fn(f64) -> f64,
    ) -> f64 {
        let mut cost_model = CostModel::new(prior);
        for rows in [1.0, 1.0, 3.0].repeat(20) {
            let disk_bytes = bytes(rows);
            let disk_busy = disk_bytes / 1e9;
            let compute = compute(rows);
            let elapsed = compute.max(disk_busy);
            let stalled = elapsed - compute;
            let cost = StepCost { rows, elapsed, compute, stalled, disk_bytes, disk_busy };
            cost_model.record_step(&cost);
            cost_model.record_token();
        }
        cost_model.row_cost(rows)
    }

    #[test]
    fn rows_hide_behind_the_disk_only_until_the_cores_take_as_long() {
        // The disk takes 1 s, and so do 9 rows. A row of 0.1 s that shows whole is worth 0.1 tokens.
        let cost = |rows| marginal_cost_at(rows, 0.0, |_| 1e9, |rows| 0.1 + 0.1 * rows);
        assert!(cost(3) < 0.015);
        assert!((0.04..0.07).contains(&cost(9)));
        assert!((cost(30) - 0.1).abs() < 0.01);
    }

    #[test]
    fn one_slow_step_does_not_inflate_the_cost_of_a_row() {
        // A row takes 0.02 s, and something else has the cores during the last step.
        let mut fit = LinearFit::default();
        for (rows, seconds) in [(7.0, 0.22), (8.0, 0.24), (9.0, 0.55)] {
            fit.record(rows, seconds);
        }
        assert!(fit.slope(PRIOR_COMPUTE_SHARE) < 0.035);
    }

    #[test]
    fn a_disk_whose_rate_is_capped_hides_rows_though_it_is_seldom_busy() {
        let mut cost_model = CostModel::new(0.0);
        let step = |rows: f64| {
            let compute = 0.02 * rows;
            let elapsed = compute.max(1.0);
            let stalled = elapsed - compute;
            StepCost { rows, elapsed, compute, stalled, disk_bytes: 1e9, disk_busy: stalled }
        };
        // The last step is so long that it says nothing of the disk.
        for rows in [[30.0, 40.0].repeat(10), vec![100.0]].concat() {
            cost_model.record_step(&step(rows));
            cost_model.record_token();
        }
        assert_eq!(cost_model.row_cost(35), MIN_ROW_COST);
        assert!(cost_model.row_cost(70) > 1.5 * MIN_ROW_COST);
    }

    #[test]
    fn a_row_behind_a_fast_disk_costs_more_than_behind_a_slow_one() {
        let mut fast = CostModel::new(0.0);
        for rows in [1.0, 3.0].repeat(10) {
            let compute = 0.1 * rows;
            let stalled = 1.0 - compute;
            let disk_bytes = 5e9;
            fast.record_step(&StepCost {
                rows,
                elapsed: 1.0,
                compute,
                stalled,
                disk_bytes,
                disk_busy: 1.0,
            });
            fast.record_token();
        }
        assert!(fast.row_cost(2) > 4.0 * marginal_cost(0.0, |_| 1e9, |rows| 0.1 * rows));
    }

    /// The rows of a step, once the cost model has chosen 30 steps' for itself. A row takes 17 ms,
    /// and the `n`th likeliest draft token has an acceptance of `0.7 / n`.
    fn settled_rows(disk_bytes: f64, bytes_per_second: f64) -> usize {
        let mut cost_model = CostModel::new(0.0);
        let acceptance = |n: usize| 0.7 / n as f64;
        let mut rows = 0;
        for _ in 0..30 {
            rows = (1..64).find(|&n| acceptance(n) <= cost_model.row_cost(n)).unwrap_or(64);
            let compute = 0.038 + 0.017 * rows as f64;
            let disk_busy = disk_bytes / bytes_per_second;
            let elapsed = compute.max(disk_busy);
            let stalled = elapsed - compute;
            let cost =
                StepCost { rows: rows as f64, elapsed, compute, stalled, disk_bytes, disk_busy };
            cost_model.record_step(&cost);
            cost_model.tokens += 1.0 + (1..rows).map(acceptance).sum::<f64>();
        }
        rows
    }

    #[test]
    fn a_tree_grows_until_the_cores_take_about_as_long_as_the_disk() {
        // They do at 39 rows, at 6, and at once.
        let rows = [settled_rows(7e8, 1e9), settled_rows(7e8, 5e9), settled_rows(0.0, 1e9)];
        assert!(matches!(rows, [28..=39, 5..=8, 1..=4]), "{rows:?}");
    }

    #[test]
    fn a_row_costs_what_it_adds_in_disk_bytes_or_in_compute() {
        assert_eq!(marginal_cost(0.0, |_| 1e9, |rows| 0.1 + 0.02 * rows), MIN_ROW_COST);
        // A mean step of 5/3 rows takes 5/3 s, so a row of 1 s is worth 0.6 tokens.
        assert!((marginal_cost(0.5, |rows| 1e9 * rows, |_| 0.0) - 0.6).abs() < 0.06);
        assert!((marginal_cost(0.0, |_| 0.0, |rows| rows) - 0.6).abs() < 0.06);
        // The experts turn out to be in the cache.
        assert!(marginal_cost(0.5, |_| 1e9, |_| 0.0) < 0.1);
    }
}
