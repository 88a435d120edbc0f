//! Model architectures: turns a checkpoint's headers into the compute graph of its model.
//!
//! A model is a list of layers, and a layer a list of blocks with their own settings. Each family
//! is one function that puts them together. A setting or a tensor that would change the result is
//! either used or refused by name.
//!
//! | module | holds |
//! |---|---|
//! | `families` | Llama, Qwen, DeepSeek and the others, a file each |
//! | `hyperparameters` | the settings that all families share, and Llama's parts to start from |
//! | `model` | the embedding, the layers and the LM head |
//! | `mtp` | the multi-token-prediction head |
//! | `blocks` | attention (MHA, GQA), MLA, Gated DeltaNet, short convolution, FFN, MoE |
//! | `block`, `streams` | what a block is, and the residual connection; several residual streams |
//! | `context`, `projection` | the graph under construction; norms and linear layers |
//! | `config`, `rope`, `names`, `tensors` | the checkpoint's settings and tensors, checked |
//! | `gguf_keys`, `ollama` | GGUF keys that no one family owns; Ollama's keys for Gemma 3 |
//! | `stop`, `sampling` | its stop tokens, and the sampling that its publisher advises |

mod block;
mod blocks;
mod config;
mod context;
mod error;
mod families;
mod family;
mod gguf_keys;
mod hyperparameters;
mod model;
mod mtp;
mod names;
mod ollama;
mod projection;
mod rope;
mod sampling;
mod stop;
mod streams;
mod tensors;

pub use error::ModelError;
use forebay_checkpoint::Checkpoint;
use forebay_planner::graph::Graph;
pub use mtp::MtpGraphs;
pub use sampling::{SamplingAdvice, sampling_advice};

/// What the rest of the host needs to know about a model.
#[derive(Clone, Debug)]
pub struct Description {
    /// The family's `model_type`, such as `qwen3_moe`.
    pub family: &'static str,
    /// One forward pass, from token ids to logits.
    pub graph: Graph,
    /// The number of token ids, and of logits in a row.
    pub vocabulary: usize,
    /// The number of layers, without those for multi-token prediction.
    pub layers: usize,
    /// The graph is right only for positions below this.
    pub max_positions: usize,
    /// The EOS token ids, in rising order.
    pub stop_tokens: Vec<u32>,
    /// The token ids that must never be drawn.
    pub suppressed_tokens: Vec<u32>,
    /// Whether the checkpoint has a multi-token-prediction head, for [`describe_mtp`].
    pub has_mtp_head: bool,
}

/// Describes the model in `checkpoint`, without reading any weights.
pub fn describe(checkpoint: &Checkpoint) -> Result<Description, ModelError> {
    checkpoint.refuse_adapter()?;
    let (family, config) = families::identify(checkpoint)?;
    let model = (family.build)(&config)?;
    if !family.is_moe {
        config.refuse_if_on(blocks::EXPERT_COUNT, config::CHANGES_RESULT)?;
    }
    if let Some(metadata) = checkpoint.gguf() {
        gguf_keys::refuse_unapplied(metadata, &config)?;
    }
    let layers = model.layers.len();
    let max_positions = model.max_positions as usize;
    let has_mtp_head = model.has_mtp_head(checkpoint);
    let graph = model.into_graph(checkpoint)?;
    Ok(Description {
        family: family.name,
        vocabulary: graph.result.width as usize,
        suppressed_tokens: gguf_keys::suppressed_tokens(checkpoint, graph.result.width)?,
        graph,
        layers,
        max_positions,
        has_mtp_head,
        stop_tokens: stop::tokens(checkpoint, &config)?,
    })
}

/// The graphs with which the model in `checkpoint` drafts by its multi-token-prediction head, if it
/// has one. [`describe`] reads none of that head's tensors, so an error here leaves the model usable.
pub fn describe_mtp(checkpoint: &Checkpoint) -> Result<Option<MtpGraphs>, ModelError> {
    let (family, config) = families::identify(checkpoint)?;
    (family.build)(&config)?.into_mtp_graphs(checkpoint)
}

#[cfg(test)]
mod tests;
