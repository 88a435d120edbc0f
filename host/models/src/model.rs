//! A causal language model: the token embedding, layers of blocks, and the LM head.

use forebay_checkpoint::Checkpoint;
use forebay_planner::graph::{Epilogue, Graph, Input, Norm, View, WeightId};

use crate::block::Layer;
use crate::config::MAX_SIZE;
use crate::context::{Context, NormSpec};
use crate::error::ModelError;
use crate::mtp::Mtp;
use crate::names::Names;

/// Everything about a model but its weights.
pub(crate) struct Model {
    pub names: Names,
    pub hidden_size: u32,
    /// The graph is right only for positions below this.
    pub max_positions: u32,
    /// The number of residual streams, at least 1. Each starts as the embedding, and the head reads
    /// their sum.
    pub streams: usize,
    pub embedding: Embedding,
    pub layers: Vec<Layer>,
    pub head: Head,
    pub mtp: Option<Mtp>,
}

/// The rows of a step that are taken through all layers.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Rows {
    /// Those that want logits.
    Outputs,
    /// All, for an MTP head to read their hidden states.
    All,
    /// The same for one that reads several streams, before the last block narrows them.
    AllStreams,
}

#[derive(Clone, Copy)]
pub(crate) struct Embedding {
    /// `None` leaves it to the tensor's shape.
    pub vocabulary: Option<u32>,
    pub scale: f32,
    /// The rows of a table of learned absolute position embeddings, if one is added.
    pub learned_positions: Option<u32>,
}

/// The final norm and the projection to logits.
#[derive(Clone, Copy)]
pub(crate) struct Head {
    pub norm: NormSpec,
    /// Whether the embedding serves as its weight. `None`: only if the checkpoint has no other.
    pub tied: Option<bool>,
    pub logit_scale: f32,
    /// Bounds the logits, as `cap * tanh(logit / cap)`.
    pub soft_cap: Option<f32>,
}

/// The embedding's tensor, which a tied head uses again.
#[derive(Clone, Copy)]
pub(crate) struct TokenTable {
    weight: WeightId,
    vocabulary: u32,
}

impl Model {
    /// Builds one forward pass over the tensors of `checkpoint`.
    pub fn into_graph(self, checkpoint: &Checkpoint) -> Result<Graph, ModelError> {
        self.build(checkpoint, Rows::Outputs)
    }

    pub fn build(mut self, checkpoint: &Checkpoint, rows: Rows) -> Result<Graph, ModelError> {
        let mut cx = Context::new(checkpoint, self.names, self.hidden_size);
        cx.tensors.declare_global_scales(&mut cx.graph)?;
        let (hidden, table) = self.embedding.build(&mut cx)?;
        let mut streams = vec![hidden];
        streams.resize_with(self.streams, || cx.graph.copy("stream", hidden));

        let narrow = self.layers.last_mut().filter(|_| rows == Rows::AllStreams).and_then(Vec::pop);
        build_layers(&mut cx, 0, &mut self.layers, &mut streams, rows)?;
        if let Some(mut narrow) = narrow {
            cx.graph.export(streams[0]);
            streams[0] = cx.graph.select_outputs(streams[0]);
            narrow.build(&mut cx, &mut streams, &mut [])?;
        }

        cx.enter_head();
        for &stream in &streams[1..] {
            cx.graph.combine(streams[0], Epilogue::ADD, stream, 1.0);
        }
        let norm = self.head.declare_norm(&mut cx)?;
        if rows == Rows::All {
            let all = streams[0];
            streams[0] = cx.graph.select_outputs(all);
            // With pages of its own, since a step streams each page once.
            let norm = self.head.declare_norm(&mut cx)?;
            cx.graph.normalize(all, norm);
            cx.graph.export(all);
        }
        let logits = self.head.project(&mut cx, Input::normalized(streams[0], norm), table)?;
        refuse_unused_tensors(&cx, self.layers.len())?;
        Ok(cx.graph.finish(logits))
    }
}

/// The first of `layers` has the index `first`.
pub(crate) fn build_layers(
    cx: &mut Context,
    first: usize,
    layers: &mut [Layer],
    streams: &mut [View],
    rows: Rows,
) -> Result<(), ModelError> {
    // Nothing after the last mixer reaches later positions, so most rows of a prompt end there.
    let select_outputs = |cx: &mut Context, streams: &mut [View]| {
        streams.iter_mut().for_each(|stream| *stream = cx.graph.select_outputs(*stream));
    };
    let mut mixers_left = layers.iter().flatten().filter(|block| block.mixes_positions()).count();
    // An MTP head is one more.
    mixers_left += usize::from(rows != Rows::Outputs);
    if mixers_left == 0 {
        select_outputs(cx, streams);
    }
    for index in 0..layers.len() {
        cx.enter_layer(first + index);
        let (built, later) = layers.split_at_mut(index + 1);
        for block in &mut built[index] {
            // A prefetch picks its rows from the whole step, which the streams then no longer hold.
            let next_layer = later.first_mut().filter(|_| mixers_left > 0);
            block.build(cx, streams, next_layer.map_or(&mut [], Vec::as_mut_slice))?;
            if block.mixes_positions() {
                mixers_left -= 1;
                if mixers_left == 0 {
                    select_outputs(cx, streams);
                }
            }
        }
    }
    Ok(())
}

impl Embedding {
    pub fn build(self, cx: &mut Context) -> Result<(View, TokenTable), ModelError> {
        let name = cx.weight_name(cx.names.embedding);
        let vocabulary = self.vocabulary.unwrap_or(cx.tensors.rows(&name, MAX_SIZE)?);
        let weight = cx.matrix(&name, vocabulary, cx.hidden_size)?;
        let hidden = cx.graph.embed(weight, self.scale);
        if let Some(positions) = self.learned_positions {
            let table =
                cx.matrix(&cx.weight_name(cx.names.positions), positions, cx.hidden_size)?;
            cx.graph.add_positions(hidden, table);
        }
        Ok((hidden, TokenTable { weight, vocabulary }))
    }
}

impl Head {
    fn declare_norm(self, cx: &mut Context) -> Result<Norm, ModelError> {
        match cx.names.final_norm {
            "" => Ok(Norm::NONE),
            name => cx.norm(self.norm, name, cx.hidden_size),
        }
    }

    pub fn project(
        self,
        cx: &mut Context,
        mut input: Input,
        table: TokenTable,
    ) -> Result<View, ModelError> {
        let name = format!("{}.weight", head_module(cx));
        let weight = if self.tied.unwrap_or(!cx.tensors.has(&name)) {
            table.weight
        } else {
            cx.matrix(&name, table.vocabulary, cx.hidden_size)?
        };
        let logits = cx.graph.linear("logits", &mut input, weight, self.logit_scale);
        if let Some(cap) = self.soft_cap {
            cx.graph.soft_cap(logits, cap);
        }
        Ok(logits)
    }
}

/// The first of the LM head's names that the checkpoint has, or else the usual one.
fn head_module(cx: &Context) -> &'static str {
    let names = cx.names.lm_heads;
    names.iter().find(|name| cx.tensors.has(&format!("{name}.weight"))).unwrap_or(&names[0])
}

/// Tensors outside the layers may be left over: those of a vision encoder, for one.
fn refuse_unused_tensors(cx: &Context, layers: usize) -> Result<(), ModelError> {
    let prefix = cx.layers_prefix();
    let head = head_module(cx);
    cx.tensors.refuse_unused(|name| {
        let index =
            name.strip_prefix(&prefix).and_then(|rest| rest.split('.').next()?.parse().ok());
        index.is_some_and(|index: usize| index < layers)
            || matches!(name.strip_prefix(head), Some(".bias" | ".scale"))
            || matches!(name, "rope_freqs.weight" | "rope_factors_short.weight")
    })
}
