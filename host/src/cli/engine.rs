//! What `plan`, `devices` and a run's summary say of a matrix engine, as text and as JSON.

use forebay_driver::device::Gpu;
use forebay_planner::Assignment;
use forebay_shared::device::{EngineCapabilities, GemmLayout};
use forebay_shared::size::Size;
use serde_json::{Value, json};

use super::console::note;
use crate::Session;

/// The engine of one run or plan.
#[derive(Clone, Debug)]
pub(super) struct EngineReport {
    pub assignment: Assignment,
    pub gpu: Option<Gpu>,
}

impl EngineReport {
    pub fn of(session: &Session) -> Option<Self> {
        let &assignment = session.engine.assignment()?;
        Some(Self { assignment, gpu: session.gpu.clone() })
    }

    pub fn name(&self) -> String {
        match &self.gpu {
            Some(Gpu { number, name, shaders, .. }) => {
                format!("vulkan:{number}, {name} ({shaders})")
            }
            None => self.assignment.engine.name().escape_debug().to_string(),
        }
    }

    /// Its memory tier, unless it has no memory of its own.
    pub fn memory(&self) -> Option<String> {
        let Assignment { engine, memory_bytes, pinned_bytes, unpinned_bytes, .. } = self.assignment;
        let [cap, pinned, unpinned] = [memory_bytes, pinned_bytes, unpinned_bytes].map(Size);
        (engine.memory_bytes > 0 || self.gpu.is_some()).then(|| {
            format!("{pinned} of weights pinned in {cap}, {unpinned} uploaded for each use")
        })
    }
}

/// Names the session's matrix engine, for a command that prints no summary.
pub(super) fn note_choice(session: &Session) {
    if let Some(report) = EngineReport::of(session) {
        note(format_args!("matrix engine: {}", report.name()));
    }
    note_unused_gpu(session);
}

pub(super) fn note_unused_gpu(session: &Session) {
    if let Some(reason) = session.why_no_gpu() {
        note(format_args!("not using the GPU: {reason}"));
    }
}

/// Adds the engine's fields to a JSON object. `share` is its part of the multiply-adds.
pub(super) fn add_json(whole: &mut Value, report: Option<&EngineReport>, share: f64) {
    let gpu = report.and_then(|report| report.gpu.as_ref());
    whole["engine"] = json!(match report {
        None => "cpu",
        Some(_) if gpu.is_some() => "vulkan",
        Some(report) => report.assignment.engine.name(),
    });
    whole["engine_share"] = json!(share);
    whole["engine_device"] = gpu.map_or(Value::Null, gpu_json);
    whole["engine_memory"] = report.map_or(Value::Null, |EngineReport { assignment, .. }| {
        json!({
            "cap_bytes": assignment.memory_bytes,
            "pinned_bytes": assignment.pinned_bytes,
            "unpinned_bytes": assignment.unpinned_bytes,
        })
    });
}

pub(super) fn gpu_json(gpu: &Gpu) -> Value {
    json!({
        "number": gpu.number,
        "name": gpu.name,
        "kind": gpu.kind.name(),
        "shaders": gpu.shaders,
        "host_bytes": gpu.host_bytes,
        "engine": capabilities_json(&gpu.capabilities),
    })
}

pub(super) fn capabilities_json(engine: &EngineCapabilities) -> Value {
    let [nt, nn, tn] = LAYOUTS.map(|(layout, _)| type_names(engine, layout));
    json!({
        "name": engine.name(),
        "memory_bytes": engine.memory_bytes,
        "min_rows": engine.min_rows,
        "m_multiple": engine.m_multiple,
        "n_multiple": engine.n_multiple,
        "weight_types": {"nt": nt, "nn": nn, "tn": tn},
    })
}

/// One line for each layout that it takes, each indented by `indent`.
pub(super) fn capabilities_text(engine: &EngineCapabilities, indent: usize) -> String {
    let lines = LAYOUTS.iter().filter_map(|&(layout, label)| {
        let names = type_names(engine, layout);
        (!names.is_empty()).then(|| format!("{:indent$}{label}: {}\n", "", names.join(" ")))
    });
    lines.collect()
}

const LAYOUTS: [(GemmLayout, &str); 3] = [
    (GemmLayout::Nt, "weights"),
    (GemmLayout::Nn, "transposed weights"),
    (GemmLayout::Tn, "weight gradients"),
];

fn type_names(engine: &EngineCapabilities, layout: GemmLayout) -> Vec<String> {
    engine.types(layout).iter().map(|ty| ty.to_string()).collect()
}
