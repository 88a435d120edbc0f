//! The parts that families share. Each holds all the settings of its one use in one layer.

mod attention;
mod delta_net;
mod ffn;
mod indexer;
mod mla;
mod moe;
mod short_conv;

pub(crate) use attention::{Attention, QkNorm};
pub(crate) use delta_net::GatedDeltaNet;
pub(crate) use ffn::{Ffn, Gate};
pub(crate) use indexer::Indexer;
pub(crate) use mla::Mla;
pub(crate) use moe::{EXPERT_COUNT, Moe, SharedExpert, declare_experts};
pub(crate) use short_conv::ShortConv;
