//! The operations on a compressed KV cache, which has an entry for each group of positions.

use forebay_shared::program::{Compress, GroupRopeTable, RopeTable, Rows, View, WeightId};

use super::Builder;
use crate::graph::ir::PageSetKind;

/// What weighs the positions of a group, through a softmax.
#[derive(Clone, Copy, Debug)]
pub struct PoolGates {
    /// A gate for each value.
    pub gates: View,
    /// One row: what is added to them at a group's first position, then at its second.
    pub position_bias: WeightId,
}

impl Builder {
    /// The mean of `values` over each group of `ratio` positions, in the group's last row. If groups
    /// overlap, it is over the first half of the previous group's rows and the second half of its
    /// own.
    pub fn compress(
        &mut self,
        values: View,
        gates: Option<PoolGates>,
        ratio: u32,
        overlaps: bool,
    ) -> View {
        let state_bytes = 4 * Compress::STATE_WORDS as u32 * values.width;
        let state = self.page_set("compressor", state_bytes, PageSetKind::Recurrent);
        let out = self.value("compressed", Rows::STEP, values.width >> u32::from(overlaps));
        let PoolGates { gates, position_bias } =
            gates.unwrap_or(PoolGates { gates: values, position_bias: WeightId::NONE });
        self.push(Compress { values, gates, out, position_bias, state, ratio });
        out
    }

    /// As [`rope_table`](Self::rope_table), for the first of each token's group of `ratio` positions.
    pub fn group_rope_table(&mut self, frequencies: &[f32], scale: f32, ratio: u32) -> View {
        let out = self.value("group_rope", Rows::STEP, 2 * frequencies.len() as u32);
        let first = self.constants.len() as u32;
        let table = RopeTable { frequencies: first, divisors: WeightId::NONE, scale, out };
        self.push(GroupRopeTable { table, ratio });
        self.constants.extend_from_slice(frequencies);
        out
    }
}
