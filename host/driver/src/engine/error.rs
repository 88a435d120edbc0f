//! How loading a plan or running a step can fail.

use std::io;

use forebay_shared::device::{Failure, HardwareFault};
use forebay_shared::verify::VerifyError;
use forebay_shared::weight::WeightType;

use crate::device::DeviceError;
use crate::pager::PagerError;

/// A failure of an [`Engine`](super::Engine). A message's second line says what to do.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum EngineError {
    /// A board failed.
    #[error(transparent)]
    Device(#[from] DeviceError),
    /// A weight file or the spill file failed.
    #[error(transparent)]
    Pager(#[from] PagerError),
    /// The devices are not one for each of this machine's chips.
    #[error(
        "the plan has {needed} chips on this machine, and got {given} devices\nopen one for each"
    )]
    DeviceCount {
        /// The devices.
        given: usize,
        /// The chips.
        needed: usize,
    },
    /// A batch breaks this rule.
    #[error("a batch must {0}")]
    BadBatch(&'static str),
    /// A batch is larger than a step of the plan.
    #[error("a batch has {asked} {what}, and a step of this plan at most {max}\nsplit the batch")]
    BatchTooLarge {
        /// `rows` or `outputs`.
        what: &'static str,
        /// How many the batch has.
        asked: usize,
        /// How many the plan takes.
        max: u32,
    },
    /// A token has no row in the embedding.
    #[error("token {token} is not in the model's vocabulary\nits ids run from 0 to {last}")]
    UnknownToken {
        /// Its id.
        token: u32,
        /// The highest id.
        last: u32,
    },
    /// A sequence would outgrow the plan's context.
    #[error(
        "{tokens} tokens do not fit in a context of {context}\nshorten the prompt, or raise --context"
    )]
    ContextFull {
        /// The length that it would have.
        tokens: usize,
        /// The most tokens in a sequence.
        context: u32,
    },
    /// The expert strategy demands a matrix unit, and none takes experts that are stored `[K, N]`.
    #[error(
        "the tensor-core strategy cannot take this model's experts, which are stored transposed\nuse the strategy auto or scalar, or a GGUF of the model"
    )]
    TransposedExperts,
    /// The board lacks the matrix instructions that the expert strategy demands.
    #[error(
        "the tensor-core strategy needs matrix instructions for {ty} experts, and board {board} ({kernels}) has none\nuse the strategy auto or scalar"
    )]
    NoMatrixUnit {
        /// The board's name.
        board: String,
        /// Its instruction set.
        kernels: String,
        /// The experts' weight type.
        ty: WeightType,
    },
    /// The chips of one machine have different matrix engines.
    #[error(
        "chip {chip} has another matrix engine than chip 0, and would round differently\ntry --engine cpu"
    )]
    OtherEngine {
        /// The chip that differs.
        chip: usize,
    },
    /// The verifier refused the assignment of GEMMs to the matrix engine.
    #[error("the planner made an unsafe assignment to the matrix engine, which is a bug: {0}")]
    Unsound(VerifyError),
    /// MPI did not start.
    #[error("could not join the other ranks: {0}")]
    Join(io::Error),
    /// Another MPI rank failed, or fell silent.
    #[error("rank {rank} failed: {cause}")]
    Rank {
        /// Which.
        rank: usize,
        /// What became of it.
        cause: String,
    },
    /// Two MPI ranks have different instruction sets or matrix engines.
    #[error(
        "rank {rank} computes with {kernels} and rank 0 with {ours}, which round differently\nset FOREBAY_ISA and --engine on all ranks to what they all have"
    )]
    OtherKernels {
        /// The rank that differs from rank 0.
        rank: usize,
        /// Its instruction set.
        kernels: String,
        /// That of rank 0.
        ours: String,
    },
    /// `poll` failed.
    #[error("could not wait for the boards: {0}")]
    Wait(io::Error),
    /// The trace's writer failed.
    #[error("could not write the trace: {0}")]
    Trace(io::Error),
    /// The program catches stop signals, and this one came.
    #[error("stopped by signal {0}")]
    Stopped(i32),
    /// An earlier failure has left the boards in an unknown state.
    #[error("an earlier step failed\nload the model again")]
    Broken,
    /// A board's DMA engine or matrix engine failed or hung.
    #[error("board {board} gave up on {operation} of {tensor}: {failure}\n{}", remedy(.failure))]
    Hardware {
        /// The board's name.
        board: String,
        /// The firmware's report.
        failure: Failure,
        /// The kind of the operation.
        operation: &'static str,
        /// Its weight or state or, if it has neither, the value that it writes.
        tensor: String,
    },
}

fn remedy(failure: &Failure) -> &'static str {
    match failure {
        Failure::EngineFault { fault: HardwareFault::OutOfMemory, .. } => {
            "lower --engine-memory, or try --engine cpu"
        }
        Failure::EngineFault { .. } => "check it with `forebay selftest`, or try --engine cpu",
        _ => "check the board with `forebay selftest`",
    }
}
