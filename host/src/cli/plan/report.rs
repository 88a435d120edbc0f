//! What `forebay plan` knows of a plan, from which the table, the JSON and the page are written.

use forebay_planner::plan_file::Origin;
use forebay_planner::{PlanRequest, Planned};
use forebay_shared::plan::{NameId, Plan};
use forebay_shared::size::MIB;

use super::board::BoardReport;
use super::engine::PlannedEngine;
use super::speed::{Forecast, Machine};
use crate::session::model_set::ModelSet;
use crate::session::mtp::MtpUse;
use crate::{Error, Model};

/// The budgets for which the page shows a speed.
const CURVE_POINTS: u64 = 24;

pub(super) struct Report<'a> {
    pub model: &'a str,
    pub board: String,
    pub request: &'a PlanRequest,
    pub planned: &'a Planned,
    /// Of any board but the native one.
    pub asked: Option<BoardReport>,
    pub engine: PlannedEngine,
    pub smallest_memory: u64,
    pub mtp: &'a MtpUse,
    pub forecast: Forecast,
}

impl Report<'_> {
    /// What a plan file records of how it was made.
    pub fn origin(&self, model: &Model, has_weights: bool) -> Result<Origin, Error> {
        let plan = &self.planned.plan;
        let host = self.request.host;
        let banks = plan.chips.iter().flat_map(|chip| chip.plan.banks).map(|bank| bank.bytes);
        let banks: u64 = if self.request.board.has_own_banks { 0 } else { banks.sum() };
        let used = (banks + plan.residency.host_bytes).max(host.processes + host.tokenizer_peak);
        Ok(Origin {
            model: self.model.to_owned(),
            checkpoint: model.checkpoint().fingerprint(has_weights)?,
            board: self.board.clone(),
            context: self.planned.context,
            // With room for the kernel's page tables.
            memory_bytes: self.request.memory.min((used + used / 64).next_multiple_of(MIB)),
            unplaced_bytes: host.processes + host.tokenizer,
        })
    }

    /// What the figures take for granted, since neither the board nor its description said.
    pub fn assumptions(&self) -> Vec<String> {
        let mut assumptions = Vec::new();
        if let Some(BoardReport { answer: Err(reason), .. }) = &self.asked {
            let engine = match self.engine {
                PlannedEngine::Engine { .. } => ", and its engine takes every GEMM",
                _ => "",
            };
            assumptions
                .push(format!("its firmware runs this model{engine}; it did not answer: {reason}"));
        }
        if let Machine::Rated(board) = &self.forecast.machine {
            let parts = board.unlimited(self.forecast.costs[1]).into_iter();
            assumptions
                .extend(parts.map(|part| format!("{part} takes no time: [rates] has none for it")));
        }
        assumptions
    }

    /// Tokens a second at budgets from the smallest to one that holds all the weights. `request` is
    /// that of the model alone.
    pub fn curve(&self, model: &Model, request: &PlanRequest) -> Vec<(u64, f64)> {
        let smallest = self.smallest_memory;
        let weights = self.planned.traffic.total();
        let span = weights + weights / 2 + smallest;
        let budgets = (0..CURVE_POINTS).map(|index| smallest + span * index / (CURVE_POINTS - 1));
        let models = ModelSet { target: model, draft: None };
        let point = |memory| {
            let planned = models.plan(&PlanRequest { memory, ..request.clone() }).ok()?;
            Some((memory, self.forecast.machine.speed(&planned.plan, 1)?.tokens_per_second))
        };
        let mut budgets: Vec<_> =
            budgets.chain([self.request.memory.min(smallest + span)]).collect();
        budgets.sort_unstable();
        budgets.into_iter().filter_map(point).collect()
    }
}

pub(super) fn tensor_name(plan: &Plan, id: NameId) -> &str {
    plan.names.text(id).unwrap_or("?")
}
