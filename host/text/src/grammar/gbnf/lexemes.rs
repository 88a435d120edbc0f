//! Decides whether a grammar's regular rules may be lexemes.
//!
//! They may if the grammar is LL(1) over them, and no lexeme that could end can also go on with a
//! character that may follow it. Then one lexeme is alive at a time, and its longest match is the
//! only one that leads anywhere. Every set here errs on the large side.

use super::{Node, NodeId};

/// Deeper nodes count as not regular, which bounds the recursion.
const MAX_DEPTH: usize = 256;
/// A grammar whose sets have not settled by then gets no lexemes.
const MAX_ROUNDS: usize = 64;
/// The regex compiler flattens a sequence in one step, and one derivative of a run of optional
/// parts is quadratic in its length. Nodes beyond either limit stay rules.
const MAX_ATOMS: usize = 1 << 13;
const MAX_OPTIONAL_RUN: usize = 128;

/// A bit for each ASCII character. Bit 0 also stands for all others, and tokens share the bits of
/// control characters.
type Characters = u128;

#[derive(Clone, Copy, Default, PartialEq)]
struct Shape {
    first: Characters,
    is_nullable: bool,
    /// What can extend a match that is not empty. Known only for regular nodes.
    extending: Characters,
    /// Every character of a match.
    all: Characters,
}

impl Shape {
    const EMPTY: Self = Self { first: 0, is_nullable: true, extending: 0, all: 0 };

    /// What may come next where a match could end.
    fn open(self) -> Characters {
        self.extending | if self.is_nullable { self.first } else { 0 }
    }

    /// What may come first, if `follow` comes after.
    fn lookahead(self, follow: Characters) -> Characters {
        self.first | if self.is_nullable { follow } else { 0 }
    }

    fn then(self, next: Self) -> Self {
        let all = self.all | next.all;
        let extending = match self.open() & next.first {
            0 => next.open() | if next.is_nullable { self.extending } else { 0 },
            _ => all,
        };
        let is_nullable = self.is_nullable && next.is_nullable;
        Self { first: self.lookahead(next.first), is_nullable, extending, all }
    }

    fn or(self, other: Self) -> Self {
        let all = self.all | other.all;
        let is_ambiguous = self.first & other.first != 0;
        let extending = if is_ambiguous { all } else { self.extending | other.extending };
        let is_nullable = self.is_nullable || other.is_nullable;
        Self { first: self.first | other.first, is_nullable, extending, all }
    }

    fn repeated(self, min: u32, max: Option<u32>) -> Self {
        let extending = match max {
            Some(..=1) => self.extending,
            _ if self.extending & self.first != 0 => self.all,
            Some(max) if max == min && !self.is_nullable => self.extending,
            _ => self.extending | self.first,
        };
        Self { is_nullable: self.is_nullable || min == 0, extending, ..self }
    }
}

/// The size of a regular node, with its references expanded.
#[derive(Clone, Copy, Default)]
struct Extent {
    atoms: usize,
    /// The optional parts in a row at its start, at its end, and anywhere.
    first_run: usize,
    last_run: usize,
    longest_run: usize,
}

/// For each node, whether it is a lexeme or part of one.
pub(super) fn choose(nodes: &[Node], reachable: &[NodeId], root: NodeId) -> Vec<bool> {
    let mut analysis = Analysis {
        nodes,
        shapes: vec![Shape::default(); nodes.len()],
        extents: vec![Extent::default(); nodes.len()],
        is_visited: vec![false; nodes.len()],
        is_regular: vec![false; nodes.len()],
        follow: vec![0; nodes.len()],
    };
    analysis.visit(root, 0);
    reachable.iter().for_each(|&id| analysis.visit(id, 0));
    let rules: Vec<_> = reachable.iter().copied().filter(|&id| !analysis.is_regular[id]).collect();
    let has_settled = (0..MAX_ROUNDS).any(|_| !analysis.propagate(&rules));
    match has_settled && rules.iter().all(|&id| analysis.is_deterministic(id)) {
        true => analysis.is_regular,
        false => vec![false; nodes.len()],
    }
}

struct Analysis<'a> {
    nodes: &'a [Node],
    shapes: Vec<Shape>,
    extents: Vec<Extent>,
    is_visited: Vec<bool>,
    /// It leads to no recursion and no token, and is small.
    is_regular: Vec<bool>,
    follow: Vec<Characters>,
}

impl Analysis<'_> {
    fn visit(&mut self, id: NodeId, depth: usize) {
        if depth == MAX_DEPTH || std::mem::replace(&mut self.is_visited[id], true) {
            return;
        }
        let node = &self.nodes[id];
        node.children().iter().for_each(|&child| self.visit(child, depth + 1));
        self.shapes[id] = self.shape(id);
        if matches!(node, Node::Tokens(_)) || node.children().iter().any(|&it| !self.is_regular[it])
        {
            return;
        }
        let extent = self.extent(id);
        let is_small = extent.atoms <= MAX_ATOMS && extent.longest_run <= MAX_OPTIONAL_RUN;
        self.is_regular[id] = is_small || node.children().is_empty();
        self.extents[id] = extent;
    }

    fn extent(&self, id: NodeId) -> Extent {
        let node = &self.nodes[id];
        let atoms = if let Node::Text(text) = node { text.len() / 4 } else { 0 };
        let mut total = Extent { atoms: atoms + 1, ..Extent::default() };
        let mut is_nullable = true;
        for &child in node.children() {
            let Extent { atoms, first_run, last_run, longest_run } = self.extents[child];
            total.longest_run = total.longest_run.max(longest_run);
            if let Node::Sequence(_) = node {
                total.atoms += atoms;
                total.longest_run = total.longest_run.max(total.last_run + first_run);
                total.first_run += if is_nullable { first_run } else { 0 };
                total.last_run =
                    last_run + if self.shapes[child].is_nullable { total.last_run } else { 0 };
                is_nullable &= self.shapes[child].is_nullable;
            } else {
                total.atoms = total.atoms.max(atoms);
                total.first_run = total.first_run.max(first_run);
                total.last_run = total.last_run.max(last_run);
            }
        }
        let own = usize::from(self.shapes[id].is_nullable);
        Extent { first_run: total.first_run.max(own), last_run: total.last_run.max(own), ..total }
    }

    fn shape(&self, id: NodeId) -> Shape {
        let one_of = |first| Shape { first, all: first, ..Shape::default() };
        let children = self.nodes[id].children().iter().map(|&child| self.shapes[child]);
        match &self.nodes[id] {
            Node::Text(text) => {
                text.chars().map(|it| one_of(bits(it, it))).fold(Shape::EMPTY, Shape::then)
            }
            Node::Class(class) => {
                one_of(class.iter().fold(0, |set, range| set | bits(range.start(), range.end())))
            }
            Node::Tokens(set) => one_of(1 << (14 + set[0].start % 17)),
            Node::Sequence(_) => children.fold(Shape::EMPTY, Shape::then),
            Node::Choice(_) => children.fold(Shape::default(), Shape::or),
            &Node::Repeat { item, min, max } => self.shapes[item].repeated(min, max),
        }
    }

    /// One round of the FIRST and FOLLOW sets of `rules`. Returns whether any has grown.
    fn propagate(&mut self, rules: &[NodeId]) -> bool {
        let mut has_grown = false;
        for &id in rules.iter().rev() {
            let Shape { first, is_nullable, .. } = self.shape(id);
            let shape = Shape { first, is_nullable, ..Shape::default() };
            has_grown |= std::mem::replace(&mut self.shapes[id], shape) != shape;
        }
        for &id in rules {
            for (child, follow) in self.follows(id) {
                has_grown |= follow & !self.follow[child] != 0;
                self.follow[child] |= follow;
            }
        }
        has_grown
    }

    /// Each child of a node, with what may follow it there.
    fn follows(&self, id: NodeId) -> Vec<(NodeId, Characters)> {
        let mut follow = self.follow[id];
        match &self.nodes[id] {
            Node::Sequence(items) => {
                let with_follow = |&item: &NodeId| {
                    let before = self.shapes[item].lookahead(follow);
                    (item, std::mem::replace(&mut follow, before))
                };
                items.iter().rev().map(with_follow).collect()
            }
            &Node::Repeat { item, max: None | Some(2..), .. } => {
                vec![(item, follow | self.shapes[item].first)]
            }
            node => node.children().iter().map(|&child| (child, follow)).collect(),
        }
    }

    /// Whether the next character decides every choice in this node, and where its lexemes end.
    fn is_deterministic(&self, id: NodeId) -> bool {
        let follow = self.follow[id];
        let is_decided = match &self.nodes[id] {
            Node::Choice(alternatives) => {
                let mut sets = alternatives.iter().map(|&it| self.shapes[it].lookahead(follow));
                sets.try_fold(0, |seen, set| (seen & set == 0).then_some(seen | set)).is_some()
            }
            &Node::Repeat { item, min, max } => {
                let Shape { first, is_nullable, .. } = self.shapes[item];
                !is_nullable && (max == Some(min) || first & follow == 0)
            }
            _ => true,
        };
        let ends_clearly = |(child, follow): (NodeId, Characters)| {
            !self.is_regular[child] || self.shapes[child].open() & follow == 0
        };
        is_decided && self.follows(id).into_iter().all(ends_clearly)
    }
}

fn bits(first: char, last: char) -> Characters {
    let ascii = u32::from(first)..=u32::from(last).min(127);
    ascii.fold(Characters::from(!last.is_ascii()), |set, code| set | 1 << code)
}
