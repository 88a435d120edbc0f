//! The prediction for a board whose description has `[rates]`.
//!
//! The planner counts each chip's cycles. Streamed pages are prefetched, so the link and the disk
//! work beside the chip, and a step takes as long as the slowest of the three.

use std::collections::BTreeMap;

use forebay_planner::{EngineRequest, Hardware, Part, Step, TokenCost};
use forebay_shared::description::{BoardFile, Rate};
use forebay_shared::plan::Plan;
use forebay_shared::verify::Verified;

#[derive(Clone, Copy, Debug)]
pub(super) struct RatedBoard {
    hardware: Hardware,
    engine: Option<EngineRequest>,
    pub cycles_per_second: f64,
    /// Bytes a second, where it is stated or matters.
    pub disk: Option<f64>,
}

#[derive(Clone, Debug)]
pub(super) struct Cycles {
    pub total: f64,
    pub bound_by: &'static str,
    /// Of the slowest chip, without its waits for the link and the disk.
    pub by_operation: BTreeMap<&'static str, f64>,
}

impl RatedBoard {
    /// `None` if the description has no rates. `disk` measures this machine's.
    pub fn new(
        file: &BoardFile,
        is_staged: bool,
        engine: Option<EngineRequest>,
        disk: impl FnOnce() -> Option<f64>,
    ) -> Option<Self> {
        let rates = file.rates?;
        let ticks_per_second = file.ticks_per_second as f64;
        Some(Self {
            hardware: Hardware { rates, is_staged, engine: engine.map(|request| request.engine) },
            engine,
            cycles_per_second: rates.cycles_per_second.map_or(ticks_per_second, Rate::get),
            disk: rates.disk_bytes_per_second.map(Rate::get).or_else(disk),
        })
    }

    /// What the prediction takes to cost nothing, since the description states no rate for it.
    pub fn unlimited(&self, cost: TokenCost) -> Vec<&'static str> {
        let rates = &self.hardware.rates;
        let is_linked = cost.host + cost.disk + cost.exchanged > 0;
        let parts = [
            ("the matrix engine", self.engine.is_some(), rates.engine_multiply_adds_per_cycle),
            ("HBM", cost.banks[1] > 0, rates.hbm_bytes_per_cycle),
            ("the link", is_linked, rates.link_bytes_per_second),
        ];
        let unstated = parts.into_iter().filter(|(_, is_used, rate)| *is_used && rate.is_none());
        unstated.map(|(name, ..)| name).collect()
    }

    /// `None` if the step reads from a disk of unknown speed.
    pub fn cycles(&self, plan: &Verified<Plan>, step: &Step) -> Option<Cycles> {
        let (plan, _) = forebay_planner::assign(plan.clone(), self.engine.as_ref()).ok()?;
        let costs: Vec<_> = plan.chips.iter().map(|chip| TokenCost::of_step(chip, step)).collect();
        let link = self.hardware.rates.link_bytes_per_second.map_or(f64::INFINITY, Rate::get);
        let at = |rate: f64, bytes: u64| bytes as f64 / rate * self.cycles_per_second;

        let chips = plan.chips.iter().map(|chip| self.hardware.cycles(chip, step));
        let slowest = chips.max_by(|a, b| a.total().total_cmp(&b.total()))?;
        // A chip stands still while it sends its part of a collective and receives the others'.
        let exchanged: u64 = costs.iter().map(|cost| cost.exchanged).sum();
        let mut parts: Vec<_> = slowest.by_part.iter().map(|(&it, &n)| (name(it), n)).collect();
        parts.push(("link", at(link, exchanged)));
        let on_chip: f64 = parts.iter().map(|(_, cycles)| cycles).sum();

        let streamed = costs.iter().map(|cost| cost.host + cost.disk).max()?;
        let from_disk: u64 = costs.iter().map(|cost| cost.disk).sum();
        let reading = if from_disk > 0 { at(self.disk?, from_disk) } else { 0.0 };
        let longest = |a: &(_, f64), b: &(_, f64)| a.1.total_cmp(&b.1);
        let side_by_side = [
            ("disk", reading),
            ("link", at(link, streamed + exchanged)),
            (parts.into_iter().max_by(longest)?.0, on_chip),
        ];
        let (bound_by, total) = side_by_side.into_iter().max_by(longest)?;
        Some(Cycles { total, bound_by, by_operation: slowest.by_operation })
    }
}

fn name(part: Part) -> &'static str {
    match part {
        Part::Cores => "cores",
        Part::Engine => "engine",
        Part::Sram => "sram",
        Part::Hbm => "hbm",
    }
}
