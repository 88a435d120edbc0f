//! Divides a count between chips.

use std::ops::Range;

use forebay_shared::device::MAX_CHIPS;

/// A run for each chip, in order and without a gap. Neighbours may have the same run.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct Partition(Vec<Range<u32>>);

impl Partition {
    /// Each item goes to one chip. With too few, some chips have none.
    pub fn disjoint(count: u32, chips: u32) -> Self {
        let edge = |chip: u32| (u64::from(count) * u64::from(chip) / u64::from(chips)) as u32;
        Self((0..chips).map(|chip| edge(chip)..edge(chip + 1)).collect())
    }

    /// Each chip has an item. With too few, neighbours repeat one.
    pub fn covering(count: u32, chips: u32) -> Self {
        let runs = Self::disjoint(count, chips).0.into_iter();
        Self(
            runs.map(|run| run.start..if count < chips { run.start + 1 } else { run.end })
                .collect(),
        )
    }

    /// Rows of a matrix, cut at multiples of `least`, and of the kernels' panels where that leaves
    /// the shares about even.
    pub fn rows(count: u32, least: u32, chips: u32) -> Self {
        let panel = [32, 16].into_iter().find(|panel| count >= 8 * panel * chips).unwrap_or(1);
        let unit = least.max(panel);
        let runs = Self::covering(count.div_ceil(unit), chips).times(unit).0.into_iter();
        Self(runs.map(|run| run.start..run.end.min(count)).collect())
    }

    /// The query heads and the KV heads. A chip has all the KV heads that its queries read.
    pub fn heads(queries: u32, keys: u32, chips: u32) -> [Self; 2] {
        let of_keys = Self::covering(keys, chips);
        let group = queries / keys;
        let of_queries = of_keys.0.chunk_by(PartialEq::eq).flat_map(|sharers| {
            let first = sharers[0].start * group;
            let count = sharers[0].len() as u32 * group;
            let runs = Self::covering(count, sharers.len() as u32).0.into_iter();
            runs.map(move |run| first + run.start..first + run.end)
        });
        [Self(of_queries.collect()), of_keys]
    }

    /// All of `count` for one chip.
    pub fn only(owner: u32, count: u32, chips: u32) -> Self {
        let edge = |chip| if chip > owner { count } else { 0 };
        Self((0..chips).map(|chip| edge(chip)..edge(chip + 1)).collect())
    }

    pub fn times(&self, width: u32) -> Self {
        Self(self.0.iter().map(|run| run.start * width..run.end * width).collect())
    }

    pub fn of(&self, chip: usize) -> Range<u32> {
        self.0[chip].clone()
    }

    pub fn covers(&self, other: &Self) -> bool {
        self.0
            .iter()
            .zip(&other.0)
            .all(|(has, wants)| has.start <= wants.start && wants.end <= has.end)
    }

    /// Whether every chip has something, and every cut falls on a multiple of `unit`.
    pub fn is_in_units_of(&self, unit: u32) -> bool {
        self.0.iter().all(|run| !run.is_empty() && run.start.is_multiple_of(unit))
    }

    /// With each repeated run left to the first chip that has it.
    pub fn without_repeats(&self) -> Self {
        let mut end = 0;
        Self(self.0.iter().map(|run| std::mem::replace(&mut end, run.end)..run.end).collect())
    }

    pub fn shard_widths(&self) -> [u32; MAX_CHIPS] {
        std::array::from_fn(|chip| self.0.get(chip).map_or(0, |run| run.end - run.start))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn heads_that_do_not_divide_get_uneven_slices_or_repeated_kv_heads() {
        assert_eq!(Partition::heads(9, 3, 2).map(|it| it.0), [[0..3, 3..9], [0..1, 1..3]]);
        let [queries, keys] = Partition::heads(9, 3, 4);
        assert_eq!(queries.0, [0..1, 1..3, 3..6, 6..9]);
        assert_eq!(keys.0, [0..1, 0..1, 1..2, 2..3]);
        assert_eq!(keys.without_repeats().shard_widths()[..4], [1, 0, 1, 1]);
    }

    #[test]
    fn rows_that_share_a_scale_stay_together() {
        assert_eq!(Partition::rows(576, 128, 2).0, [0..256, 256..576]);
        assert_eq!(Partition::rows(101, 1, 3).0, [0..33, 33..67, 67..101]);
    }
}
