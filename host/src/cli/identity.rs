//! The model's identity: a hash that ties prompt caches and batch results to one model.
//!
//! It is stored in those files. It covers the checkpoint's fingerprint and the encoded graph, so a
//! change to the order or the operands of a family's operations changes it too.

use std::fmt::Write;

use forebay_shared::program::Op;
use ring::digest::{Context, SHA256};

use crate::{Error, Model};

/// Equal for a copy of the checkpoint, and different for other weights or another config.
pub(super) fn identity(model: &Model) -> Result<String, Error> {
    let checkpoint = model.checkpoint().fingerprint(true)?;
    let graph = &model.description().graph;
    let ops: Vec<_> = graph.ops.iter().map(Op::encode).collect();
    Ok(short_hash(&[
        &checkpoint.headers.to_le_bytes(),
        &checkpoint.weights.unwrap_or_default().to_le_bytes(),
        bytemuck::cast_slice(&ops),
        bytemuck::cast_slice(&graph.constants),
    ]))
}

/// 16 hexadecimal digits.
pub(super) fn short_hash(parts: &[&[u8]]) -> String {
    let mut sum = Context::new(&SHA256);
    parts.iter().for_each(|part| sum.update(part));
    let mut digits = String::new();
    sum.finish().as_ref()[..8].iter().for_each(|byte| _ = write!(digits, "{byte:02x}"));
    digits
}
