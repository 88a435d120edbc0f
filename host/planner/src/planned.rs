//! The planner's output: a verified plan, with its context length, prefill chunk and memory
//! traffic.

use forebay_shared::plan::Plan;
use forebay_shared::verify::Verified;

use crate::chips::ModelShard;
use crate::traffic::Traffic;

/// A plan, and the sizes that were chosen on the way.
#[derive(Clone, Debug)]
pub struct Planned {
    /// [`ProgramId`](forebay_shared::plan::ProgramId) numbers its programs.
    pub plan: Verified<Plan>,
    /// The most tokens in a sequence.
    pub context: u32,
    /// The most rows in a step.
    pub chunk: u32,
    /// The bytes of weights in each tier.
    pub traffic: Traffic,
    /// For each chip, and each model.
    pub shards: Vec<Vec<ModelShard>>,
}
