//! A graph that the caller builds: the planner on its own, and a [`Runner`] for any board.
//!
//! Neither needs any of the crate's features. Planning starts no board and opens no file.
//!
//! ```no_run
#![doc = include_str!("../../examples/plan_graph.rs")]
//! ```

mod graph;
mod inputs;
mod runner;
mod weights;

use std::io::Write;
use std::path::Path;

use forebay_os::replace_file;
use forebay_planner::{PlanRequest, Planned, Workload, plan_file};
pub use forebay_shared::plan::{MemoryPlan, Plan, ResidencyPlan, Tier, TpManifest};
pub use forebay_shared::verify::{Verified, VerifyError, plan as verify};
pub use forebay_shared::weight::WeightType;

pub use self::graph::{Graph, GraphBuilder, Value, Weight};
pub use self::inputs::Inputs;
pub use self::runner::{Output, Runner};
pub use self::weights::Weights;
use crate::error::Cause;
use crate::session::{budget, kv_type};
use crate::{Error, Options};

/// Plans `graph` within the sizes that `options` give. Program 0 of the plan is for decode, and
/// takes one token. Program 1 is for prefill, and takes a chunk of a prompt.
///
/// The memory that it counts is the plan's and a GPU driver's, with nothing for the calling program.
pub fn plan(graph: &Graph, options: &Options) -> Result<Plan, Error> {
    graph.check_gemms()?;
    let board = options.board_spec()?;
    let request = budget::for_board(options, &board)?;
    let mut ir = graph.ir.clone();
    kv_type::set(&mut ir, "the graph", options.kv_type)?;
    Ok(plan_within(&ir, &request)?.plan.into_inner())
}

fn plan_within(
    graph: &forebay_planner::graph::Graph,
    request: &PlanRequest,
) -> Result<Planned, Error> {
    let workload = Workload { graph, first_file: 0, max_positions: u32::MAX, is_draft: false };
    forebay_planner::plan(&[workload], request)
        .map_err(|error| Cause::Plan { model: "the graph".to_owned(), error }.into())
}

/// Writes a plan to a file, which appears whole or not at all. `forebay inspect` reads it.
pub fn save(plan: &Verified<Plan>, path: impl AsRef<Path>) -> Result<(), Error> {
    let path = path.as_ref();
    replace_file(path, |mut file| file.write_all(&plan.encode()))
        .map_err(Error::file("write", path))
}

/// Reads a plan from a file, and verifies it.
pub fn load(path: impl AsRef<Path>) -> Result<Verified<Plan>, Error> {
    Ok(plan_file::read(path.as_ref())?.0)
}
