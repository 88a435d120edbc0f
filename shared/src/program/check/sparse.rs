//! The checks of sparse attention and its indexer.

use super::*;

impl<T: Tables> Checker<'_, T> {
    pub(super) fn index_top_k(&mut self, op: &IndexTopK) -> Result<(), OpError> {
        let queries = self.read(op.query)?;
        let key_dim = self.read(op.key)?;
        let top_k = self.write(op.out)?;
        let candidates = self.write(op.candidates)?;
        divides(key_dim, queries)?;
        let heads = queries / key_dim;
        shape(op.head_weights.width == 0 || self.read(op.head_weights)? == heads)?;
        divides(op.ratio as usize, KV_BLOCK_POSITIONS)?;
        shape(candidates > 2 * top_k)?;
        divides(IndexTopK::PANEL, candidates - 2 * top_k)?;
        self.page_set(op.cache, Ratio(op.ratio).block_bytes(key_dim))?;
        // A query with its dot products, a panel of keys, and a block on its way into that.
        let scoring = 4 * (queries + heads) + 4 * IndexTopK::PANEL * (heads + 1 + key_dim);
        self.scratch(scoring.max(4 * (candidates + top_k)));
        self.step_rows()
    }

    pub(super) fn sparse_attention(&mut self, op: &SparseAttention) -> Result<(), OpError> {
        let queries = self.read(op.query)?;
        let width = self.read(op.entry)?;
        let values = self.write(op.out)?;
        divides(2, self.write(op.softmax)?)?;
        let heads = op.heads() as usize;
        divides(heads, queries)?;
        divides(heads, values)?;
        divides(op.kv_heads as usize, heads)?;
        divides(op.kv_heads as usize, width)?;
        let key_dim = queries / heads;
        let value_dim = values / heads;
        let entry_dim = width / op.kv_heads as usize;
        shape(entry_dim == key_dim + value_dim || (entry_dim == key_dim && value_dim <= key_dim))?;

        known(op.resumes <= 1 && op.finishes <= 1)?;
        shape([op.ratio, op.group].iter().all(|count| (1..=MAX_WIDTH).contains(count)))?;
        shape(op.window == 0 || (op.ratio == 1 && op.chosen.width == 0))?;
        if op.chosen.width > 0 {
            let top_k = self.read(op.chosen)?;
            self.scratch(4 * top_k);
        }
        if let Some(sinks) = op.sinks.get() {
            let (ty, rows, columns) = self.matrix(sinks)?;
            known(ty.is_float())?;
            shape(op.resumes == 0 && rows == 1 && columns == heads)?;
        }
        self.page_set(op.cache, Ratio(op.ratio).block_bytes(width))?;
        let gathered = 2 * SparseAttention::GATHERED * entry_dim;
        let folding = gathered + 2 * LatentAttention::head_bytes(key_dim.max(value_dim));
        self.scratch(folding.max(6 * width));
        self.step_rows()
    }

    pub(super) fn concatenate(&mut self, op: &Concatenate) -> Result<(), OpError> {
        let first = self.read(op.first)?;
        let second = self.read(op.second)?;
        shape(self.write(op.out)? == first + second)?;
        divides(op.groups as usize, first)?;
        divides(op.groups as usize, second)?;
        self.scratch(4 * (first + second) / op.groups as usize);
        Ok(())
    }
}
