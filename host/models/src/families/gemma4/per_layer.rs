//! Per-layer embeddings (PLE), of Gemma 4 E2B and E4B. A token has a short vector for each layer:
//! the sum of a row of a second table, and of a projection of its embedding. A layer gates that by
//! its hidden state, and adds a projection of the result.

use std::cell::Cell;
use std::f32::consts::FRAC_1_SQRT_2;
use std::rc::Rc;

use forebay_planner::graph::{Epilogue, Function, Input, View};

use crate::block::{Block, Output, Residual};
use crate::config::MAX_SIZE;
use crate::context::{Context, NormSpec};
use crate::error::ModelError;
use crate::hyperparameters::Hyperparameters;
use crate::projection::Linear;

/// As a block, it computes the vectors from the embedding.
#[derive(Clone)]
pub(super) struct PerLayerEmbeddings {
    /// Of one layer's vector.
    size: u32,
    layers: u32,
    activation: Function,
    norm: NormSpec,
    /// The vectors of all layers, side by side.
    all: Rc<Cell<Option<View>>>,
}

impl PerLayerEmbeddings {
    pub fn new(params: &Hyperparameters, size: u32) -> Self {
        let layers = params.layers as u32;
        let activation = params.ffn.activation;
        Self { size, layers, activation, norm: params.norm, all: Rc::default() }
    }

    /// The block that must come before all others.
    pub fn lookup(&self) -> Box<dyn Block> {
        Box::new(self.clone())
    }

    /// The block in which a layer takes its vector.
    pub fn block(&self, layer: usize) -> Box<dyn Block> {
        Box::new(LayerInput { embeddings: self.clone(), layer: layer as u32 })
    }

    fn compute(&self, cx: &mut Context, embedding: View) -> Result<View, ModelError> {
        let width = self.layers * self.size;
        let name =
            cx.weight_name(cx.by_format("per_layer_model_projection", "per_layer_model_proj"));
        let projection = cx.matrix(&name, width, cx.hidden_size)?;
        let scale = (cx.hidden_size as f32).sqrt().recip();
        let all = cx.graph.linear("per_layer", &mut Input::new(embedding), projection, scale);
        let name = cx.by_format("per_layer_projection_norm", "per_layer_proj_norm");
        let norm = cx.norm(self.norm, name, self.size)?;
        cx.graph.normalize(all, norm);

        let vocabulary = cx.tensors.rows(&cx.weight_name(cx.names.embedding), MAX_SIZE)?;
        let name = cx.weight_name(cx.by_format("embed_tokens_per_layer", "per_layer_token_embd"));
        let table = cx.matrix(&name, vocabulary, width)?;
        let rows = cx.graph.embed(table, (self.size as f32).sqrt());
        cx.graph.combine(all, Epilogue::ADD, rows, 1.0);
        Ok(all)
    }
}

impl Block for PerLayerEmbeddings {
    fn mixes_positions(&self) -> bool {
        false
    }

    fn build(
        &mut self,
        cx: &mut Context,
        streams: &mut [View],
        _next_layer: &mut [Box<dyn Block>],
    ) -> Result<(), ModelError> {
        self.all.set(Some(cx.outside_layers(|cx| self.compute(cx, streams[0]))?));
        Ok(())
    }
}

struct LayerInput {
    embeddings: PerLayerEmbeddings,
    layer: u32,
}

impl Block for LayerInput {
    fn mixes_positions(&self) -> bool {
        false
    }

    fn build(
        &mut self,
        cx: &mut Context,
        streams: &mut [View],
        _next_layer: &mut [Box<dyn Block>],
    ) -> Result<(), ModelError> {
        let PerLayerEmbeddings { size, layers, activation, norm, .. } = self.embeddings;
        let all = self.embeddings.all.get().expect("the lookup is the first block");
        let mut own = all.columns(self.layer * size, size);
        if self.layer + 1 == layers {
            // After the last attention, the stream has only the rows that want logits.
            own = cx.graph.select_outputs(own);
        }
        let gate = Linear::new("per_layer_gate", cx.hidden_size, size);
        let gate = gate.declare(cx, cx.by_format("per_layer_input_gate", "inp_gate"))?;
        let values = gate.apply(&mut cx.graph, &mut Input::new(streams[0]));
        let epilogue =
            if activation == Function::GELU { Epilogue::GELU_GATE } else { Epilogue::SILU_GATE };
        cx.graph.combine(values, epilogue, own, FRAC_1_SQRT_2);

        let out = Linear::new("per_layer_out", size, cx.hidden_size);
        let out = out.declare(cx, cx.by_format("per_layer_projection", "proj"))?;
        let post_norm = Some(cx.by_format("post_per_layer_input_norm", "post_norm"));
        let residual = Residual { stream: 0, norm, pre_norm: None, post_norm, scale: 1.0 };
        residual.add(cx, streams, Output::projected(values, out))
    }
}
