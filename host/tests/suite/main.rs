//! Forebay as its users meet it: through the library's public items, and through the command.
//!
//! All modules share one binary, because linking is most of the cost of a test.

mod file_names;
mod fixture;
mod rewrite;
mod seeds;
mod simulator;

mod adapters;
mod attached;
mod boards;
mod checkpoints;
mod chips;
mod command_line;
mod corruption;
mod deepseek_v4;
mod described;
mod downloads;
mod drafts;
#[cfg(feature = "vulkan")]
mod engines;
mod experts;
mod families;
mod faults;
mod fp8;
mod gemma4;
mod gguf_keys;
mod kernels;
mod kv_type;
mod library;
mod machines;
mod mtp;
mod multimodal;
mod not_finite;
mod output_files;
mod own_graph;
mod page_size;
mod plans;
mod preference;
mod prefix_cache;
mod profile;
mod qwen4;
mod ranks;
mod released;
mod same_bits;
mod saved_elsewhere;
mod scale;
mod sparse;
mod strict;
mod structured;
mod survival;
mod talk;
mod training;
mod ulimits;
mod weight_types;
mod windows;
