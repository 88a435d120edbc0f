//! `--kv-type`: gives a model, its draft or a program's own graph the KV cache that was asked for.

use forebay_planner::graph::Graph;
use forebay_shared::kv::KvType;

use super::model::Model;
use super::options::Options;
use crate::error::Error;

/// The model, and the options with their draft model, both with the options' KV type. A draft model
/// that cannot have it keeps its own, on which no result depends.
pub(crate) fn apply(model: &Model, options: &Options) -> Result<(Model, Options), Error> {
    let model = model.with_kv_type(options.kv_type)?;
    let convert =
        |draft: &Model| draft.with_kv_type(options.kv_type).unwrap_or_else(|_| draft.clone());
    Ok((model, Options { draft: options.draft.as_ref().map(convert), ..options.clone() }))
}

/// Sets the type of `graph`, which an error calls `name`.
pub(crate) fn set(graph: &mut Graph, name: &str, ty: KvType) -> Result<(), Error> {
    graph.set_kv_type(ty).map_err(|cause| {
        Error::usage(format!("{name} cannot have --kv-type {ty}: {cause}\nleave --kv-type out"))
    })
}
