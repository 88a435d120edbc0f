//! The per-layer embedding (PLE), which adds what a table holds for a token's n-grams to each stream:
//!
//! ```text
//! e     = the token's row in each head of the table
//! g[s]  = value(e) * sigmoid(signed_sqrt(norm(key(e))[s] . norm(x)[s] / sqrt(hidden size)))
//! x    += g + silu(conv1d(norm(g))), dilated by the longest n-gram
//! ```

use std::collections::{BTreeMap, BTreeSet};

use forebay_planner::graph::{Epilogue, Function, Input, NgramTable, View};
use forebay_shared::program::DilatedConvolve;

use super::gated_residual::Streams;
use super::ngram_hash::HashSettings;
use crate::block::Block;
use crate::config::{Config, Key, MAX_KERNEL_SIZE, MAX_SIZE};
use crate::context::Context;
use crate::error::ModelError;
use crate::hyperparameters::Hyperparameters;
use crate::projection::Linear;

const LAYERS: Key = Key("ple_layer_ids", "ple.layers");
const ORDER: Key = Key("ngram_size", "ple.ngram_size");
const KERNEL_SIZE: Key = Key("ple_conv_kernel_size", "ple.conv_kernel");
/// GGUF gives the size of one head.
const SIZE: Key = Key("ple_embed_dim", "embedding_length_per_layer_input");

pub(super) struct NgramEmbedding {
    streams: Streams,
    hash: HashSettings,
    /// Its place among the model's n-gram embeddings.
    index: usize,
    /// The width of the table.
    head_dim: u32,
    kernel_size: u32,
}

impl NgramEmbedding {
    /// Those of the model, by the index of their layer.
    pub fn read_all(
        config: &Config,
        params: &Hyperparameters,
        streams: Streams,
    ) -> Result<BTreeMap<usize, Self>, ModelError> {
        let layers = read_layers(config, params.layers)?;
        if layers.is_empty() {
            return Ok(BTreeMap::new());
        }
        let order = at_least_two(config, ORDER, DilatedConvolve::MAX_DILATION)?;
        let kernel_size = at_least_two(config, KERNEL_SIZE, MAX_KERNEL_SIZE)?;
        let hash = HashSettings::read(config, order, params.vocabulary)?;
        let heads = hash.heads();
        let size = match config.is_gguf() {
            true => heads * config.required_count(SIZE, MAX_SIZE / heads)?,
            false => config.count(SIZE, MAX_SIZE)?.unwrap_or(params.hidden_size),
        };
        if !size.is_multiple_of(heads) {
            return Err(config.bad(SIZE, &format!("a multiple of the {heads} n-gram heads")));
        }
        let embedding = |index| Self {
            streams,
            hash: hash.clone(),
            index,
            head_dim: size / heads,
            kernel_size,
        };
        Ok(layers.into_iter().zip((0..).map(embedding)).collect())
    }

    fn look_up(&self, cx: &mut Context) -> Result<View, ModelError> {
        let module = cx.full_name("ple.ple_embedding");
        let table =
            cx.by_format(format!("{module}.ngram_embedding"), "per_layer_token_embd".into());
        let hash = self.hash.function(&mut cx.tensors, &module, self.index)?;
        let rows = hash.heads.iter().map(|head| head.first_row + head.rows).max().unwrap_or(0);
        let stored = cx.tensors.sharded_table(&table, rows, self.head_dim)?;
        let name = format!("{table}.weight");
        let table =
            NgramTable { name, ty: stored.ty, columns: self.head_dim, shards: stored.shards, hash };
        Ok(cx.graph.embed_ngrams(table, stored.scale))
    }
}

impl Block for NgramEmbedding {
    fn mixes_positions(&self) -> bool {
        true
    }

    fn build(
        &mut self,
        cx: &mut Context,
        streams: &mut [View],
        _next_layer: &mut [Box<dyn Block>],
    ) -> Result<(), ModelError> {
        let all = streams[0];
        let size = cx.hidden_size;
        let [key_name, value_name, key_norm, query_norm, conv_norm, conv] = cx.by_format(
            ["key_proj", "value_proj", "norm_key", "norm_query", "norm_conv", "conv1d"]
                .map(|name| format!("ple.{name}")),
            ["key", "value", "norm_key", "norm_query", "norm_conv", "conv1d"]
                .map(|name| format!("ple_{name}")),
        );
        let embedding = self.look_up(cx)?;
        let mut input = Input::new(embedding);
        let key = Linear::new("ngram_key", embedding.width, all.width);
        let key = key.project(cx, &key_name, &mut input)?;
        let value = Linear::new("ngram_value", embedding.width, size);
        let value = value.project(cx, &value_name, &mut input)?;

        let query = cx.graph.copy("ngram_query", all);
        self.streams.norm(cx, &key_norm)?.apply(&mut cx.graph, key);
        self.streams.norm(cx, &query_norm)?.apply(&mut cx.graph, query);
        let gates = cx.graph.dot_gate(query, key, self.streams.count);
        let gated = cx.graph.mix_streams("gated_ngrams", value, gates, size);
        cx.graph.combine(all, Epilogue::ADD, gated, 1.0);

        self.streams.norm(cx, &conv_norm)?.apply(&mut cx.graph, gated);
        let taps = cx.vector(&cx.weight_name(&conv), &[all.width, self.kernel_size])?;
        cx.graph.convolve_dilated(gated, taps, self.hash.order);
        cx.graph.activate(gated, Function::SILU);
        cx.graph.combine(all, Epilogue::ADD, gated, 1.0);
        Ok(())
    }
}

/// `config.json` counts layers from 1. GGUF counts from 0, and has room for one table.
fn read_layers(config: &Config, layers: usize) -> Result<BTreeSet<usize>, ModelError> {
    let first = usize::from(!config.is_gguf());
    let stated = config.layer_indices(LAYERS)?.unwrap_or_default();
    let index = |&it: &u32| (it as usize).checked_sub(first).filter(|&index| index < layers);
    let indices: Option<BTreeSet<_>> = stated.iter().map(index).collect();
    let expected = || format!("a list of layers from {first} to {}", first + layers - 1);
    let indices = indices.ok_or_else(|| config.bad(LAYERS, &expected()))?;
    if config.is_gguf() && indices.len() > 1 {
        return Err(config.unsupported(LAYERS, "a GGUF file holds one table; use the safetensors"));
    }
    Ok(indices)
}

fn at_least_two(config: &Config, key: Key, max: u32) -> Result<u32, ModelError> {
    let count = config.required_count(key, max).ok().filter(|&count| count >= 2);
    count.ok_or_else(|| config.bad(key, &format!("a whole number from 2 to {max}")))
}
