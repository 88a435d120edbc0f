//! A graph under construction, with the checkpoint whose tensors it takes.

use std::rc::Rc;

use forebay_checkpoint::Checkpoint;
use forebay_planner::graph::{Builder, Norm, View, Weight, WeightId};

use crate::error::ModelError;
use crate::names::Names;
use crate::rope::Rope;
use crate::tensors::Tensors;

/// A kind of normalisation, without its weights.
#[derive(Clone, Copy)]
pub(crate) struct NormSpec {
    pub epsilon: f32,
    /// LayerNorm with a bias, and not RMSNorm.
    pub is_layer_norm: bool,
    /// Added to the stored norm weight: 1 for the zero-centred RMSNorm of Gemma and Qwen3-Next.
    pub weight_offset: f32,
}

impl NormSpec {
    /// RMSNorm.
    pub const fn rms(epsilon: f32) -> Self {
        Self { epsilon, is_layer_norm: false, weight_offset: 0.0 }
    }
}

/// What every block builds with. Tensor names are relative to the layer at hand.
pub(crate) struct Context<'a> {
    pub graph: Builder,
    pub tensors: Tensors<'a>,
    pub names: Names,
    pub hidden_size: u32,
    /// The positions that the latest indexer chose, which later layers may share.
    pub last_top_k: Option<View>,
    /// What precedes all names but the LM head's, such as `model.`.
    root: &'static str,
    /// `None` for the embedding and the final norm.
    layer: Option<usize>,
    rope_tables: Vec<(Rc<Rope>, View)>,
}

impl<'a> Context<'a> {
    pub fn new(checkpoint: &'a Checkpoint, mut names: Names, hidden_size: u32) -> Self {
        let tensors = Tensors::new(checkpoint);
        let root_of = |embedding: &str| {
            names.roots.iter().find(|root| tensors.has(&format!("{root}{embedding}.weight")))
        };
        if root_of(names.embedding).is_none() {
            let other = names.other_embedding.filter(|other| root_of(other).is_some());
            names.embedding = other.unwrap_or(names.embedding);
        }
        let root = root_of(names.embedding).unwrap_or(&names.roots[0]);
        // transformers saves Kimi K2.5's layers under the name of its vision encoder's.
        let has_layers =
            |layers| tensors.has(&format!("{root}{layers}0.{}.weight", names.mixer_norm));
        let layers = [names.layers, "blocks."].into_iter().find(|&layers| has_layers(layers));
        let names = Names { layers: layers.unwrap_or(names.layers), ..names };
        Self {
            graph: Builder::default(),
            tensors,
            names,
            hidden_size,
            last_top_k: None,
            root,
            layer: None,
            rope_tables: Vec::new(),
        }
    }

    pub fn enter_layer(&mut self, layer: usize) {
        self.graph.scope(&format!("layer.{layer}"));
        self.layer = Some(layer);
    }

    /// Leaves the language model for a module beside it, whose names start with `root`.
    pub fn enter_module(&mut self, root: &'static str) {
        self.root = root;
        self.layer = None;
    }

    pub fn enter_head(&mut self) {
        self.graph.scope("head");
        self.layer = None;
    }

    /// Runs `build` with the next layer's tensors. Its operations still belong to this layer.
    pub fn with_next_layer<T>(&mut self, build: impl FnOnce(&mut Self) -> T) -> T {
        let own = self.layer;
        self.layer = own.map(|layer| layer + 1);
        let built = build(self);
        self.layer = own;
        built
    }

    /// Runs `build` with the tensors that belong to no layer.
    pub fn outside_layers<T>(&mut self, build: impl FnOnce(&mut Self) -> T) -> T {
        let own = self.layer.take();
        let built = build(self);
        self.layer = own;
        built
    }

    /// What precedes a layer's index in the names of its tensors, such as `model.layers.`.
    pub fn layers_prefix(&self) -> String {
        format!("{}{}", self.root, self.names.layers)
    }

    /// The checkpoint's name for the tensor `name` of the layer at hand.
    pub fn full_name(&self, name: &str) -> String {
        match self.layer {
            Some(layer) => format!("{}{}{layer}.{name}", self.root, self.names.layers),
            None => format!("{}{name}", self.root),
        }
    }

    /// The full name of `module`'s weight.
    pub fn weight_name(&self, module: &str) -> String {
        self.full_name(module) + ".weight"
    }

    /// Picks by the checkpoint's format, for a name that is not in [`Names`].
    pub fn by_format<T>(&self, in_safetensors: T, in_gguf: T) -> T {
        if self.tensors.is_gguf() { in_gguf } else { in_safetensors }
    }

    /// The first of `names` whose tensor the layer at hand has, with `ending`. Without one, the first.
    pub fn first_present<'n>(&self, names: &[&'n str], ending: &str) -> &'n str {
        let is_present = |name: &&&str| self.tensors.has(&(self.full_name(name) + ending));
        names.iter().find(is_present).unwrap_or(&names[0])
    }

    /// Declares a matrix of any weight type.
    pub fn matrix(
        &mut self,
        full_name: &str,
        rows: u32,
        columns: u32,
    ) -> Result<WeightId, ModelError> {
        Ok(self.graph.weight(self.tensors.matrix(full_name, rows, columns)?))
    }

    /// Declares a whole floating-point tensor as one row.
    pub fn vector(&mut self, full_name: &str, shape: &[u32]) -> Result<WeightId, ModelError> {
        Ok(self.graph.weight(self.tensors.floats(full_name, shape, 1)?))
    }

    /// Declares the weights of the norm `module`, which normalises groups of `size` values.
    pub fn norm(&mut self, spec: NormSpec, module: &str, size: u32) -> Result<Norm, ModelError> {
        let weight = self.vector(&self.weight_name(module), &[size])?;
        let bias = match spec.is_layer_norm {
            true => self.vector(&(self.full_name(module) + ".bias"), &[size])?,
            false => WeightId::NONE,
        };
        Ok(Norm { gain_offset: spec.weight_offset, ..Norm::layer(weight, bias, spec.epsilon) })
    }

    /// The bias of `module`, if the config has `stated` one or a GGUF file holds one.
    pub fn bias(
        &mut self,
        module: &str,
        size: u32,
        stated: bool,
    ) -> Result<Option<Weight>, ModelError> {
        let name = self.full_name(module) + ".bias";
        let is_wanted = stated || self.tensors.gguf_has(&name);
        is_wanted.then(|| self.tensors.floats(&name, &[size], 1)).transpose()
    }

    /// The cosines and sines of `rope`. Layers that hold the same `Rc` share one table.
    pub fn rope_table(&mut self, rope: &Rc<Rope>) -> Result<View, ModelError> {
        if let Some(&(_, table)) = self.rope_tables.iter().find(|(of, _)| Rc::ptr_eq(of, rope)) {
            return Ok(table);
        }
        let frequencies: Vec<f32> = rope.frequencies.iter().map(|&f| f as f32).collect();
        let name = rope.divisors.map(|name| format!("{name}.weight"));
        let name = name.filter(|name| self.tensors.has(name));
        let divisors = name.map(|name| self.vector(&name, &[frequencies.len() as u32]));
        let scale = rope.attention_factor as f32;
        let table = self.graph.rope_table(&frequencies, divisors.transpose()?, scale);
        self.rope_tables.push((rope.clone(), table));
        Ok(table)
    }

    /// The cosines and sines of `rope` at the first position of each token's group of `ratio`. Each
    /// call makes a new table, and applies no divisors.
    pub fn group_rope_table(&mut self, rope: &Rope, ratio: u32) -> View {
        let frequencies: Vec<f32> = rope.frequencies.iter().map(|&f| f as f32).collect();
        self.graph.group_rope_table(&frequencies, rope.attention_factor as f32, ratio)
    }
}
