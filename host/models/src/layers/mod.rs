//! Builds a decoder's graph: the embedding, each layer's two steps, and the head.

mod attention;
mod convolution;
mod delta_net;
mod experts;
mod feed_forward;
mod mla;
mod projection;

use forebay_checkpoint::Checkpoint;
use forebay_planner::graph::{Builder, Epilogue, Graph, Input, Norm, View, WeightId};
use projection::Projection;

pub(super) use self::delta_net::DeltaNet;
pub(super) use self::mla::Mla;
use super::ModelError;
use super::decoder::{Decoder, MAX_WIDTH, Mixer};
use super::tensors::Tensors;

/// A graph under construction.
struct Assembly<'a> {
    decoder: &'a Decoder,
    tensors: Tensors<'a>,
    graph: Builder,
    /// What precedes the names of the tensors at hand, such as `model.layers.3.`.
    prefix: String,
    /// The angles for layers without and with a window, once a layer has needed them.
    rope_tables: [Option<View>; 2],
    /// The next layer's experts, which this one has declared to guess at their choice.
    next_mixture: Option<experts::Mixture>,
}

/// A step up to its last product, which [`Assembly::add_sublayer`] fuses with the residual sum.
struct Sublayer {
    values: View,
    out: Projection,
}

pub(super) fn build(checkpoint: &Checkpoint, decoder: &Decoder) -> Result<Graph, ModelError> {
    let names = &decoder.names;
    let tensors = Tensors::new(checkpoint);
    let root = first_found(names.roots, |root| format!("{root}{}", names.embedding), &tensors);
    let head = first_found(names.heads, str::to_owned, &tensors);
    let (graph, prefix) = (Builder::default(), root.to_owned());
    let mut assembly =
        Assembly { decoder, tensors, graph, prefix, rope_tables: [None; 2], next_mixture: None };

    let (mut hidden, embedding, vocabulary) = assembly.embed()?;
    let layers = format!("{root}{}", names.layers);
    for (index, &mixer) in decoder.layers.iter().enumerate() {
        assembly.graph.scope(&format!("layer.{index}"));
        assembly.prefix = format!("{layers}{index}.");
        hidden = assembly.mixer_sublayer(hidden, mixer, index + 1 == decoder.layers.len())?;
        match &decoder.experts {
            Some(experts) if experts.layers[index] => {
                let next = (experts.layers.get(index + 1) == Some(&true))
                    .then(|| format!("{layers}{}.", index + 1));
                assembly.add_experts(hidden, experts, next)?;
            }
            _ => assembly.dense_sublayer(hidden)?,
        }
    }
    assembly.graph.scope("head");
    assembly.prefix = root.to_owned();
    let logits = assembly.head(hidden, head, embedding, vocabulary)?;

    assembly.tensors.refuse_unused(|name| {
        let index =
            name.strip_prefix(&layers).and_then(|rest| rest.split('.').next()?.parse().ok());
        index.is_some_and(|index: usize| index < decoder.layers.len())
            || name.strip_prefix(head) == Some(".bias")
            || matches!(name, "rope_freqs.weight" | "rope_factors_short.weight")
    })?;
    Ok(assembly.graph.finish(logits))
}

/// The first of `choices` that names a weight of the checkpoint, or else the very first.
fn first_found<'a>(
    choices: &[&'a str],
    name: impl Fn(&str) -> String,
    tensors: &Tensors,
) -> &'a str {
    let found = choices.iter().find(|choice| tensors.has(&format!("{}.weight", name(choice))));
    found.unwrap_or(&choices[0])
}

impl Assembly<'_> {
    /// The first hidden state, the embedding, and the size of the vocabulary.
    fn embed(&mut self) -> Result<(View, WeightId, u32), ModelError> {
        let Decoder { names, width, .. } = self.decoder;
        let name = self.name(names.embedding, "weight");
        let vocabulary = self.decoder.vocabulary.unwrap_or(self.tensors.rows(&name, MAX_WIDTH)?);
        let embedding = self.graph.weight(self.tensors.matrix(&name, vocabulary, *width)?);
        let hidden = self.graph.embed(embedding, self.decoder.embedding_scale);
        if self.decoder.attention.rope.is_none() {
            let name = self.name(names.positions, "weight");
            let table =
                self.graph.weight(self.tensors.matrix(&name, self.decoder.context, *width)?);
            self.graph.add_positions(hidden, table);
        }
        Ok((hidden, embedding, vocabulary))
    }

    fn mixer_sublayer(
        &mut self,
        hidden: View,
        mixer: Mixer,
        is_last: bool,
    ) -> Result<View, ModelError> {
        let Decoder { names, width, .. } = self.decoder;
        let input = Input::normalized(hidden, self.norm(names.mixer_norm, *width)?);
        let sublayer = match mixer {
            Mixer::Attention { scale, sliding_window } => {
                self.attention(input, scale, sliding_window)?
            }
            Mixer::Convolution { taps, bias } => self.convolution(input, taps, bias)?,
            Mixer::Mla(layer) => self.latent_attention(input, layer)?,
            Mixer::DeltaNet(layer) => self.gated_delta_net(input, layer)?,
        };
        self.add_sublayer(hidden, sublayer, names.mixer_post_norm)?;

        // Nothing after the last mixer is carried to later positions, so most of a prompt ends here.
        Ok(if is_last { self.graph.select_outputs(hidden) } else { hidden })
    }

    fn dense_sublayer(&mut self, hidden: View) -> Result<(), ModelError> {
        let Decoder { names, width, .. } = self.decoder;
        let input = Input::normalized(hidden, self.norm(names.feed_forward_norm, *width)?);
        let sublayer = self.feed_forward(input)?;
        self.add_sublayer(hidden, sublayer, names.feed_forward_post_norm)
    }

    fn add_sublayer(
        &mut self,
        hidden: View,
        sublayer: Sublayer,
        post_norm: &str,
    ) -> Result<(), ModelError> {
        let (mut input, scale) = (Input::new(sublayer.values), self.decoder.residual_scale);
        if self.decoder.norms.after_sublayers {
            let result = sublayer.out.apply(&mut self.graph, &mut input);
            let norm = self.norm(post_norm, result.width)?;
            self.graph.normalize(result, norm);
            self.graph.combine(hidden, Epilogue::ADD, result, scale);
        } else {
            sublayer.out.epilogue(&mut self.graph, &mut input, hidden, Epilogue::ADD, scale);
        }
        Ok(())
    }

    fn head(
        &mut self,
        hidden: View,
        name: &str,
        embedding: WeightId,
        vocabulary: u32,
    ) -> Result<View, ModelError> {
        let Decoder { names, width, tied, logit_scale, .. } = self.decoder;
        let mut input = Input::normalized(hidden, self.norm(names.final_norm, *width)?);
        let name = format!("{name}.weight");
        let weight = if tied.unwrap_or(!self.tensors.has(&name)) {
            embedding
        } else {
            self.graph.weight(self.tensors.matrix(&name, vocabulary, *width)?)
        };
        Ok(self.graph.linear("logits", &mut input, weight, *logit_scale))
    }

    fn norm(&mut self, name: &str, width: u32) -> Result<Norm, ModelError> {
        let norms = &self.decoder.norms;
        let weight = self.vector(&self.name(name, "weight"), &[width])?;
        let bias = norms.centered.then(|| self.vector(&self.name(name, "bias"), &[width]));
        let bias = bias.transpose()?.unwrap_or(WeightId::NONE);
        Ok(Norm { gain_offset: norms.weight_offset, ..Norm::layer(weight, bias, norms.epsilon) })
    }

    /// Declares a whole tensor as one row.
    fn vector(&mut self, full_name: &str, shape: &[u32]) -> Result<WeightId, ModelError> {
        Ok(self.graph.weight(self.tensors.floats(full_name, shape, 1)?))
    }

    /// What this checkpoint's format calls something that few families have.
    fn pick<T>(&self, in_safetensors: T, in_gguf: T) -> T {
        if self.tensors.is_gguf() { in_gguf } else { in_safetensors }
    }

    fn name(&self, name: &str, ending: &str) -> String {
        format!("{}{name}.{ending}", self.prefix)
    }
}
