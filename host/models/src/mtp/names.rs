//! Where each publisher, and GGUF, keeps the tensors of an MTP head.

use crate::context::Context;

#[derive(Clone, Copy)]
pub(crate) struct MtpNames {
    /// What may precede the names of a module of its own, in which its layer is the first. Empty if
    /// its layer follows the model's last.
    pub roots: &'static [&'static str],
    /// What precedes the layer's index in such a module.
    pub layers: &'static str,
    /// Whether the names below are those of the layer, and not of the module.
    pub are_in_layer: bool,
    pub embedding_norm: &'static str,
    pub hidden_norm: &'static str,
    /// One of the embedding and the hidden state side by side, or one of each, to be added.
    pub projections: &'static [&'static str],
    pub final_norm: &'static str,
}

impl MtpNames {
    /// DeepSeek-V3's and GLM's.
    pub const LAST_LAYER: Self = Self {
        roots: &[],
        layers: "",
        are_in_layer: true,
        embedding_norm: "enorm",
        hidden_norm: "hnorm",
        projections: &["eh_proj"],
        final_norm: "shared_head.norm",
    };

    /// Qwen's.
    pub const MODULE: Self = Self {
        roots: &["mtp.", "model.mtp."],
        layers: "layers.",
        are_in_layer: false,
        embedding_norm: "pre_fc_norm_embedding",
        hidden_norm: "pre_fc_norm_hidden",
        projections: &["fc"],
        final_norm: "norm",
    };

    /// Those of all families in GGUF.
    pub(super) const GGUF: Self = Self {
        embedding_norm: "nextn.enorm",
        hidden_norm: "nextn.hnorm",
        projections: &["nextn.eh_proj"],
        final_norm: "nextn.shared_head_norm",
        ..Self::LAST_LAYER
    };
}

/// The head's place in one checkpoint.
#[derive(Clone, Copy)]
pub(super) struct Place {
    pub names: MtpNames,
    /// `None` for the model's own.
    pub root: Option<&'static str>,
    pub layer: usize,
}

impl Place {
    /// Makes names relative to the head's tensors that belong to none of its blocks.
    pub fn enter(self, cx: &mut Context) {
        if let Some(root) = self.root {
            cx.enter_module(root);
            cx.names.layers = self.names.layers;
        }
        if self.names.are_in_layer {
            cx.enter_layer(self.layer);
        }
    }
}
