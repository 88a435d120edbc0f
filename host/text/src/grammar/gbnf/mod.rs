//! Converts llama.cpp's GBNF to llguidance's Lark.
//!
//! GBNF has no lexer, and Lark's takes the longest match: with `[a-z]+` as a lexeme, `[a-z]+ "x"`
//! would never end. Lexemes of one character are always right, but slow, since each byte of each
//! token then goes through the parser. So regular rules become lexemes where [`lexemes`] proves
//! that this changes nothing.

mod lexemes;
mod syntax;

use std::collections::BTreeSet;
use std::fmt::Write;

use regex_syntax::hir::ClassUnicode;

use super::lower::{Budget, Lowering};
use super::token_set::{self, TokenSet};
use super::{GrammarError, lark};

/// An index into the nodes.
type NodeId = usize;

/// A reference to a rule is the id of that rule's [`Node::Choice`].
#[derive(Debug)]
enum Node {
    Text(String),
    Class(ClassUnicode),
    Tokens(TokenSet),
    Sequence(Vec<NodeId>),
    Choice(Vec<NodeId>),
    Repeat { item: NodeId, min: u32, max: Option<u32> },
}

impl Node {
    fn children(&self) -> &[NodeId] {
        match self {
            Self::Sequence(items) | Self::Choice(items) => items,
            Self::Repeat { item, .. } => std::slice::from_ref(item),
            Self::Text(_) | Self::Class(_) | Self::Tokens(_) => &[],
        }
    }
}

pub(super) fn lower(text: &str, lowering: &mut Lowering<'_>) -> Result<String, GrammarError> {
    let (mut nodes, root) = syntax::parse(text, lowering)?;
    split_token_sets(&mut nodes, &mut lowering.budget)?;
    let reachable = reachable(&nodes, root);
    let is_lexeme = lexemes::choose(&nodes, &reachable, root);
    let writer = Writer { nodes: &nodes, is_lexeme: &is_lexeme };

    let mut lark = format!("start: {}\n", writer.atom(root));
    for id in reachable {
        match nodes[id] {
            Node::Repeat { min, max, .. } if is_lexeme[id] => {
                lowering.budget.count_characters(max.unwrap_or(min).into())
            }
            _ if is_lexeme[id] => {}
            Node::Text(ref text) => lowering.budget.charge(text.chars().count(), Budget::NODE)?,
            Node::Repeat { min, max, .. } => {
                lowering
                    .budget
                    .charge_repetition(u64::from(min.max(1)) * u64::from(max.unwrap_or(1)))?;
            }
            _ => {}
        }
        if let Some(body) = writer.definition(id) {
            let _ = writeln!(lark, "{}: {body}", writer.atom(id));
        }
    }
    Ok(lark)
}

/// The parser follows only one of the token rules that match a token. So each set becomes a choice
/// of ranges, any two of which are equal or disjoint.
fn split_token_sets(nodes: &mut Vec<Node>, budget: &mut Budget) -> Result<(), GrammarError> {
    let mut edges = BTreeSet::new();
    for node in nodes.iter() {
        if let Node::Tokens(set) = node {
            edges.extend(set.iter().flat_map(|range| [range.start, range.end]));
        }
    }
    for id in 0..nodes.len() {
        let Node::Tokens(set) = &nodes[id] else { continue };
        let first_piece = nodes.len();
        for range in set.clone() {
            let inside = edges.range(range.start..=range.end);
            for (&start, &end) in inside.clone().zip(inside.skip(1)) {
                budget.charge(1, Budget::NODE)?;
                nodes.push(Node::Tokens(std::iter::once(start..end).collect()));
            }
        }
        nodes[id] = Node::Choice((first_piece..nodes.len()).collect());
    }
    Ok(())
}

/// The nodes under `root`, each after the one that first leads to it.
fn reachable(nodes: &[Node], root: NodeId) -> Vec<NodeId> {
    let mut is_seen = vec![false; nodes.len()];
    is_seen[root] = true;
    let mut order = vec![root];
    let mut next = 0;
    while let Some(&id) = order.get(next) {
        let children = nodes[id].children().iter();
        order.extend(children.filter(|&&child| !std::mem::replace(&mut is_seen[child], true)));
        next += 1;
    }
    order
}

/// Gives each inner node a definition of its own, since Lark's parser limits nesting.
struct Writer<'a> {
    nodes: &'a [Node],
    is_lexeme: &'a [bool],
}

impl Writer<'_> {
    /// How other definitions refer to a node. Lark's lexemes have upper-case names.
    fn atom(&self, id: NodeId) -> String {
        match &self.nodes[id] {
            Node::Text(text) if self.is_lexeme[id] || text.is_empty() => lark::literal(text),
            Node::Text(text) => {
                let characters = text.chars().map(|it| lark::literal(&it.to_string()));
                format!("({})", characters.collect::<Vec<_>>().join(" "))
            }
            Node::Class(class) => {
                let ranges = class.iter().map(|range| [range.start(), range.end()].map(u32::from));
                let ranges =
                    ranges.map(|[first, last]| format!("\\x{{{first:x}}}-\\x{{{last:x}}}"));
                format!("/[{}]/", ranges.collect::<String>())
            }
            Node::Tokens(set) => token_set::to_lark(set),
            _ if self.is_lexeme[id] => format!("N{id}"),
            _ => format!("n{id}"),
        }
    }

    /// `None` for a leaf, which is written where it is used.
    fn definition(&self, id: NodeId) -> Option<String> {
        let atoms: Vec<_> = self.nodes[id].children().iter().map(|&it| self.atom(it)).collect();
        match self.nodes[id] {
            Node::Sequence(_) => Some(atoms.join(" ")),
            Node::Choice(_) => Some(atoms.join(" | ")),
            Node::Repeat { min, max, .. } => {
                let max = max.map_or(String::new(), |max| max.to_string());
                Some(format!("{}{{{min},{max}}}", atoms[0]))
            }
            Node::Text(_) | Node::Class(_) | Node::Tokens(_) => None,
        }
    }
}
