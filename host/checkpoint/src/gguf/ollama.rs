//! Tells Gemma 3 as Ollama's converter writes it from llama.cpp's, whose architecture has the same
//! name. Ollama leaves to its own code much that llama.cpp's files state.

use super::GgufMetadata;

/// Keys that only Ollama writes. No one of them is in all of its files.
const OWN_KEYS: [&str; 6] = [
    "gemma3.mm.tokens_per_image",
    "gemma3.vision.block_count",
    "gemma3.rope.global.freq_base",
    "gemma3.rope.local.freq_base",
    "tokenizer.ggml.add_padding_token",
    "tokenizer.ggml.add_unknown_token",
];

/// llama.cpp loads no file without it.
const EPSILON: &str = "gemma3.attention.layer_norm_rms_epsilon";

impl GgufMetadata {
    /// Whether this is a Gemma 3 from Ollama, whose absent keys have Ollama's defaults.
    pub fn is_ollama_gemma3(&self) -> bool {
        self.string("general.architecture") == Some("gemma3")
            && (self.keys().any(|key| OWN_KEYS.contains(&key)) || self.float(EPSILON).is_none())
    }
}
