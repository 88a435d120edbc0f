//! What an engine runs on: its boards, the weight files and the other machines.

use std::path::Path;

use forebay_os::WeightFile;
use forebay_planner::EngineRequest;
use forebay_shared::device::EngineCapabilities;

use super::experts::MoeExpertStrategy;
use super::machines::Machines;
use crate::device::{BoardSpec, Device};
use crate::pager::Queue;

/// Where this machine's chips come from.
pub(super) enum Boards<'a> {
    /// The engine starts one for each chip, sized for it.
    ToStart { board: &'a BoardSpec, staged: bool },
    /// The caller has opened one for each chip.
    Open(Vec<Device>),
}

/// What a plan is run on.
#[non_exhaustive]
pub struct Setup<'a> {
    /// The weight files of all the models, in the order of the plan's file numbers.
    pub files: &'a [WeightFile],
    /// The folder to which the KV cache spills, if the plan has it do so. `None` picks one.
    pub spill_folder: Option<&'a Path>,
    /// The kernels for MoE experts.
    pub expert_strategy: MoeExpertStrategy,
    /// The kernels for the experts of a backward pass.
    pub expert_backward_strategy: MoeExpertStrategy,
    /// A cap on the weights that each chip pins in its matrix engine's memory.
    pub engine_memory: Option<u64>,
    /// The MPI ranks that share the plan. By default this machine has all its chips.
    pub machines: Machines,
    pub(super) boards: Boards<'a>,
    /// Replaces the first chip's I/O queue, and says whether to try direct I/O on it.
    pub(super) queue: Option<(Box<dyn Queue>, bool)>,
}

impl<'a> Setup<'a> {
    /// Starts `board` once for each of this machine's chips. A `staged` board's cores reach HBM only
    /// by DMA.
    pub fn on_board(board: &'a BoardSpec, staged: bool, files: &'a [WeightFile]) -> Self {
        Self::new(Boards::ToStart { board, staged }, files)
    }

    /// Takes one open device for each of this machine's chips, in the plan's order.
    pub fn on_devices(devices: Vec<Device>, files: &'a [WeightFile]) -> Self {
        Self::new(Boards::Open(devices), files)
    }

    /// What the plan may give to `engine`.
    pub fn engine_request(&self, engine: EngineCapabilities) -> EngineRequest {
        let mut request = EngineRequest::new(engine, self.engine_memory);
        request.forward_experts = self.expert_strategy != MoeExpertStrategy::Scalar;
        request.backward_experts = self.expert_backward_strategy != MoeExpertStrategy::Scalar;
        request
    }

    fn new(boards: Boards<'a>, files: &'a [WeightFile]) -> Self {
        Self {
            files,
            spill_folder: None,
            expert_strategy: MoeExpertStrategy::default(),
            expert_backward_strategy: MoeExpertStrategy::default(),
            engine_memory: None,
            machines: Machines::default(),
            boards,
            queue: None,
        }
    }
}
