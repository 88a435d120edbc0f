//! The multi-token-prediction (MTP) head: one more layer, which reads the model's last hidden state
//! at a position and the token that follows, and predicts the token after that.
//!
//! It is a graph of its own, with the model's embedding and LM head. Copies of those two that a
//! checkpoint keeps for it are not read, and of several such layers only the first is.

use forebay_checkpoint::Checkpoint;
use forebay_planner::graph::{Graph, Input, View};

use crate::block::Layer;
use crate::context::{Context, NormSpec};
use crate::error::ModelError;
use crate::model::{Model, Rows, build_layers};
use crate::projection::Linear;

/// A model and its MTP head, as two graphs for one plan.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct MtpGraphs {
    /// Gives the bits of the model's own graph, and exports the hidden state of every row.
    pub target: Graph,
    /// Takes such a state as its input. With each row of logits it exports a state of its own, for
    /// the next draft token.
    pub head: Graph,
}

/// Where a checkpoint has the head's tensors.
#[derive(Clone, Copy)]
pub(crate) struct MtpNames {
    /// What may precede the names of a module of its own, in which its layer is the first. Empty if
    /// all its tensors are those of a layer after the model's last.
    pub roots: &'static [&'static str],
    pub embedding_norm: &'static str,
    pub hidden_norm: &'static str,
    /// From the embedding and the hidden state, side by side.
    pub projection: &'static str,
    pub final_norm: &'static str,
}

impl MtpNames {
    /// DeepSeek's and GLM's.
    pub const LAST_LAYER: Self = Self {
        roots: &[],
        embedding_norm: "enorm",
        hidden_norm: "hnorm",
        projection: "eh_proj",
        final_norm: "shared_head.norm",
    };

    /// Qwen's.
    pub const MODULE: Self = Self {
        roots: &["mtp.", "model.mtp."],
        embedding_norm: "pre_fc_norm_embedding",
        hidden_norm: "pre_fc_norm_hidden",
        projection: "fc",
        final_norm: "norm",
    };

    /// Those of all families in GGUF.
    const GGUF: Self = Self {
        roots: &[],
        embedding_norm: "nextn.enorm",
        hidden_norm: "nextn.hnorm",
        projection: "nextn.eh_proj",
        final_norm: "nextn.shared_head_norm",
    };
}

/// The head that a family's checkpoints may have.
pub(crate) struct Mtp {
    /// In safetensors.
    names: MtpNames,
    layer: Layer,
}

/// The head's place in one checkpoint.
#[derive(Clone, Copy)]
struct Place {
    names: MtpNames,
    /// `None` for the model's own.
    root: Option<&'static str>,
    layer: usize,
}

impl Place {
    /// Makes names relative to the head's tensors that belong to none of its blocks.
    fn enter(self, cx: &mut Context) {
        match self.root {
            Some(root) => cx.enter_module(root),
            None => cx.enter_layer(self.layer),
        }
    }
}

impl Model {
    /// For a family whose checkpoints may have an MTP head with the blocks of `layer`.
    pub fn with_mtp(self, names: MtpNames, layer: Layer) -> Self {
        Self { mtp: Some(Mtp { names, layer }), ..self }
    }

    pub fn has_mtp_head(&self, checkpoint: &Checkpoint) -> bool {
        self.find_mtp(checkpoint).is_some()
    }

    /// `None` if the checkpoint has no head.
    pub fn into_mtp_graphs(
        mut self,
        checkpoint: &Checkpoint,
    ) -> Result<Option<MtpGraphs>, ModelError> {
        let (Some(place), Some(mtp)) = (self.find_mtp(checkpoint), self.mtp.take()) else {
            return Ok(None);
        };
        let head = self.head_graph(checkpoint, place, mtp.layer)?;
        Ok(Some(MtpGraphs { head, target: self.build(checkpoint, Rows::All)? }))
    }

    /// Fine-tunes and quantizers often drop the head and keep its setting, so only the tensors tell.
    fn find_mtp(&self, checkpoint: &Checkpoint) -> Option<Place> {
        let mut cx = Context::new(checkpoint, self.names, self.hidden_size);
        let names = cx.by_format(self.mtp.as_ref()?.names, MtpNames::GGUF);
        let last_layer = Place { names, root: None, layer: self.layers.len() };
        let modules = names.roots.iter().map(|&root| Place { names, root: Some(root), layer: 0 });
        names.roots.is_empty().then_some(last_layer).into_iter().chain(modules).find(|place| {
            place.enter(&mut cx);
            cx.tensors.has(&cx.weight_name(names.projection))
        })
    }

    fn head_graph(
        &self,
        checkpoint: &Checkpoint,
        place: Place,
        layer: Layer,
    ) -> Result<Graph, ModelError> {
        let mut cx = Context::new(checkpoint, self.names, self.hidden_size);
        cx.tensors.declare_global_scales(&mut cx.graph)?;
        let (embedded, table) = self.embedding.build(&mut cx)?;
        let hidden = cx.graph.input("hidden_state", self.hidden_size);

        place.enter(&mut cx);
        let mut streams = [join(&mut cx, place.names, self.head.norm, [embedded, hidden])?];
        build_layers(&mut cx, place.layer, &mut [layer], &mut streams, Rows::Outputs)?;
        let [state] = streams;

        place.enter(&mut cx);
        let norm = cx.norm(self.head.norm, place.names.final_norm, self.hidden_size)?;
        cx.enter_head();
        cx.graph.normalize(state, norm);
        cx.graph.export(state);
        let logits = self.head.project(&mut cx, Input::new(state), table)?;
        Ok(cx.graph.finish(logits))
    }
}

/// The layer's input: `projection([norm(embedded), norm(hidden)])`.
fn join(
    cx: &mut Context,
    names: MtpNames,
    spec: NormSpec,
    [embedded, hidden]: [View; 2],
) -> Result<View, ModelError> {
    for (values, name) in [(embedded, names.embedding_norm), (hidden, names.hidden_norm)] {
        let norm = cx.norm(spec, name, values.width)?;
        cx.graph.normalize(values, norm);
    }
    let both = cx.graph.side_by_side("joined", &[embedded, hidden]);
    let projection = Linear::new("hidden", both.width, cx.hidden_size);
    Ok(projection.declare(cx, names.projection)?.apply(&mut cx.graph, &mut Input::new(both)))
}
