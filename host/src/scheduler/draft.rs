//! The tree of draft tokens that the proposers grow, and that a step verifies.

use std::collections::BTreeSet;
use std::iter::successors;

use super::ngram::NgramMatch;
use super::prefix_cache::KnownPrefix;
use super::slot::SequenceSlot;

/// The node of the request's last token.
pub(super) const ROOT: usize = 0;

/// A request that may take draft tokens in the next step.
pub(super) struct DraftQuery<'a> {
    pub slot: SequenceSlot,
    /// Its prompt and its answer so far.
    pub tokens: &'a [u32],
    pub highest_token: u32,
    /// What the draft model's sequence holds of them.
    pub in_draft: &'a KnownPrefix,
    pub ngram: Option<NgramMatch>,
    /// The most draft tokens that may follow each other.
    pub max_depth: usize,
}

/// One of the draft model's likeliest tokens after a node.
#[derive(Clone, Copy, Debug)]
pub(super) struct Candidate {
    pub token: u32,
    /// Its confidence bucket.
    pub bucket: usize,
}

#[derive(Clone, Debug, Default)]
pub(super) struct Node {
    pub token: u32,
    pub parent: usize,
    pub depth: usize,
    /// The probability that it is accepted if its parent is.
    rate: f64,
    /// The probability that it and all its ancestors are accepted.
    pub acceptance: f64,
    /// The likeliest first. Empty unless the draft model has expanded this node.
    pub candidates: Vec<Candidate>,
}

/// Each node comes after its parent, and is less likely.
#[derive(Clone, Debug)]
pub(super) struct DraftTree {
    pub nodes: Vec<Node>,
}

impl Default for DraftTree {
    fn default() -> Self {
        Self { nodes: vec![Node { acceptance: 1.0, ..Node::default() }] }
    }
}

impl DraftTree {
    /// Tokens that are sure to follow each other.
    pub fn chain(tokens: impl Iterator<Item = u32>) -> Self {
        let mut tree = Self::default();
        tokens.fold(ROOT, |parent, token| tree.add(parent, token, 1.0));
        tree
    }

    /// All nodes but the root.
    pub fn draft_tokens(&self) -> &[Node] {
        &self.nodes[1..]
    }

    pub fn child(&self, parent: usize, token: u32) -> Option<usize> {
        let is_child =
            |&at: &usize| self.nodes[at].parent == parent && self.nodes[at].token == token;
        (parent + 1..self.nodes.len()).find(is_child)
    }

    /// Adds a child, and returns it. Pruning needs a `rate` below 1. One that is proposed twice
    /// keeps the higher rate.
    pub fn add(&mut self, parent: usize, token: u32, rate: f64) -> usize {
        let child = self.child(parent, token).unwrap_or_else(|| {
            let depth = self.nodes[parent].depth + 1;
            self.nodes.push(Node { token, parent, depth, ..Node::default() });
            self.nodes.len() - 1
        });
        self.nodes[child].rate = self.nodes[child].rate.max(rate);
        for at in child..self.nodes.len() {
            let Node { parent, rate, .. } = self.nodes[at];
            self.nodes[at].acceptance = self.nodes[parent].acceptance * rate;
        }
        child
    }

    /// Whether a draft model or an MTP head has proposed `node`, and not only an n-gram.
    pub fn is_candidate(&self, node: &Node) -> bool {
        self.nodes[node.parent].candidates.iter().any(|it| it.token == node.token)
    }

    /// The nodes from the root to `node`.
    pub fn path(&self, node: usize) -> Vec<usize> {
        let upwards = successors(Some(node), |&at| (at != ROOT).then(|| self.nodes[at].parent));
        let mut path: Vec<_> = upwards.collect();
        path.reverse();
        path
    }

    /// Drops the draft tokens whose acceptance is `cutoff` or less, and puts the best path first.
    pub fn prune(&mut self, cutoff: f64) {
        let trunk = self.best_path(cutoff);
        // A token that is accepted off the trunk takes a second row, in the next step.
        let pays = |at: usize| self.nodes[at].acceptance * (1.0 - cutoff) > cutoff;
        let is_branch = |at: &usize| pays(*at) && !trunk.contains(at);
        let branches: Vec<_> = (0..self.nodes.len()).filter(is_branch).collect();
        self.keep(&[trunk, branches].concat());
    }

    /// Keeps only the best path.
    pub fn prune_to_chain(&mut self, cutoff: f64) {
        self.keep(&self.best_path(cutoff));
    }

    /// Cuts each path after as many of its tokens as `allowed` says.
    pub fn keep_allowed(&mut self, mut allowed: impl FnMut(&[u32]) -> usize) {
        let mut kept = BTreeSet::from([ROOT]);
        let is_leaf = |&at: &usize| self.draft_tokens().iter().all(|node| node.parent != at);
        for leaf in (1..self.nodes.len()).filter(is_leaf) {
            let path = &self.path(leaf)[1..];
            let tokens: Vec<_> = path.iter().map(|&at| self.nodes[at].token).collect();
            kept.extend(path.iter().take(allowed(&tokens)));
        }
        self.keep(&Vec::from_iter(kept));
    }

    /// The parent of each node after the trunk, the chain with which the nodes start.
    pub fn branch_parents(&self) -> impl Iterator<Item = usize> {
        let parents = self.draft_tokens().iter().map(|node| node.parent).enumerate();
        parents.skip_while(|&(previous, parent)| parent == previous).map(|(_, parent)| parent)
    }

    /// The path with the most expected tokens, among the nodes above `cutoff`.
    fn best_path(&self, cutoff: f64) -> Vec<usize> {
        let mut expected = vec![0.0];
        for node in self.draft_tokens() {
            let is_kept = node.acceptance > cutoff;
            expected.push(if is_kept { expected[node.parent] + node.acceptance } else { -1.0 });
        }
        let last = (0..expected.len()).max_by(|&a, &b| expected[a].total_cmp(&expected[b]));
        self.path(last.unwrap_or(ROOT))
    }

    /// Keeps these nodes, in this order.
    fn keep(&mut self, kept: &[usize]) {
        let mut old = std::mem::take(&mut self.nodes);
        for &at in kept {
            let parent = kept.iter().position(|&it| it == old[at].parent);
            let parent = parent.expect("a parent is likelier than its child");
            self.nodes.push(Node { parent, ..std::mem::take(&mut old[at]) });
        }
    }
}

/// The rows that a step has for draft tokens.
pub(super) struct RowBudget {
    /// The marginal cost of the first, of the second, and so on. It never falls.
    pub costs: Vec<f64>,
}

impl RowBudget {
    /// The acceptance above which a draft token gets a row, if the likeliest go first.
    pub fn cutoff(&self, trees: &[DraftTree]) -> f64 {
        let nodes = trees.iter().flat_map(DraftTree::draft_tokens);
        let mut acceptances: Vec<_> = nodes.map(|node| node.acceptance).collect();
        acceptances.sort_by(|a, b| b.total_cmp(a));
        let pairs = acceptances.iter().zip(&self.costs);
        let paying = pairs.take_while(|(acceptance, cost)| acceptance > cost).count();
        let last_cost = self.costs[paying.saturating_sub(1)];
        acceptances.get(paying).map_or(last_cost, |first_left_out| first_left_out.max(last_cost))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Token 1 is the likeliest, but the path through token 2 yields more.
    fn tree() -> DraftTree {
        let mut tree = DraftTree::default();
        let first = tree.add(ROOT, 1, 0.5);
        let second = tree.add(ROOT, 2, 0.1);
        tree.add(first, 3, 0.1);
        tree.add(second, 4, 0.75);
        tree.add(ROOT, 2, 0.4);
        tree
    }

    fn tokens(tree: &DraftTree) -> Vec<u32> {
        tree.draft_tokens().iter().map(|node| node.token).collect()
    }

    #[test]
    fn the_path_with_the_most_expected_tokens_becomes_the_trunk() {
        let mut pruned = tree();
        pruned.prune(0.01);
        assert_eq!(tokens(&pruned), [2, 4, 1, 3]);
        assert!(pruned.branch_parents().eq([ROOT, 3]));
        pruned.prune(0.25);
        assert_eq!(tokens(&pruned), [2, 4, 1]);
        pruned.prune(0.35);
        assert_eq!(tokens(&pruned), [1]);

        let mut chain = tree();
        chain.prune_to_chain(0.01);
        assert_eq!((tokens(&chain), chain.branch_parents().count()), (vec![2, 4], 0));
    }

    #[test]
    fn a_forbidden_token_takes_its_descendants_with_it() {
        for (forbidden, left) in [(2, vec![1, 3]), (4, vec![2, 1, 3]), (9, vec![2, 4, 1, 3])] {
            let mut tree = tree();
            tree.prune(0.01);
            tree.keep_allowed(|draft| draft.iter().take_while(|&&it| it != forbidden).count());
            assert_eq!(tokens(&tree), left);
        }
    }

    #[test]
    fn rows_go_to_the_likeliest_tokens_while_they_pay() {
        for (costs, rows) in [(vec![0.01; 9], 4), (vec![0.01; 3], 3), (vec![0.1, 0.45], 1)] {
            let mut tree = tree();
            tree.prune(RowBudget { costs }.cutoff(std::slice::from_ref(&tree)));
            assert_eq!(tree.draft_tokens().len(), rows);
        }
    }
}
