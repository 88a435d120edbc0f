//! Turns a checkpoint's headers into the graph of its model.
//!
//! A family reads the [`config`] into a [`decoder::Decoder`], and [`layers`] builds the graph from
//! that. A setting or a tensor that would change the result is either used or refused by name.

#![allow(missing_docs)]

mod config;
mod decoder;
mod error;
mod experts;
mod families;
mod layers;
mod names;
mod rope;
mod stop;
mod tensors;

pub use error::ModelError;
use forebay_checkpoint::Checkpoint;
use forebay_planner::graph::Graph;

/// What the rest of the host needs to know about a model.
#[derive(Clone, Debug)]
pub struct Description {
    pub family: &'static str,
    pub graph: Graph,
    pub vocabulary: usize,
    pub layers: usize,
    /// The graph is right only for positions below this.
    pub max_positions: usize,
    /// The ids that end an answer, in rising order.
    pub stop_tokens: Vec<u32>,
}

/// Describes the model in `checkpoint`, without reading any weights.
pub fn describe(checkpoint: &Checkpoint) -> Result<Description, ModelError> {
    let (family, config) = families::identify(checkpoint)?;
    let decoder = (family.read)(&config)?;
    if decoder.experts.is_none() {
        config.refuse_if_on(experts::COUNT, config::CHANGES_RESULT)?;
    }
    let graph = layers::build(checkpoint, &decoder)?;
    Ok(Description {
        family: family.name,
        vocabulary: graph.result.width as usize,
        graph,
        layers: decoder.layers.len(),
        max_positions: decoder.max_positions() as usize,
        stop_tokens: stop::tokens(checkpoint, &config)?,
    })
}

#[cfg(test)]
mod tests;
