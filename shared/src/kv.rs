//! The types of the KV cache, the size of a block in each, and the blocks of a sliding window.
//!
//! No record has a field for the type: the size of a cache's pages states it, so a program that
//! knows only F16 means F16.

use core::fmt;

use crate::image::OPERATIONS;
use crate::program::{Attention, OpKind, PageSetRecord};
use crate::weight::{KV_BLOCK_POSITIONS, kv_head_block_bytes};

/// The positions that a sequence with a sliding window can always roll back: more than a step's
/// draft tokens.
#[doc(hidden)]
pub const WINDOW_ROLLBACK: u32 = 64;

/// The most blocks that hold a sliding `window` and [`WINDOW_ROLLBACK`] positions before it. In a
/// window pool, so many consecutive blocks of a sequence lie in different pages.
#[doc(hidden)]
pub const fn window_blocks(window: u32) -> u32 {
    window.saturating_add(WINDOW_ROLLBACK - 2).div_ceil(KV_BLOCK_POSITIONS as u32) + 1
}

/// How the KV cache stores keys and values.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum KvType {
    /// Half-precision floats.
    #[default]
    F16,
    /// 8-bit levels, with an F16 scale for each 32 values of one head at one position: 53% of the
    /// bytes. It changes the logits a little.
    Q8_0,
}

impl KvType {
    /// Every type.
    pub const ALL: &[Self] = &[Self::F16, Self::Q8_0];

    /// The values that share a scale in [`Q8_0`](Self::Q8_0). A head's last group may be shorter.
    pub const GROUP: usize = 32;

    /// The name that `--kv-type` takes.
    pub const fn name(self) -> &'static str {
        match self {
            Self::F16 => "f16",
            Self::Q8_0 => "q8_0",
        }
    }

    /// Bytes that one KV head has in one block: its keys, its values and any scales.
    pub const fn head_block_bytes(self, head_dim: usize) -> usize {
        match self {
            Self::F16 => kv_head_block_bytes(head_dim),
            Self::Q8_0 => 2 * KV_BLOCK_POSITIONS * (head_dim + 2 * head_dim.div_ceil(Self::GROUP)),
        }
    }

    /// Whether it is [`Q8_0`](Self::Q8_0), in an image that has that. In any other the compiler
    /// drops all that this guards.
    #[doc(hidden)]
    #[inline(always)]
    pub const fn is_quantized(self) -> bool {
        OPERATIONS.contains(OpKind::KvQ8_0) && matches!(self, Self::Q8_0)
    }
}

impl fmt::Display for KvType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

impl Attention {
    /// The type of `cache`, its page set, if the pages have the size of one. Heads of two values
    /// have one size in both types, and are F16.
    pub fn kv_type(&self, cache: &PageSetRecord) -> Option<KvType> {
        let heads = self.key.width.checked_div(self.head_dim)? as usize;
        let has_size = |ty: KvType| {
            heads.checked_mul(ty.head_block_bytes(self.head_dim as usize))
                == Some(cache.page_bytes as usize)
        };
        if has_size(KvType::F16) {
            return Some(KvType::F16);
        }
        (KvType::Q8_0.is_quantized() && has_size(KvType::Q8_0)).then_some(KvType::Q8_0)
    }
}
