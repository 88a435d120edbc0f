//! Compiles a grammar within a number of bytes. That number sets all of llguidance's limits and
//! the stack's size, and so bounds the time too.

use std::collections::HashSet;
use std::sync::Arc;
use std::thread;

use llguidance::Logger;
use llguidance::api::{GrammarInit, ParserLimits, TopLevelGrammar};
use llguidance::earley::{CGrammar, CSymIdx};

use super::lower::Lowering;
use super::parser::{Next, Parser};
use super::token_set::TokenSet;
use super::{Grammar, GrammarError, Syntax, trie};
use crate::tokenizer::Tokenizer;

/// What any grammar takes while it is compiled: the lexer of Lark itself, and the slices' regexes.
const FIXED_BYTES: usize = 256 << 10;
/// What a unit of llguidance's fuel may allocate: while the lexer's expressions are built and
/// copied, and while it takes derivatives.
const BUILDING_FUEL_BYTES: usize = 40;
const FUEL_BYTES: usize = 16;
/// llguidance's own limit for the lexer's fuel in one step.
const MAX_STEP_FUEL: usize = 200_000;
/// A symbol and its rules, before and after the grammar is optimized.
const SYMBOL_BYTES: usize = 1536;
/// A symbol and an element of a rule, once compiled.
const KEPT_SYMBOL_BYTES: usize = 768;
const KEPT_ELEMENT_BYTES: usize = 64;
/// Symbols have ids of 16 bits.
const MAX_SYMBOLS: usize = 60_000;
/// The compiler recurses along chains of rules and references, by this much for each counted byte.
const STACK_BYTES: usize = if cfg!(debug_assertions) { 8 } else { 2 };
const MIN_STACK_BYTES: usize = 2 << 20;

pub(super) struct Compiled {
    pub parser: Parser,
    /// No less than it holds beside its lexer and its history.
    pub bytes: usize,
    /// What one step may add to the lexer.
    pub step_bytes: usize,
    pub counted_characters: usize,
    pub has_schema: bool,
    /// `None` if no rule matches a whole token.
    pub named_tokens: Option<TokenSet>,
}

pub(super) fn compile(
    grammar: &Grammar,
    tokenizer: Option<&Tokenizer>,
    max_bytes: usize,
) -> Result<Compiled, GrammarError> {
    let room = max_bytes.checked_sub(FIXED_BYTES).ok_or(GrammarError::NoRoom)?;
    // At least a quarter is left for the lexer.
    let lowering = Lowering::of(grammar, tokenizer, room / 4 * 3)?;
    let Lowering { budget, tokens, has_schema, grammars, .. } = lowering;
    let step_fuel = (room / 4 / FUEL_BYTES).min(MAX_STEP_FUEL);
    let limits = ParserLimits {
        initial_lexer_fuel: ((room - budget.spent) / BUILDING_FUEL_BYTES) as u64,
        step_lexer_fuel: step_fuel as u64,
        max_grammar_size: (room / SYMBOL_BYTES).min(MAX_SYMBOLS),
        // The parser and the matcher count these, by their work and their bytes.
        max_items_in_row: usize::MAX,
        step_max_items: usize::MAX / 2,
        max_lexer_states: usize::MAX,
        precompute_large_lexemes: false,
        verbose_errors: false,
    };
    let source = TopLevelGrammar { grammars, max_tokens: None };
    let stack_bytes = MIN_STACK_BYTES + STACK_BYTES * budget.spent;
    let compiler = thread::Builder::new().name("grammar".into()).stack_size(stack_bytes);
    let syntax = grammar.syntax;
    let compiler = compiler.spawn(move || build(source, syntax, limits));
    let outcome = compiler.map_err(|_| GrammarError::NoRoom)?.join();
    let (parser, rule_bytes) = outcome.unwrap_or(Err(GrammarError::Panicked))?;
    Ok(Compiled {
        // The grammar and the lexer each keep a copy of the first expressions.
        bytes: rule_bytes + parser.lexer_bytes(),
        parser,
        step_bytes: step_fuel * FUEL_BYTES,
        counted_characters: budget.counted_characters,
        has_schema,
        named_tokens: tokens.has_rules.then_some(tokens.named),
    })
}

/// The parser, and the bytes of its rules.
fn build(
    source: TopLevelGrammar,
    syntax: Syntax,
    limits: ParserLimits,
) -> Result<(Parser, usize), GrammarError> {
    let refusal = |reason: &str| match syntax {
        _ if ["too big", "too large", "fuel"].iter().any(|it| reason.contains(it)) => {
            GrammarError::NoRoom
        }
        _ if reason.contains("egex is empty") => GrammarError::schema(
            "a `pattern` or `format` allows no string of its length, or is too hard to tell",
        ),
        Syntax::JsonSchema | Syntax::LenientJsonSchema => GrammarError::schema(reason),
        Syntax::Gbnf | Syntax::Regex | Syntax::Lark => GrammarError::invalid(reason),
    };
    let slices = trie::slice_patterns();
    let source = GrammarInit::Serialized(source);
    let grammar = source.to_cgrammar(None, &mut Logger::new(0, 0), limits.clone(), slices);
    let grammar = grammar.map_err(|error| refusal(&super::shortened(error)))?;
    let symbols = used_symbols(&grammar);
    let has_attribute = |&symbol: &CSymIdx| {
        let data = grammar.sym_data(symbol);
        data.sym_flags.capture() || data.sym_flags.stop_capture() || data.props.temperature != 0.0
    };
    if !grammar.lexer_spec().can_rollback() || symbols.iter().any(has_attribute) {
        return Err(refusal("the only attributes of a rule are `lazy` and `suffix=`"));
    }
    let elements: usize =
        symbols.iter().flat_map(|&it| rules(&grammar, it)).map(|it| it.len() + 2).sum();
    let rule_bytes = symbols.len() * KEPT_SYMBOL_BYTES + elements * KEPT_ELEMENT_BYTES;
    if !can_all_end(&grammar, symbols) {
        return Err(refusal("a rule or `$ref` leads only to itself, and so allows no text"));
    }
    let mut parser = Parser::new(Arc::clone(&grammar), limits)?;
    if !parser.may_end() && parser.look_ahead(|cursor| cursor.next_bytes())? == Next::None {
        return Err(refusal("it allows no text"));
    }
    Ok((parser, rule_bytes))
}

fn rules(grammar: &CGrammar, symbol: CSymIdx) -> impl Iterator<Item = &[CSymIdx]> {
    grammar.rules_of(symbol).iter().map(|&rule| grammar.rule_rhs(rule).0)
}

/// Each before the one that first leads to it.
fn used_symbols(grammar: &CGrammar) -> Vec<CSymIdx> {
    let mut seen = HashSet::from([grammar.start()]);
    let mut symbols = vec![grammar.start()];
    let mut next = 0;
    while let Some(&symbol) = symbols.get(next) {
        symbols.extend(rules(grammar, symbol).flatten().filter(|&&it| seen.insert(it)));
        next += 1;
    }
    symbols.reverse();
    symbols
}

/// Whether each symbol derives some text. An answer could never leave one that does not.
fn can_all_end(grammar: &CGrammar, mut open: Vec<CSymIdx>) -> bool {
    let mut can_end = vec![false; 1 << u16::BITS];
    loop {
        let count = open.len();
        open.retain(|&symbol| {
            let data = grammar.sym_data(symbol);
            can_end[symbol.as_index()] = data.is_terminal
                || data.is_nullable
                || rules(grammar, symbol).any(|rule| rule.iter().all(|it| can_end[it.as_index()]));
            !can_end[symbol.as_index()]
        });
        if open.len() == count {
            return open.is_empty();
        }
    }
}
