//! Bounds Lark's lexemes with their references expanded. The regex compiler flattens a sequence in
//! one step, so a few lines that each double the next could take any amount.

use std::collections::HashMap;

use super::GrammarError;
use super::lower::Budget;
use super::pattern;

/// An element of a flattened sequence, and its entry in the table that shares them.
const ATOM_BYTES: usize = 64;
const MAX_DEPTH: usize = 64;

#[derive(Clone, Copy, Default)]
struct Size {
    atoms: usize,
    /// Those that may match no text.
    optional: usize,
}

#[derive(Default)]
struct Definition<'a> {
    name: &'a str,
    is_lexeme: bool,
    items: usize,
    own: Size,
    references: Vec<&'a str>,
}

/// Collects the definitions of a grammar, item by item.
#[derive(Default)]
pub(super) struct Definitions<'a> {
    all: Vec<Definition<'a>>,
    is_in_line: bool,
}

impl<'a> Definitions<'a> {
    /// `item` is neither a blank nor a comment.
    pub fn push(&mut self, item: &'a str) {
        let is_upper = item.trim_start_matches('_').starts_with(|it: char| it.is_ascii_uppercase());
        let was_in_line = std::mem::replace(&mut self.is_in_line, !item.starts_with(['\r', '\n']));
        if !was_in_line && self.is_in_line && item != "|" {
            let is_lexeme = is_upper || item == "%";
            // The whole of it may be empty.
            let own = Size { atoms: 0, optional: 1 };
            self.all.push(Definition { name: item, is_lexeme, own, ..Definition::default() });
        } else if let Some(definition) = self.all.last_mut() {
            // A complement is a lexeme, and so is a rule with an attribute such as `[lazy]`.
            definition.is_lexeme |= item == "~" || (item == "[" && definition.items < 3);
            definition.items += 1;
            definition.own.atoms += item.len();
            definition.own.optional += match item {
                "?" | "*" | "(" | "[" | "{" | "~" => 1,
                _ if item.starts_with('/') => 1 + pattern::optional_parts(item),
                _ => 0,
            };
            definition.references.extend(is_upper.then_some(item));
        }
    }

    /// Counts the largest lexeme. llguidance's own limit holds their sum.
    pub fn charge(&self, budget: &mut Budget) -> Result<(), GrammarError> {
        let by_name = self.all.iter().map(|it| (it.name, it)).collect();
        let mut expansion = Expansion { by_name, sizes: HashMap::new() };
        let mut largest = Size::default();
        for definition in self.all.iter().filter(|it| it.is_lexeme) {
            let size = expansion.size(definition, 0)?;
            largest.atoms = largest.atoms.max(size.atoms);
            largest.optional = largest.optional.max(size.optional);
        }
        budget.charge(largest.atoms, ATOM_BYTES)?;
        pattern::charge_optional_parts(largest.optional, budget)
    }
}

struct Expansion<'a> {
    by_name: HashMap<&'a str, &'a Definition<'a>>,
    sizes: HashMap<&'a str, Size>,
}

impl<'a> Expansion<'a> {
    fn size(&mut self, definition: &Definition<'a>, depth: usize) -> Result<Size, GrammarError> {
        if depth == MAX_DEPTH {
            let name = definition.name;
            return Err(GrammarError::invalid(format_args!(
                "the lexeme {name} holds itself, or lies {MAX_DEPTH} deep"
            )));
        }
        let mut total = definition.own;
        for &name in &definition.references {
            let size = match (self.sizes.get(name), self.by_name.get(name)) {
                (Some(&size), _) => size,
                (None, Some(&other)) => self.size(other, depth + 1)?,
                (None, None) => Size::default(),
            };
            self.sizes.insert(name, size);
            total.atoms = total.atoms.saturating_add(size.atoms);
            total.optional = total.optional.saturating_add(size.optional);
        }
        Ok(total)
    }
}
