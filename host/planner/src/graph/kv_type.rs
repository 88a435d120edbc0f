//! Gives a graph's KV caches another type.

use forebay_shared::kv::KvType;
use forebay_shared::program::Op;

use super::ir::Graph;

/// Why a graph's KV caches cannot have a type.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum KvTypeError {
    /// Its cache holds latents.
    #[error("the latents of its multi-head latent attention (MLA) are cached only in f16")]
    Latents,
    /// Its attention is sparse.
    #[error("the entries of its sparse attention are cached only in f16")]
    Sparse,
    /// A scale would take all that the levels save.
    #[error("heads of {0} values would take no fewer bytes than in f16")]
    TinyHeads(u32),
}

impl Graph {
    /// Stores every KV cache as `ty`, by sizing its pages. After an error the graph is of no use.
    pub fn set_kv_type(&mut self, ty: KvType) -> Result<(), KvTypeError> {
        for op in &self.ops {
            match op {
                Op::Attention(op) => {
                    let head_bytes = |ty: KvType| ty.head_block_bytes(op.head_dim as usize) as u32;
                    if ty != KvType::F16 && head_bytes(ty) >= head_bytes(KvType::F16) {
                        return Err(KvTypeError::TinyHeads(op.head_dim));
                    }
                    let heads = op.key.width.checked_div(op.head_dim).unwrap_or(0);
                    self.page_sets[op.cache.index()].page_bytes =
                        heads.saturating_mul(head_bytes(ty));
                }
                Op::LatentAttention(_) if ty != KvType::F16 => return Err(KvTypeError::Latents),
                Op::SparseAttention(_) if ty != KvType::F16 => return Err(KvTypeError::Sparse),
                _ => {}
            }
        }
        Ok(())
    }
}
