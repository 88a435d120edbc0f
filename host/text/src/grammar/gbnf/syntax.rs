//! Parses GBNF by recursive descent.

use std::collections::HashMap;
use std::fmt::Display;

use regex_syntax::hir::{ClassUnicode, ClassUnicodeRange};

use super::{Node, NodeId};
use crate::grammar::GrammarError;
use crate::grammar::lark::LITERAL_BYTE;
use crate::grammar::lower::{Budget, Lowering};

const MAX_NESTING: usize = 200;
/// Lark's counts are signed, and the largest stands for no limit.
const MAX_COUNT: u32 = 1 << 30;

/// The nodes, and the rule `root`.
pub(super) fn parse(
    text: &str,
    lowering: &mut Lowering<'_>,
) -> Result<(Vec<Node>, NodeId), GrammarError> {
    let mut parser =
        Parser { text, rest: text, lowering, nodes: Vec::new(), rules: HashMap::new(), nesting: 0 };
    parser.skip_space(true);
    while !parser.rest.is_empty() {
        parser.rule()?;
    }
    let is_undefined = |rule: &Rule<'_>| parser.nodes[rule.id].children().is_empty();
    let undefined = parser.rules.iter().filter(|(_, rule)| is_undefined(rule));
    if let Some((name, rule)) = undefined.min_by_key(|(_, rule)| rule.id) {
        parser.rest = rule.first_use;
        return Err(parser.error(format_args!("the rule `{name}` is not defined")));
    }
    let root = parser.rules.get("root");
    let root =
        root.ok_or_else(|| GrammarError::invalid("it has no rule `root`, where it starts"))?;
    Ok((parser.nodes, root.id))
}

struct Rule<'a> {
    id: NodeId,
    /// The text from there on.
    first_use: &'a str,
}

struct Parser<'a, 'b> {
    text: &'a str,
    rest: &'a str,
    lowering: &'a mut Lowering<'b>,
    nodes: Vec<Node>,
    rules: HashMap<&'a str, Rule<'a>>,
    /// The parentheses that are open.
    nesting: usize,
}

impl<'a> Parser<'a, '_> {
    fn rule(&mut self) -> Result<(), GrammarError> {
        let name = self.take_while(is_in_name);
        if name.is_empty() {
            return Err(self.expected("the name of a rule"));
        }
        let id = self.rule_id(name)?;
        if !self.nodes[id].children().is_empty() {
            return Err(self.error(format_args!("the rule `{name}` is defined twice")));
        }
        self.skip_space(false);
        self.expect("::=")?;
        self.nodes[id] = Node::Choice(self.alternatives()?);
        if !self.rest.is_empty() && !self.rest.starts_with(['\r', '\n']) {
            return Err(self.expected("the end of the line"));
        }
        self.skip_space(true);
        Ok(())
    }

    fn rule_id(&mut self, name: &'a str) -> Result<NodeId, GrammarError> {
        if let Some(rule) = self.rules.get(name) {
            return Ok(rule.id);
        }
        let id = self.add(Node::Choice(Vec::new()))?;
        self.rules.insert(name, Rule { id, first_use: self.rest });
        Ok(id)
    }

    fn alternatives(&mut self) -> Result<Vec<NodeId>, GrammarError> {
        let mut alternatives = Vec::new();
        while alternatives.is_empty() || self.eat("|") {
            self.skip_space(true);
            let mut items = Vec::new();
            while let Some(item) = self.atom()? {
                items.push(self.repetitions(item)?);
            }
            alternatives.push(match items[..] {
                [] => self.add(Node::Text(String::new()))?,
                [item] => item,
                _ => self.add(Node::Sequence(items))?,
            });
        }
        Ok(alternatives)
    }

    fn atom(&mut self) -> Result<Option<NodeId>, GrammarError> {
        let node = if self.eat("\"") {
            let mut text = String::new();
            while !self.eat("\"") {
                let character = char::from_u32(self.code_point()?);
                text.push(character.ok_or_else(|| self.error("that escape is no character"))?);
            }
            self.lowering.budget.charge(text.len(), LITERAL_BYTE)?;
            Node::Text(text)
        } else if self.eat("[") {
            Node::Class(self.class()?)
        } else if self.eat(".") {
            Node::Class(ClassUnicode::new([ClassUnicodeRange::new('\0', char::MAX)]))
        } else if self.rest.starts_with(['<', '!']) {
            self.tokens()?
        } else if self.eat("(") {
            return self.group().map(Some);
        } else if self.rest.starts_with(is_in_name) {
            let name = self.take_while(is_in_name);
            self.lowering.budget.charge(1, Budget::NODE / 2)?;
            return self.rule_id(name).map(Some);
        } else {
            return Ok(None);
        };
        self.add(node).map(Some)
    }

    fn group(&mut self) -> Result<NodeId, GrammarError> {
        if self.nesting == MAX_NESTING {
            return Err(self.error(format_args!("parentheses nest over {MAX_NESTING} deep")));
        }
        self.nesting += 1;
        let alternatives = self.alternatives()?;
        self.nesting -= 1;
        self.expect(")")?;
        match alternatives[..] {
            [only] => Ok(only),
            _ => self.add(Node::Choice(alternatives)),
        }
    }

    fn class(&mut self) -> Result<ClassUnicode, GrammarError> {
        let is_negated = self.eat("^");
        let mut ranges = Vec::new();
        while !self.eat("]") {
            let first = self.code_point()?;
            let is_range = !self.rest.starts_with("-]") && self.eat("-");
            let last = if is_range { self.code_point()? } else { first };
            if last < first {
                return Err(self.error("a range of characters ends before it starts"));
            }
            self.lowering.budget.charge(1, Budget::NODE / 2)?;
            // Surrogates and what lies past the last character cannot be in UTF-8.
            let first = char::from_u32(first).or((first < 0xe000).then_some('\u{e000}'));
            let last =
                char::from_u32(last).unwrap_or(if last < 0xe000 { '\u{d7ff}' } else { char::MAX });
            let first = first.filter(|&first| first <= last);
            ranges.extend(first.map(|first| ClassUnicodeRange::new(first, last)));
        }
        let mut class = ClassUnicode::new(ranges);
        if is_negated {
            class.negate();
        }
        if class.ranges().is_empty() {
            Err(self.error("a class matches no character"))
        } else {
            Ok(class)
        }
    }

    fn tokens(&mut self) -> Result<Node, GrammarError> {
        let is_negated = self.eat("!");
        let end = self.rest.find('>').filter(|_| self.rest.starts_with('<'));
        let end = end.ok_or_else(|| self.expected("a token, such as <name> or <[12]>"))?;
        let (rule, rest) = self.rest.split_at(end + 1);
        self.lowering.budget.charge(rule.len(), LITERAL_BYTE)?;
        let set = self.lowering.tokens.resolve(rule, is_negated).map_err(|why| self.error(why))?;
        self.rest = rest;
        Ok(Node::Tokens(set))
    }

    /// `item` with the operators that follow it.
    fn repetitions(&mut self, mut item: NodeId) -> Result<NodeId, GrammarError> {
        loop {
            self.skip_space(self.nesting > 0);
            let (min, max) = match () {
                () if self.eat("*") => (0, None),
                () if self.eat("+") => (1, None),
                () if self.eat("?") => (0, Some(1)),
                () if self.eat("{") => self.bounds()?,
                () => return Ok(item),
            };
            // Lark has no count of 0.
            item = self.add(match max {
                Some(0) => Node::Text(String::new()),
                _ => Node::Repeat { item, min, max },
            })?;
        }
    }

    fn bounds(&mut self) -> Result<(u32, Option<u32>), GrammarError> {
        let min = self.count()?.ok_or_else(|| self.expected("a number"))?;
        let max = if self.eat(",") { self.count()? } else { Some(min) };
        self.expect("}")?;
        match max {
            Some(max) if max < min => Err(self.error(format_args!("{{{min},{max}}} counts down"))),
            _ => Ok((min, max)),
        }
    }

    fn count(&mut self) -> Result<Option<u32>, GrammarError> {
        self.skip_space(self.nesting > 0);
        let digits = self.take_while(|it| it.is_ascii_digit());
        self.skip_space(self.nesting > 0);
        match digits.parse() {
            _ if digits.is_empty() => Ok(None),
            Ok(count @ ..=MAX_COUNT) => Ok(Some(count)),
            _ => Err(self.error(format_args!("a repetition may count to {MAX_COUNT}"))),
        }
    }

    /// The next character of a string or a class.
    fn code_point(&mut self) -> Result<u32, GrammarError> {
        let is_escaped = self.eat("\\");
        let mut characters = self.rest.chars();
        let character = characters.next().ok_or_else(|| self.expected("a closing `\"` or `]`"))?;
        self.rest = characters.as_str();
        let digits = match character {
            _ if !is_escaped => return Ok(character.into()),
            '\\' | '"' | '[' | ']' | '-' => return Ok(character.into()),
            't' => return Ok('\t'.into()),
            'r' => return Ok('\r'.into()),
            'n' => return Ok('\n'.into()),
            'x' => 2,
            'u' => 4,
            'U' => 8,
            _ => {
                return Err(self.error(format_args!("\\{} is no escape", character.escape_debug())));
            }
        };
        let hex = self.rest.get(..digits).filter(|hex| !hex.starts_with('+'));
        let code = hex.and_then(|hex| u32::from_str_radix(hex, 16).ok());
        let code = code.ok_or_else(|| self.expected(&format!("{digits} hexadecimal digits")))?;
        self.rest = &self.rest[digits..];
        Ok(code)
    }

    fn add(&mut self, node: Node) -> Result<NodeId, GrammarError> {
        // An inner node is a definition, and an atom of another.
        let is_leaf = matches!(node, Node::Text(_) | Node::Class(_) | Node::Tokens(_));
        self.lowering.budget.charge(if is_leaf { 1 } else { 3 }, Budget::NODE)?;
        self.nodes.push(node);
        Ok(self.nodes.len() - 1)
    }

    /// Skips blanks and comments, and line ends too if they cannot end a rule here.
    fn skip_space(&mut self, crosses_lines: bool) {
        let is_line_end = |it| it == '\r' || it == '\n';
        loop {
            self.take_while(|it| it == ' ' || it == '\t' || (crosses_lines && is_line_end(it)));
            if !self.eat("#") {
                return;
            }
            self.take_while(|it| !is_line_end(it));
        }
    }

    fn take_while(&mut self, is_taken: impl Fn(char) -> bool) -> &'a str {
        let length = self.rest.len() - self.rest.trim_start_matches(is_taken).len();
        let taken;
        (taken, self.rest) = self.rest.split_at(length);
        taken
    }

    fn eat(&mut self, prefix: &str) -> bool {
        self.rest.strip_prefix(prefix).map(|rest| self.rest = rest).is_some()
    }

    fn expect(&mut self, prefix: &str) -> Result<(), GrammarError> {
        if self.eat(prefix) { Ok(()) } else { Err(self.expected(&format!("`{prefix}`"))) }
    }

    fn expected(&self, what: &str) -> GrammarError {
        match self.rest.chars().next() {
            Some(found) => self.error(format_args!("expected {what}, and found {found:?}")),
            None => self.error(format_args!("expected {what}, and the text ends")),
        }
    }

    fn error(&self, reason: impl Display) -> GrammarError {
        let line = self.text[..self.text.len() - self.rest.len()].split('\n').count();
        GrammarError::invalid(format_args!("line {line}: {reason}"))
    }
}

fn is_in_name(character: char) -> bool {
    character.is_ascii_alphanumeric() || character == '-' || character == '_'
}
