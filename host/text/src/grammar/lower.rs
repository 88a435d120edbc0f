//! Rewrites a grammar and its parts as llguidance's input, and counts what compiling that will
//! take. llguidance checks its own limits only between steps, and one step can take any amount.

use llguidance::api::GrammarWithLexer;

use super::token_set::TokenNames;
use super::{Grammar, GrammarError, Syntax, gbnf, lark, pattern, schema};
use crate::tokenizer::Tokenizer;

/// A part of a part of a part.
const MAX_PART_DEPTH: usize = 16;

/// The bytes that compiling may take.
#[derive(Clone)]
pub(super) struct Budget {
    pub spent: usize,
    /// The sum of the lexemes' counts, such as `maxLength`. Each count is a state of the lexer.
    pub counted_characters: usize,
    limit: usize,
}

impl Budget {
    /// For each byte of a source: its copies, and its literals in the lexer.
    pub const TEXT_BYTE: usize = 8;
    /// For a schema, or an atom of a rule: its node in each tree, its symbols, and its stack frames.
    pub const NODE: usize = 1280;

    pub fn charge(&mut self, count: usize, each: usize) -> Result<(), GrammarError> {
        self.spent = self.spent.saturating_add(count.saturating_mul(each));
        if self.spent > self.limit { Err(GrammarError::NoRoom) } else { Ok(()) }
    }

    pub fn count_characters(&mut self, count: u64) {
        let count = count.try_into().unwrap_or(usize::MAX);
        self.counted_characters = self.counted_characters.saturating_add(count);
    }

    /// A bounded repetition has rules for each digit of its count.
    pub fn charge_repetition(&mut self, count: u64) -> Result<(), GrammarError> {
        self.charge(count.checked_ilog2().unwrap_or(0) as usize, 6 * Self::NODE)
    }
}

pub(super) struct Lowering<'a> {
    pub budget: Budget,
    pub tokens: TokenNames<'a>,
    pub has_schema: bool,
    /// The first is the whole grammar.
    pub grammars: Vec<GrammarWithLexer>,
    depth: usize,
}

impl<'a> Lowering<'a> {
    /// Without a tokenizer, any token's name will do.
    pub fn of(
        grammar: &Grammar,
        tokenizer: Option<&'a Tokenizer>,
        max_bytes: usize,
    ) -> Result<Self, GrammarError> {
        let mut lowering = Self {
            budget: Budget { spent: 0, counted_characters: 0, limit: max_bytes },
            tokens: TokenNames::new(tokenizer),
            has_schema: false,
            grammars: Vec::new(),
            depth: 0,
        };
        lowering.add(grammar)?;
        Ok(lowering)
    }

    /// Returns the name by which Lark refers to `grammar`.
    pub fn add(&mut self, grammar: &Grammar) -> Result<String, GrammarError> {
        if self.depth == MAX_PART_DEPTH {
            return Err(GrammarError::invalid(format!("its parts nest {MAX_PART_DEPTH} deep")));
        }
        self.depth += 1;
        let index = self.grammars.len();
        self.grammars.push(GrammarWithLexer::default());

        let text = &*grammar.text;
        self.budget.charge(text.len(), Budget::TEXT_BYTE)?;
        let lowered = match grammar.syntax {
            Syntax::JsonSchema | Syntax::LenientJsonSchema => {
                self.has_schema = true;
                let is_lenient = grammar.syntax == Syntax::LenientJsonSchema;
                GrammarWithLexer::from_json_schema(schema::lower(
                    text,
                    is_lenient,
                    &mut self.budget,
                )?)
            }
            Syntax::Gbnf => GrammarWithLexer::from_lark(gbnf::lower(text, self)?),
            Syntax::Regex => {
                pattern::charge(text, &mut self.budget)?;
                let regex = pattern::with_ascii_classes(text)
                    .map_err(|why| GrammarError::invalid(format!("its regex is refused: {why}")))?;
                GrammarWithLexer::from_lark(format!("start: /(?:{regex})/"))
            }
            Syntax::Lark => GrammarWithLexer::from_lark(lark::lower(grammar, self)?),
        };
        let name = format!("part{index}");
        self.grammars[index] = GrammarWithLexer { name: Some(name.clone()), ..lowered };
        self.depth -= 1;
        Ok(name)
    }
}
