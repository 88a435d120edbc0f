//! The operations of n-gram embeddings: the lookup, its gate, and a dilated convolution.

use forebay_shared::program::{
    Convolve, DilatedConvolve, DotGate, Epilogue, Lookup, Rows, View, WeightId,
};

use super::Builder;
use crate::graph::{NgramTable, PageSetKind};

impl Builder {
    /// Each token's rows of `table`, one for each head, side by side and times `scale`.
    pub fn embed_ngrams(&mut self, table: NgramTable, scale: f32) -> View {
        let heads = table.hash.heads.len() as u32;
        let all = self.value("ngrams", Rows::STEP, heads * table.columns);
        for head in 0..heads {
            let kind = PageSetKind::Ngram { table: self.ngram_tables.len() as u32, head };
            let rows = self.page_set("ngram_rows", table.row_bytes() as u32, kind);
            let out = all.columns(head * table.columns, table.columns);
            self.push(Lookup {
                rows,
                type_code: table.ty as u32,
                out,
                merge: Epilogue::STORE,
                scale,
            });
        }
        self.ngram_tables.push(table);
        all
    }

    /// For each of `groups`, the sigmoid of the signed square root of its scaled dot product.
    pub fn dot_gate(&mut self, query: View, key: View, groups: u32) -> View {
        let out = self.value("gates", self.rows(query), groups);
        self.push(DotGate { query, key, out });
        out
    }

    /// As [`convolve`](Self::convolve), with taps that lie `dilation` positions apart.
    pub fn convolve_dilated(&mut self, values: View, taps: WeightId, dilation: u32) {
        let history = self.weights[taps.index()].columns.saturating_sub(values.width);
        let page_bytes = history.saturating_mul(4 * dilation);
        let state = self.page_set("convolution", page_bytes, PageSetKind::Recurrent);
        self.push(DilatedConvolve { convolve: Convolve { values, taps, state }, dilation });
    }
}
