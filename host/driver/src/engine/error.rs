//! How a step can fail.

use std::io;

use forebay_shared::weight::WeightType;

use crate::device::DeviceError;
use crate::pager::PagerError;

#[derive(Debug, thiserror::Error)]
pub enum EngineError {
    #[error(transparent)]
    Device(#[from] DeviceError),
    #[error(transparent)]
    Pager(#[from] PagerError),
    #[error("token {token} is not in the model's vocabulary\nits ids run from 0 to {last}")]
    UnknownToken { token: u32, last: u32 },
    #[error(
        "{tokens} tokens do not fit in a context of {context}\nshorten the prompt, or raise --context"
    )]
    ContextFull { tokens: usize, context: u32 },
    #[error(
        "the tensor-core strategy needs matrix instructions for {ty} experts, and board {board} ({kernels}) has none\nuse the strategy auto or scalar"
    )]
    NoMatrixUnit { board: String, kernels: String, ty: WeightType },
    #[error("could not join the other ranks: {0}")]
    Join(io::Error),
    #[error("rank {rank} failed: {cause}")]
    Rank { rank: usize, cause: String },
    #[error(
        "rank {rank} computes with {kernels} and rank 0 with {ours}, which round differently\nset FOREBAY_ISA on all ranks to one that they all have"
    )]
    OtherKernels { rank: usize, kernels: String, ours: String },
    #[error("could not wait for the boards: {0}")]
    Wait(io::Error),
    #[error("could not write the trace: {0}")]
    Trace(io::Error),
    #[error("stopped by signal {0}")]
    Stopped(i32),
    #[error("an earlier step failed\nload the model again")]
    Broken,
}
