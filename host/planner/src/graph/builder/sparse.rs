//! The operations of sparse attention: the indexer's top-k, and attention over some entries of one
//! or more caches.

use bytemuck::Zeroable;
use forebay_shared::program::{
    Concatenate, IndexTopK, PageSetId, Ratio, Rows, SparseAttention, View, WeightId,
};

use super::Builder;
use crate::graph::ir::PageSetKind;

/// The entries of a cache that a row attends to.
#[derive(Clone, Copy, Debug)]
pub enum Entries {
    /// All that are complete.
    All,
    /// The last so many, its own included. The cache must have an entry for each position.
    Window(u32),
    /// Those that an indexer chose, and those of the incomplete last group.
    Chosen {
        /// From [`Builder::index_top_k`], whose ratio is this cache's times `group`.
        indices: View,
        /// The consecutive entries that an index stands for.
        group: u32,
    },
}

/// One cache of a sparse attention.
#[derive(Clone, Copy, Debug)]
pub struct SparseSource {
    /// The key heads. Only the last row of every `ratio` positions is cached.
    pub key: View,
    /// The value heads. Without them, a value is the start of its key.
    pub value: Option<View>,
    /// The positions that share an entry.
    pub ratio: u32,
    /// Those that a row attends to.
    pub entries: Entries,
}

/// The settings of one sparse attention. Head counts follow from the widths of its operands.
#[derive(Clone, Copy, Debug)]
pub struct SparseSpec {
    /// Values in a query or key head.
    pub key_dim: u32,
    /// Values in a value head.
    pub value_dim: u32,
    /// Multiplies the scores.
    pub scale: f32,
    /// Attention sinks: a score for each query head that joins its softmax.
    pub sinks: Option<WeightId>,
}

impl Builder {
    /// Each row's `top_k` entries of a cache of its own, which holds the last `key` of every `ratio`
    /// positions. An entry scores the sum over the heads of `weight * relu(query . key)`.
    pub fn index_top_k(
        &mut self,
        query: View,
        head_weights: Option<View>,
        key: View,
        top_k: u32,
        ratio: u32,
    ) -> View {
        let cache = self.entry_cache("index_keys", key.width, ratio, None);
        let out = self.value("top_k", Rows::STEP, top_k);
        // As many scores at a time as the heap has entries, so that neither dwarfs the other.
        let scores = top_k.max(64).next_multiple_of(IndexTopK::PANEL as u32);
        let candidates = self.value("candidates", Rows::STEP, 2 * top_k + scores);
        let head_weights = head_weights.unwrap_or(View::zeroed());
        self.push(IndexTopK { query, head_weights, key, out, candidates, cache, ratio });
        out
    }

    /// Grouped-query attention with one softmax over all `sources`, which have as many KV heads.
    pub fn sparse_attention(
        &mut self,
        query: View,
        sources: &[SparseSource],
        spec: SparseSpec,
    ) -> View {
        let SparseSpec { key_dim, value_dim, scale, sinks } = spec;
        let heads = |view: View| view.width.checked_div(key_dim).unwrap_or(0);
        let entry = |source: &SparseSource| match source.value {
            Some(value) => self.concatenate("entry", [source.key, value], heads(source.key)),
            None => source.key,
        };
        let entries: Vec<_> = sources.iter().map(entry).collect();
        let out = self.value("attention", Rows::STEP, heads(query).saturating_mul(value_dim));
        let softmax = self.value("softmax", Rows::STEP, heads(query).saturating_mul(2));
        for (index, (source, entry)) in sources.iter().zip(entries).enumerate() {
            let (window, chosen, group) = match source.entries {
                Entries::All => (None, View::zeroed(), 1),
                Entries::Window(window) => (Some(window), View::zeroed(), 1),
                Entries::Chosen { indices, group } => (None, indices, group),
            };
            let cache = self.entry_cache("entries", entry.width, source.ratio, window);
            self.push(SparseAttention {
                query,
                entry,
                chosen,
                out,
                softmax,
                cache,
                kv_heads: heads(source.key),
                ratio: source.ratio,
                group,
                window: window.unwrap_or(0),
                scale,
                sinks: sinks.filter(|_| index == 0).unwrap_or(WeightId::NONE),
                resumes: (index > 0).into(),
                finishes: (index + 1 == sources.len()).into(),
            });
        }
        out
    }

    /// Takes both as so many equal groups. Gives each group of the first, then that of the second.
    pub fn concatenate(&mut self, name: &str, [first, second]: [View; 2], groups: u32) -> View {
        let out = self.value(name, self.rows(first), first.width + second.width);
        self.push(Concatenate { first, second, out, groups });
        out
    }

    fn entry_cache(
        &mut self,
        name: &str,
        width: u32,
        ratio: u32,
        sliding_window: Option<u32>,
    ) -> PageSetId {
        let page_bytes = Ratio(ratio.max(1)).block_bytes(width as usize) as u32;
        self.page_set(name, page_bytes, PageSetKind::KvCache { sliding_window })
    }
}
