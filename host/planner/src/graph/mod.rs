//! The compute graph: what a model or a training step computes, with no placement.
//!
//! A graph is a straight list of the firmware's own operations over numbered values. It knows
//! weights as runs of bytes in files, and nothing of file formats or model families.

mod builder;
mod ir;
mod kv_type;
mod ngram_table;
mod preference;

pub use builder::{
    AttentionSpec, Builder, DeltaNetSpec, Entries, ExpertActivations, ExpertProjection,
    ExpertStacks, HyperGateSpec, Input, PoolGates, SparseSource, SparseSpec,
};
pub use forebay_shared::program::{Epilogue, Function, Norm, View, WeightId};
pub use ir::{
    Graph, Location, LookupKey, PageSet, PageSetKind, RECURRENT_SNAPSHOTS, Stored, Value, Weight,
};
pub use kv_type::KvTypeError;
pub use ngram_table::{NgramHash, NgramHead, NgramTable, TableShard};
pub use preference::Preference;
