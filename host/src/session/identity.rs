//! The model's identity: a hash that ties prompt caches, prefix caches and batch results to one model.
//!
//! It is stored in those files. It covers the checkpoint's fingerprint and the encoded graph, so a
//! change to the order or the operands of a family's operations changes it too.

use std::fmt::{self, Write};

use forebay_planner::graph::NgramHash;
use forebay_shared::program::Op;
use ring::digest::{Context, SHA256};

use crate::{Error, Model};

/// Equal for a copy of the checkpoint, and different for other weights or another config.
pub(crate) fn identity(model: &Model) -> Result<String, Error> {
    let checkpoint = model.checkpoint().fingerprint(true)?;
    let graph = &model.description().graph;
    let ops: Vec<_> = graph.ops.iter().map(Op::encode).collect();
    let mut hash = ShortHash::new();
    for part in [
        &checkpoint.headers.to_le_bytes(),
        &checkpoint.weights.unwrap_or_default().to_le_bytes(),
        bytemuck::cast_slice(&ops),
        bytemuck::cast_slice(&graph.constants),
    ] {
        hash.0.update(part);
    }
    for NgramHash { multipliers, boundary, heads } in graph.ngram_tables.iter().map(|it| &it.hash) {
        let heads = heads.iter().flat_map(|head| [head.order as u64, head.first_row, head.rows]);
        let words = multipliers.iter().copied().chain([u64::from(*boundary)]).chain(heads);
        words.for_each(|word| hash.0.update(&word.to_le_bytes()));
    }
    Ok(hash.finish())
}

/// The start of the SHA-256 of the text that is written to it.
pub(crate) struct ShortHash(Context);

impl ShortHash {
    pub fn new() -> Self {
        Self(Context::new(&SHA256))
    }

    /// 16 hexadecimal digits.
    pub fn finish(self) -> String {
        let mut digits = String::new();
        self.0.finish().as_ref()[..8].iter().for_each(|byte| _ = write!(digits, "{byte:02x}"));
        digits
    }
}

impl Write for ShortHash {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        self.0.update(text.as_bytes());
        Ok(())
    }
}
