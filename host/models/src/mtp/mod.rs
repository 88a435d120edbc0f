//! The multi-token-prediction (MTP) head: one more layer, which reads the model's last hidden state
//! at a position and the token that follows, and predicts the token after that.
//!
//! It is a graph of its own, with the model's embedding and LM head. Copies of those two that a
//! checkpoint keeps for it are not read, and of several such layers only the first is.

mod names;

use forebay_checkpoint::Checkpoint;
use forebay_planner::graph::{Epilogue, Graph, Input, Norm, View};

pub(crate) use self::names::MtpNames;
use self::names::Place;
use crate::block::{Connection, Layer};
use crate::context::{Context, NormSpec};
use crate::error::ModelError;
use crate::model::{Model, Rows, build_layers};
use crate::projection::Linear;
use crate::tensors::Tensors;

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

/// The head that a family's checkpoints may have.
pub(crate) struct Mtp {
    /// In safetensors.
    names: MtpNames,
    layer: Layer,
    streams: Option<MtpStreams>,
}

/// For a model whose residual streams lie side by side. Its hidden state is then all of them, as
/// they enter the last block of its last layer, which narrows them.
pub(crate) struct MtpStreams {
    pub count: u32,
    /// Whether the norm of the hidden state has a weight for each stream.
    pub has_norm_each: bool,
    /// What narrows the head's own streams.
    pub narrow: Box<dyn Connection>,
}

impl Model {
    /// For a family whose checkpoints may have an MTP head with the blocks of `layer`.
    pub fn with_mtp(self, names: MtpNames, layer: Layer) -> Self {
        Self { mtp: Some(Mtp { names, layer, streams: None }), ..self }
    }

    /// The same for a family with several residual streams.
    pub fn with_wide_mtp(self, names: MtpNames, layer: Layer, streams: MtpStreams) -> Self {
        Self { mtp: Some(Mtp { names, layer, streams: Some(streams) }), ..self }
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
        let rows = if mtp.streams.is_some() { Rows::AllStreams } else { Rows::All };
        let head = self.head_graph(checkpoint, place, mtp)?;
        Ok(Some(MtpGraphs { head, target: self.build(checkpoint, rows)? }))
    }

    /// Fine-tunes and quantizers often drop the head and keep its setting, so only the tensors tell.
    fn find_mtp(&self, checkpoint: &Checkpoint) -> Option<Place> {
        let mut cx = Context::new(checkpoint, self.names, self.hidden_size);
        let names = cx.by_format(self.mtp.as_ref()?.names, MtpNames::GGUF);
        let last_layer = Place { names, root: None, layer: self.layers.len() };
        let modules = names.roots.iter().map(|&root| Place { names, root: Some(root), layer: 0 });
        names.roots.is_empty().then_some(last_layer).into_iter().chain(modules).find(|place| {
            place.enter(&mut cx);
            cx.tensors.has(&cx.weight_name(names.projections[0]))
        })
    }

    fn head_graph(
        &self,
        checkpoint: &Checkpoint,
        place: Place,
        Mtp { layer, streams, .. }: Mtp,
    ) -> Result<Graph, ModelError> {
        let mut cx = Context::new(checkpoint, self.names, self.hidden_size);
        cx.tensors.declare_global_scales(&mut cx.graph)?;
        let (embedded, table) = self.embedding.build(&mut cx)?;
        let count = streams.as_ref().map_or(1, |streams| streams.count);
        let hidden = cx.graph.input("hidden_state", count * self.hidden_size);

        place.enter(&mut cx);
        let names = place.names;
        let norms = if streams.as_ref().is_some_and(|it| it.has_norm_each) { count } else { 1 };
        normalize(&mut cx, self.head.norm, names.embedding_norm, embedded, 1)?;
        normalize(&mut cx, self.head.norm, names.hidden_norm, hidden, norms)?;
        let mut state = [join(&mut cx, names, embedded, hidden)?];
        build_layers(&mut cx, place.layer, &mut [layer], &mut state, Rows::Outputs)?;

        place.enter(&mut cx);
        cx.graph.scope("head");
        let norm = match self.names.final_norm {
            "" => Norm::NONE,
            _ => cx.norm(self.head.norm, names.final_norm, self.hidden_size)?,
        };
        let input = if let Some(mut streams) = streams {
            Input::normalized(streams.narrow.read(&mut cx, &state)?.values(), norm)
        } else {
            cx.graph.normalize(state[0], norm);
            Input::new(state[0])
        };
        cx.graph.export(state[0]);
        let logits = self.head.project(&mut cx, input, table)?;
        Ok(cx.graph.finish(logits))
    }
}

/// RMSNorm of each stream, in place. The weight of `module` has `parts`: one for all, or one for each.
fn normalize(
    cx: &mut Context,
    spec: NormSpec,
    module: &str,
    values: View,
    parts: u32,
) -> Result<(), ModelError> {
    let size = cx.hidden_size;
    let width = values.width / parts;
    let whole = cx.tensors.floats(&cx.weight_name(module), &[parts * size], 1)?;
    for part in 0..parts {
        let weight = match parts {
            1 => whole.clone(),
            _ => Tensors::vector_part(&whole, &part.to_string(), part * size, size),
        };
        let norm = Norm::rms(cx.graph.weight(weight), spec.epsilon);
        let norm = Norm { gain_offset: spec.weight_offset, ..norm };
        cx.graph.normalize(values.columns(part * width, width), norm);
    }
    Ok(())
}

/// The layer's input: for each stream of `hidden`, a projection of it and of the embedding.
fn join(
    cx: &mut Context,
    names: MtpNames,
    embedded: View,
    hidden: View,
) -> Result<View, ModelError> {
    let size = cx.hidden_size;
    let streams = (0..hidden.width / size).map(|stream| hidden.columns(stream * size, size));
    let joined: Vec<_> = if let [of_embedding, of_hidden] = names.projections {
        let of_embedding = Linear::new("embedded", size, size).declare(cx, of_embedding)?;
        let of_hidden = Linear::new("hidden", size, size).declare(cx, of_hidden)?;
        let embedded = of_embedding.apply(&mut cx.graph, &mut Input::new(embedded));
        let sum = |stream| {
            let sum = of_hidden.apply(&mut cx.graph, &mut Input::new(stream));
            cx.graph.combine(sum, Epilogue::ADD, embedded, 1.0);
            sum
        };
        streams.map(sum).collect()
    } else {
        let of_both = Linear::new("hidden", 2 * size, size).declare(cx, names.projections[0])?;
        let project = |stream| {
            let both = cx.graph.side_by_side("joined", &[embedded, stream]);
            of_both.apply(&mut cx.graph, &mut Input::new(both))
        };
        streams.map(project).collect()
    };
    Ok(if let [only] = joined[..] { only } else { cx.graph.side_by_side("streams", &joined) })
}
