//! The static memory planner: decides where every byte of a run lives, from graphs and budgets
//! alone.
//!
//! It shards a [`graph`] for tensor parallelism, packs buffers by liveness, cuts weights into
//! pages, and places those in SRAM, HBM, host RAM or on disk. Inference and training take the same
//! path. It knows no checkpoint formats, and of a board only the capabilities by which it [`assign`]s
//! GEMMs to a matrix engine.
//!
//! What it makes runs only once the verifier has accepted it. The two share the description of an
//! operation, `Op::check`, and none of the code that places anything.

mod adopt;
mod assemble;
mod assignment;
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
mod planned;
mod programs;
mod request;
mod routing;
mod shard;
mod shortfall;
mod table_budget;
mod tables;
mod timing;
mod traffic;
mod work;

use forebay_shared::verify;

pub use self::adopt::adopt;
pub use self::assignment::{Assignment, EngineRequest, assign};
use self::chips::Division;
pub use self::chips::{ModelShard, TensorNames};
pub use self::cost::{Step, TokenCost};
pub use self::error::{PlanError, Shortfall};
pub use self::fit::{DEFAULT_CONTEXT, MAX_DEFAULT_CONTEXT, MIN_DEFAULT_CONTEXT};
pub use self::pack::{Block, Packing, lower_bound, pack_within};
pub use self::planned::Planned;
pub use self::shortfall::smallest_memory;

pub use self::request::{BoardMemory, HostShare, Limit, OptionalCapacity, PlanRequest, Workload};

pub use self::tables::{PAGE_TABLE_BYTES, table_bytes};
pub use self::timing::{Hardware, Part, StepCycles};
pub use self::traffic::Traffic;
pub use self::work::{OpWork, StepWork, predicted_engine_share};

/// Plans `workloads` within the caps of `request`, and verifies the result.
pub fn plan(workloads: &[Workload<'_>], request: &PlanRequest) -> Result<Planned, PlanError> {
    let division = Division::new(workloads, request.chips)?;
    let chips = division.analyse()?;
    let fits =
        chips.fit(request, fit::best).map_err(|_| shortfall::does_not_fit(&chips, request))?;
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
