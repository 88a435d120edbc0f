//! What `forebay inspect` says of a plan file.

use std::path::Path;

use forebay_planner::plan_file::{self, Origin};
use forebay_shared::plan::container::VERSION;
use forebay_shared::size::Size;
use serde_json::json;

use super::report::tensor_name;
use super::table::TierNames;
use super::{json, table};
use crate::Error;
use crate::cli::console::print;
use crate::cli::routing;
use crate::cli::summary::kv_cache_note;
use crate::session::preference::{self, Routing};

pub(in crate::cli) fn inspect(path: &Path, as_json: bool, with_tensors: bool) -> Result<(), Error> {
    let (plan, origin) = plan_file::read(path)?;
    let routing = preference::of_plan(&plan).map(Routing::Preferring);
    if as_json {
        let mut report = json::plan(&plan);
        report.set("kind", "plan");
        report.set("format_version", VERSION);
        report.set(routing::JSON_KEY, routing.map(routing::settings_json));
        if let Some(Origin { model, checkpoint, board, context, memory_bytes, .. }) = origin {
            let hex = |checksum: u64| format!("{checksum:016x}");
            report.set(
                "checkpoint",
                json!({"headers": hex(checkpoint.headers), "weights": checkpoint.weights.map(hex)}),
            );
            report.set("model", model);
            report.set("board", board);
            report.set("context", context);
            report.set("memory_bytes", memory_bytes);
        }
        return report.print();
    }
    let names = origin.as_ref().map_or(TierNames::Device, |origin| TierNames::of(&origin.board));
    print(format_args!(
        "a verified plan in format {VERSION}, {}, {}\n",
        plan.residency.mode,
        table::cores(&plan)
    ))?;
    if let Some(Origin { model, checkpoint, board, context, memory_bytes, .. }) = origin {
        let kv_cache = kv_cache_note(plan.kv_type());
        print(format_args!(
            "made for {} (headers {:016x}) on {}, with a context of {context}{kv_cache}, in {}\n",
            model.escape_debug(),
            checkpoint.headers,
            board.escape_debug(),
            Size(memory_bytes)
        ))?;
    }
    routing.iter().try_for_each(|routing| print(format_args!("routing {routing}\n")))?;
    print(table::tiers(&plan, names))?;
    for part in plan.residency.placements().filter(|_| with_tensors) {
        let tier = names.name(part.tier);
        let name = tensor_name(&plan, part.tensor).escape_debug();
        print(format_args!("chip {}  {tier:11}{:>10}  {name}\n", part.chip, Size(part.bytes)))?;
    }
    Ok(())
}
