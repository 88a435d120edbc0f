//! Decides where every byte of a run lives, from graphs and budgets alone.
//!
//! It knows no file formats and no boards. What it makes runs only once the verifier, which shares
//! no code with it, has accepted it.

mod adopt;
mod assemble;
mod buffers;
#[cfg(feature = "cli")]
mod cost;
mod error;
mod experts;
mod fit;
mod homes;
mod housing;
mod liveness;
mod pack;
mod paging;
mod request;
#[cfg(test)]
mod tests;
mod traffic;

use forebay_shared::plan::Plan;
use forebay_shared::verify::{self, Verified};

pub(crate) use self::adopt::adopt;
pub(crate) use self::error::PlanError;
use self::liveness::Analysis;
pub(crate) use self::request::{HostShare, Request, Spare};
pub(crate) use self::traffic::Traffic;
#[cfg(feature = "cli")]
pub(crate) use self::{
    cost::TokenCost,
    error::smallest_memory,
    pack::{Block, lower_bound, pack_within},
};
use crate::graph::Graph;

/// One model among those that a board is to hold.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Workload<'a> {
    pub graph: &'a Graph,
    /// The number that the graph's file 0 has among the files of all the models.
    pub first_file: u32,
    /// The longest sequence that the model was made for.
    pub max_positions: u32,
    /// A draft runs many times for each pass of its model, so all its weights must be pinned.
    pub is_draft: bool,
}

/// A plan, and the sizes that were chosen on the way.
#[derive(Clone, Debug)]
pub(crate) struct Planned {
    /// Model `i` has program `2 * i` for short steps, and `2 * i + 1` for chunks of a prompt.
    pub plan: Verified<Plan>,
    /// The most tokens in a sequence.
    pub context: u32,
    /// The most rows in a step.
    pub chunk: u32,
    pub traffic: Traffic,
}

pub(crate) fn plan(workloads: &[Workload<'_>], request: &Request) -> Result<Planned, PlanError> {
    let models = workloads.iter().map(Analysis::of).collect::<Result<Vec<_>, _>>()?;
    let fit = fit::best(&models, request).map_err(|_| error::does_not_fit(&models, request))?;
    let plan = verify::plan(assemble::assemble(&models, request, &fit)?)?;
    Ok(Planned {
        plan,
        context: fit.context,
        chunk: fit.chunk,
        traffic: Traffic::of(&models, &fit.models, &fit.pages),
    })
}
