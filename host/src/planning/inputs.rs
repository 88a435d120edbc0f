//! What a caller gives one step of its graph, and the checks of that against the graph.

use forebay_planner::graph::PageSetKind;

use super::graph::{Graph, InputSpec};
use crate::Error;

/// The rows of one step. All that the graph takes must be given, for the same number of rows.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Inputs<'a> {
    pub(super) tokens: Option<&'a [u32]>,
    values: Vec<(&'a str, &'a [f32])>,
    pub(super) results: Option<usize>,
}

impl<'a> Inputs<'a> {
    /// A token for each row, which [`embed`](super::GraphBuilder::embed) looks up.
    pub fn tokens(self, tokens: &'a [u32]) -> Self {
        Self { tokens: Some(tokens), ..self }
    }

    /// The rows of the [`input`](super::GraphBuilder::input) of this name, one after the other.
    pub fn values(mut self, name: &'a str, values: &'a [f32]) -> Self {
        self.values.retain(|(given, _)| *given != name);
        self.values.push((name, values));
        self
    }

    /// Only the last `rows` rows want a result, and not all. With 0 a step only fills the KV cache.
    pub fn results(self, rows: usize) -> Self {
        Self { results: Some(rows), ..self }
    }

    pub(super) fn get(&self, name: &str) -> Option<&'a [f32]> {
        self.values.iter().find(|(given, _)| *given == name).map(|&(_, values)| values)
    }
}

/// What each step of a graph takes.
#[derive(Debug)]
pub(super) struct Signature {
    pub inputs: Vec<InputSpec>,
    /// The name and the rows of its shortest embedding table, if it has any.
    table: Option<(String, u32)>,
}

impl Signature {
    pub fn of(graph: &Graph) -> Self {
        let tables = graph.ir.page_sets.iter().filter_map(|set| match set.kind {
            PageSetKind::Lookup { table, .. } => Some(&graph.ir.weights[table.index()]),
            _ => None,
        });
        let shortest = tables.min_by_key(|table| table.rows);
        Self {
            inputs: graph.inputs.clone(),
            table: shortest.map(|table| (table.name.clone(), table.rows)),
        }
    }

    /// The number of rows that `given` has, if the graph takes it.
    pub fn rows(&self, given: &Inputs<'_>) -> Result<usize, Error> {
        let is_known = |name: &str| self.inputs.iter().any(|input| input.name == name);
        if let Some((name, _)) = given.values.iter().find(|(name, _)| !is_known(name)) {
            return Err(Error::usage(format!("the graph has no input {name}")));
        }
        let mut rows = self.token_rows(given.tokens)?;
        for InputSpec { name, columns } in &self.inputs {
            let missing = || Error::usage(format!("input {name} was not given"));
            let length = given.get(name).ok_or_else(missing)?.len();
            let rows = *rows.get_or_insert(length.div_ceil(*columns as usize));
            if rows.checked_mul(*columns as usize) != Some(length) {
                return Err(Error::usage(format!(
                    "input {name} has {length} values, and should have the shape [{rows}, {columns}]"
                )));
            }
        }
        rows.filter(|&rows| rows > 0).ok_or_else(|| Error::usage("a step needs at least one row"))
    }

    fn token_rows(&self, tokens: Option<&[u32]>) -> Result<Option<usize>, Error> {
        let fault = match (&self.table, tokens) {
            (None, None) => return Ok(None),
            (None, Some(_)) => "the graph embeds no tokens, and was given some".to_owned(),
            (Some((table, _)), None) => format!("the graph needs tokens, to look up in {table}"),
            (Some((table, rows)), Some(tokens)) => match tokens.iter().find(|&it| it >= rows) {
                Some(token) => format!("token {token} is not in {table}, which has {rows} rows"),
                None => return Ok(Some(tokens.len())),
            },
        };
        Err(Error::usage(fault))
    }
}
