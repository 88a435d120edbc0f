//! `--profile`: the firmware's time by operation and by layer, as tables and as JSON.

use std::cmp::Reverse;
use std::fmt;

use forebay_driver::engine::{OpCost, Profile};
use forebay_shared::size::Size;
use serde_json::{Value, json};

use super::json_object::JsonObject;
use crate::Session;
use crate::scheduler::Profiles;

pub(super) struct ProfileReport {
    profiles: Profiles,
    ticks_per_second: u64,
}

impl ProfileReport {
    /// Of the session's steps since its engine started to profile.
    pub fn new(session: &Session) -> Self {
        let ticks_per_second = session.engine.descriptor().ticks_per_second;
        Self { profiles: session.scheduler.profiles.clone(), ticks_per_second }
    }

    /// Adds the steps of another session on the same board.
    pub fn append(&mut self, other: Self) {
        self.profiles.prefill.append(other.profiles.prefill);
        self.profiles.decode.append(other.profiles.decode);
    }

    pub fn json(&self) -> JsonObject<'_> {
        let row = |(name, cost): (String, OpCost)| {
            let mut row = self.cost_json(cost);
            row["name"] = name.into();
            row
        };
        let mut report = JsonObject::default();
        report.set("cycles_per_second", self.ticks_per_second);
        for (name, profile) in self.phases() {
            let mut phase = JsonObject::default();
            phase.set("steps", profile.steps());
            phase.set("total", self.cost_json(profile.total()));
            phase.set_list("operations", operations(profile).into_iter().map(row));
            phase.set_list("layers", layers(profile).into_iter().map(row));
            report.set_object(name, phase);
        }
        report
    }

    fn phases(&self) -> [(&'static str, &Profile); 2] {
        [("prefill", &self.profiles.prefill), ("decode", &self.profiles.decode)]
    }

    fn seconds(&self, ticks: u64) -> f64 {
        ticks as f64 / self.ticks_per_second as f64
    }

    fn cost_json(&self, cost: OpCost) -> Value {
        let mut row = json!(cost);
        row["seconds"] = self.seconds(cost.ticks).into();
        row["page_wait_seconds"] = self.seconds(cost.page_wait_ticks).into();
        row["dma_wait_seconds"] = self.seconds(cost.dma_wait_ticks).into();
        row["engine_wait_seconds"] = self.seconds(cost.engine_wait_ticks).into();
        row
    }

    fn cells(&self, cost: OpCost, total: OpCost) -> [String; HEADINGS.len()] {
        let millis = |ticks| match ticks {
            0 => "-".to_owned(),
            _ => format!("{:.3}", 1e3 * self.seconds(ticks)),
        };
        [
            cost.calls.to_string(),
            count(cost.ticks),
            millis(cost.ticks),
            format!("{:.1}%", 100.0 * cost.ticks as f64 / total.ticks.max(1) as f64),
            Size(cost.bytes).to_string(),
            count(cost.multiply_adds),
            millis(cost.page_wait_ticks),
            millis(cost.dma_wait_ticks),
            millis(cost.engine_wait_ticks),
        ]
    }
}

const HEADINGS: [&str; 9] =
    ["calls", "cycles", "ms", "share", "bytes", "mul-adds", "pages ms", "DMA ms", "engine ms"];

/// The slowest first.
fn operations(profile: &Profile) -> Vec<(String, OpCost)> {
    let mut rows = Vec::from_iter(profile.by_operation());
    rows.sort_by_key(|(_, cost)| Reverse(cost.ticks));
    rows.into_iter().map(|(kind, cost)| (kind.to_owned(), cost)).collect()
}

fn layers(profile: &Profile) -> Vec<(String, OpCost)> {
    profile.by_layer().into_iter().map(|(layer, cost)| (layer.to_string(), cost)).collect()
}

pub(super) fn count(number: u64) -> String {
    let units = [(1e12, "T"), (1e9, "G"), (1e6, "M"), (1e3, "k")];
    match units.into_iter().find(|&(unit, _)| number as f64 >= unit) {
        Some((unit, letter)) => format!("{:.1} {letter}", number as f64 / unit),
        None if number == 0 => "-".to_owned(),
        None => number.to_string(),
    }
}

fn write_row(f: &mut fmt::Formatter<'_>, name: &str, cells: &[impl AsRef<str>]) -> fmt::Result {
    write!(f, "\n  {name:16}")?;
    let widths = [6, 8, 10, 6, 9, 8, 9, 9, 9];
    cells.iter().zip(widths).try_for_each(|(cell, width)| write!(f, " {:>width$}", cell.as_ref()))
}

impl fmt::Display for ProfileReport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let rate = count(self.ticks_per_second);
        write!(f, "profile, on the board's clock of {rate} cycles/s; the last columns are waits")?;
        for (phase, profile) in self.phases().into_iter().filter(|(_, it)| it.steps() > 0) {
            let total = profile.total();
            let steps = profile.steps();
            write!(f, "\n\n{phase}, {steps} step{}", if steps == 1 { "" } else { "s" })?;
            for (heading, rows) in [("operation", operations(profile)), ("layer", layers(profile))]
            {
                write_row(f, heading, &HEADINGS)?;
                for (name, cost) in rows {
                    write_row(f, &name, &self.cells(cost, total))?;
                }
            }
            write_row(f, "total", &self.cells(total, total))?;
        }
        Ok(())
    }
}
