//! The grammar of a run of calls, as a family writes it.

use super::Constraint;
use super::lark::{Lark, any_of};
use crate::chat::family::Family;
use crate::chat::tool::Tool;
use crate::error::Error;

pub(super) struct Calls {
    family: &'static Family,
    /// Any call, from its name on.
    named: String,
    /// The first tool's call, from where the family's head of it ends.
    headless: String,
    /// Further calls, and the end of the run.
    rest: String,
}

impl Calls {
    /// `arguments` has the grammar of each tool's.
    pub fn new(
        constraint: &Constraint,
        lark: &mut Lark,
        arguments: &[String],
    ) -> Result<Self, Error> {
        let family = constraint.family;
        let before_arguments = match family.id {
            Some([pattern, after]) => format!("/{pattern}/ {}", lark.text(after)),
            None if family.is_json() => "\" \"?".to_owned(),
            None => String::new(),
        };
        let after_arguments = frame(lark, family, family.after_arguments);
        // The name's lexeme takes the text that ends it, or one name could hide a longer one.
        let end_of_name = if family.is_json() { "\"" } else { family.after_name };
        let middle = frame(lark, family, &family.after_name[end_of_name.len()..]);
        let middle = lark.optional_rule(&format!("{middle} {before_arguments}"))?;
        let call = |(tool, arguments): (&Tool, &String)| {
            let name = lark.text(&(family.spell_name(tool.name()) + end_of_name));
            format!("{name} {middle} {arguments}")
        };
        let any_call = any_of(constraint.tools.iter().zip(arguments).map(call));
        let named = lark.rule(&format!("{any_call} {after_arguments}"))?;
        let first = arguments.first().map_or("", String::as_str);
        let headless = format!("{before_arguments} {first} {after_arguments}");

        let mut rest = String::new();
        if let Some(between) = family.between.filter(|_| !constraint.is_one_call) {
            rest = format!(
                "({} {named})* ",
                frame(lark, family, &[between, family.before_name].concat())
            );
            if between == "\n" && family.end.is_empty() {
                // A model that ends its line has not yet chosen another call.
                rest += "\"\\n\"?";
            }
        }
        rest += &lark.text(family.end);
        Ok(Self { family, named, headless, rest })
    }

    /// What follows the first `written` bytes of the run. Those end before the name, or else where
    /// the head of the first tool's call does.
    pub fn after(&self, lark: &mut Lark, written: usize) -> Result<String, Error> {
        let Self { family, named, headless, rest } = self;
        lark.rule(&match [family.begin, family.before_name].concat().get(written..) {
            Some(start) => format!("{} {named} {rest}", frame(lark, family, start)),
            None => format!("{headless} {rest}"),
        })
    }
}

/// The text around names and arguments. Where it is JSON, models differ in its white space.
fn frame(lark: &Lark, family: &Family, text: &str) -> String {
    if !family.is_json() {
        return lark.text(text);
    }
    let piece = |piece: &str| {
        let (word, blank) = piece.split_at(piece.trim_end().len());
        let blank = if blank.is_empty() { String::new() } else { lark.text(blank) + "?" };
        format!("{} {blank} ", lark.text(word))
    };
    text.split_inclusive([' ', '\n']).map(piece).collect()
}
