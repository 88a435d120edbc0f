//! Hashed n-gram embedding tables: each token looks up one row for each head, by a hash of itself
//! and the tokens before it.
//!
//! Such a table has tens of gigabytes, of which a token needs a few kilobytes. So it is never cut
//! into pages or placed in memory: each step reads its rows from the checkpoint.

use forebay_shared::weight::WeightType;

use super::ir::Location;

/// An embedding table whose rows n-grams pick.
#[derive(Clone, Debug)]
pub struct NgramTable {
    /// What plans call it.
    pub name: String,
    /// A type without separate scales.
    pub ty: WeightType,
    /// Weights in a row.
    pub columns: u32,
    /// Its rows, in order. They cover those of every head.
    pub shards: Vec<TableShard>,
    /// What picks them.
    pub hash: NgramHash,
}

/// A run of a table's rows that lie together in a file.
#[derive(Clone, Debug)]
pub struct TableShard {
    /// Their numbers in the table.
    pub rows: std::ops::Range<u64>,
    /// The first of them.
    pub data: Location,
}

/// A head's row is `first_row + (t[0] * m[0] ^ t[1] * m[1] ^ ...) % rows`, over as many tokens as
/// its order, the latest first.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct NgramHash {
    /// `m`: as many as the highest order.
    pub multipliers: Vec<u64>,
    /// The token that ends a document. It stands for all that precedes it, or the sequence.
    pub boundary: u32,
    /// A token's embedding is their rows, side by side.
    pub heads: Vec<NgramHead>,
}

/// One hash function, with rows of its own.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct NgramHead {
    /// The tokens that it hashes.
    pub order: usize,
    /// Where its rows start in the table.
    pub first_row: u64,
    /// At least 1.
    pub rows: u64,
}

impl NgramHash {
    /// The row that `head` picks for `token`. `earlier` ends with the tokens before it.
    pub fn row(&self, head: usize, earlier: &[u32], token: u32) -> u64 {
        let NgramHead { order, first_row, rows } = self.heads[head];
        let in_document = earlier.iter().rev().copied().take_while(|&it| it != self.boundary);
        let tokens = [token].into_iter().chain(in_document).chain(std::iter::repeat(self.boundary));
        let terms = self.multipliers[..order].iter().zip(tokens);
        let hash = terms.fold(0, |hash, (factor, token)| hash ^ factor.wrapping_mul(token.into()));
        first_row + hash % rows
    }
}

impl NgramTable {
    /// Bytes of one row.
    pub fn row_bytes(&self) -> u64 {
        self.ty.lookup_row_bytes(self.columns as usize).unwrap_or(0) as u64
    }

    /// Bytes of all its rows.
    pub fn bytes(&self) -> u64 {
        self.shards.last().map_or(0, |shard| shard.rows.end * self.row_bytes())
    }

    /// Where a row of one of its heads lies.
    pub fn locate(&self, row: u64) -> Location {
        let shard = &self.shards[self.shards.partition_point(|shard| shard.rows.end <= row)];
        let offset = shard.data.offset + (row - shard.rows.start) * self.row_bytes();
        Location { offset, ..shard.data }
    }

    /// The same table in a plan whose files of this checkpoint start at number `first_file`.
    pub(crate) fn among_files(&self, first_file: u32) -> Self {
        let mut table = self.clone();
        table.shards.iter_mut().for_each(|shard| shard.data.file += first_file as usize);
        table
    }
}
