//! The branches of a run, for tree speculation: rows that continue it in other ways than its own
//! rows (the *trunk*) do. Each follows its parent, so several rows may share a position.

use forebay_shared::device::MAX_BRANCH_ROWS;
use forebay_shared::image::OPERATIONS;
use forebay_shared::program::OpKind;
use heapless::Vec;

/// Whether this image takes branch rows. In any other the compiler drops all that this guards.
pub(super) const HAS_TREES: bool = OPERATIONS.contains(OpKind::TreeAttention);

/// Where a branch row hangs. Both are rows of the run, where the trunk's come first.
#[derive(Clone, Copy, Debug)]
struct Link {
    parent: u16,
    /// Its last ancestor in the trunk.
    fork: u16,
}

/// A checked copy of a run's branch records. Branch rows are counted from 0.
#[derive(Debug)]
pub(super) struct Branches {
    first_position: u32,
    trunk_rows: usize,
    links: Vec<Link, MAX_BRANCH_ROWS>,
}

impl Branches {
    pub fn new(first_position: u32, trunk_rows: usize) -> Self {
        Self { first_position, trunk_rows, links: Vec::new() }
    }

    /// Fails unless `parent` is an earlier row, and there is room.
    pub fn push(&mut self, parent: u16) -> Option<()> {
        let fork = match self.in_branches(parent) {
            Some(branch) => self.links.get(branch)?.fork,
            None => parent,
        };
        self.links.push(Link { parent, fork }).ok()
    }

    /// The branch rows that a row descends from, from itself upwards.
    pub fn path(&self, row: usize) -> impl Iterator<Item = usize> {
        core::iter::successors(Some(row), |&row| self.in_branches(self.links[row].parent))
    }

    /// The first position at which a row's ancestors are not the trunk's.
    pub fn fork_position(&self, row: usize) -> u32 {
        self.first_position + u32::from(self.links[row].fork) + 1
    }

    /// One more than its parent's.
    pub fn position(&self, row: usize) -> u32 {
        self.fork_position(row) + self.path(row).count() as u32 - 1
    }

    fn in_branches(&self, run_row: u16) -> Option<usize> {
        usize::from(run_row).checked_sub(self.trunk_rows)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_branch_row_follows_its_parent_which_must_come_before_it() {
        let mut branches = Branches::new(30, 3);
        for parent in [0, 2, 3, 5] {
            branches.push(parent).unwrap();
        }
        assert_eq!([0, 1, 2, 3].map(|row| branches.position(row)), [31, 33, 32, 33]);
        assert_eq!([0, 1, 2, 3].map(|row| branches.fork_position(row)), [31, 33, 31, 31]);
        assert!(branches.path(3).eq([3, 2, 0]));
        assert_eq!([branches.push(7), branches.push(8)], [None, None]);
    }
}
