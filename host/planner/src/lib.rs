//! Decides where every byte of a run lives, from graphs and budgets alone.
//!
//! It knows no file formats and no boards. What it makes runs only once the verifier, which shares
//! no code with it, has accepted it.

#![allow(missing_docs)]

mod adopt;
mod assemble;
mod buffers;
mod chips;
mod cost;
mod error;
mod experts;
mod fit;
pub mod graph;
mod liveness;
mod pack;
mod paging;
mod pinning;
mod placement;
pub mod plan_file;
mod programs;
mod request;
mod shard;
mod tables;
mod traffic;

use forebay_shared::plan::Plan;
use forebay_shared::verify::{self, Verified};

pub use self::adopt::adopt;
use self::chips::Division;
pub use self::chips::ModelShard;
pub use self::cost::TokenCost;
pub use self::error::{PlanError, Shortfall, smallest_memory};
pub use self::pack::{Block, lower_bound, pack_within};

pub use self::request::{HostShare, Limit, OptionalCapacity, PlanRequest};

pub use self::traffic::Traffic;
use crate::graph::Graph;

/// One model among those that a board is to hold.
#[derive(Clone, Copy, Debug)]
pub struct Workload<'a> {
    pub graph: &'a Graph,
    /// The number that the graph's file 0 has among the files of all the models.
    pub first_file: u32,
    /// The longest sequence that the model was made for.
    pub max_positions: u32,
    /// A draft runs many times for each pass of its model, so all its weights must be pinned.
    pub is_draft: bool,
}

impl Workload<'_> {
    /// What a plan calls one of this model's tensors.
    fn name_of(&self, tensor: &str) -> String {
        format!("{}{tensor}", if self.is_draft { "draft." } else { "" })
    }
}

/// A plan, and the sizes that were chosen on the way.
#[derive(Clone, Debug)]
pub struct Planned {
    /// [`ProgramId`](forebay_shared::plan::ProgramId) numbers its programs.
    pub plan: Verified<Plan>,
    /// The most tokens in a sequence.
    pub context: u32,
    /// The most rows in a step.
    pub chunk: u32,
    pub traffic: Traffic,
    /// For each chip, and each model.
    pub shards: Vec<Vec<ModelShard>>,
}

pub fn plan(workloads: &[Workload<'_>], request: &PlanRequest) -> Result<Planned, PlanError> {
    let division = Division::new(workloads, request.chips)?;
    let chips = division.analyse()?;
    let fits = chips.fit(request, fit::best).map_err(|_| error::does_not_fit(&chips, request))?;
    let plan = verify::plan(assemble::assemble(&division, &chips, &fits)?)?;
    let each = chips.0.iter().zip(&fits);
    Ok(Planned {
        plan,
        context: fits[0].1.context,
        chunk: fits.iter().map(|(_, fit)| fit.chunk).fold(u32::MAX, u32::min),
        traffic: each.map(|(models, (_, fit))| Traffic::of(models, &fit.models, &fit.pages)).sum(),
        shards: chips.shards(),
    })
}
