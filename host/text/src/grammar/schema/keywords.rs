//! The keywords that hold no schemas. One that JSON Schema does not define is an annotation, as its
//! specification says, and constrains nothing.

use serde_json::{Value, json};

use super::{Object, Rewriter, Size};
use crate::grammar::lark::LITERAL_BYTE;
use crate::grammar::lower::Budget;
use crate::grammar::{GrammarError, pattern};

/// What constrains a value in some draft or common validator, and no grammar here can follow.
const UNSUPPORTED: &str = "not if then else contains minContains maxContains dependencies \
    dependentRequired dependentSchemas unevaluatedItems unevaluatedProperties $dynamicRef \
    $recursiveRef divisibleBy extends disallow formatMinimum formatMaximum formatExclusiveMinimum \
    formatExclusiveMaximum";
const TYPES: &str = "null boolean integer number string array object";
/// The formats that llguidance knows.
const FORMATS: &str = "date-time time date duration email hostname ipv4 ipv6 uuid uri";
/// Formats that any value of their type has: OpenAPI's, and Pydantic's for paths.
const FREE_FORMATS: &str =
    "password binary path file-path directory-path textarea float double int32 int64";
/// Pydantic's, which end in the version.
const UUID_FORMATS: &str = "uuid1 uuid3 uuid4 uuid5 uuid6 uuid7 uuid8";
const BASE64: &str = "^(?:[A-Za-z0-9+/]{4})*(?:[A-Za-z0-9+/]{2}==|[A-Za-z0-9+/]{3}=)?$";
/// llguidance's formats also allow leap seconds, the year 0, and 29 February in every year.
const DATE: &str = concat!(
    r"(?:[1-9]\d{3}-(?:(?:0[1-9]|1[0-2])-(?:0[1-9]|1\d|2[0-8])|(?:0[13-9]|1[0-2])-(?:29|30)",
    r"|(?:0[13578]|1[02])-31)",
    r"|(?:[1-9]\d(?:0[48]|[2468][048]|[13579][26])|(?:[2468][048]|[13579][26])00)-02-29)",
);
const TIME: &str =
    r"(?:[01]\d|2[0-3]):[0-5]\d:[0-5]\d(?:\.\d{1,9})?(?:Z|[+-](?:[01]\d|2[0-3]):[0-5]\d)";
/// A date and a time in nanoseconds with an offset. Without a limit the fraction need never end.
const MAX_TIME_LENGTH: u64 = 35;
/// The parser's history of an answer this long would pass the most that a grammar gets. So a larger
/// maximum holds without being counted.
const MAX_COUNT: f64 = (1 << 21) as f64;
/// llguidance keeps numbers as doubles, and writes a regex for each of their digits.
const MAX_NUMBER: f64 = (1_u64 << 53) as f64 - 1.0;
const MIN_FRACTION: f64 = 1e-15;

fn is_among(words: &str, word: &str) -> bool {
    words.split_whitespace().any(|it| it == word)
}

impl<'a> Rewriter<'a> {
    pub(super) fn copy_scalar_keywords(
        &mut self,
        schema: &Object,
        own: &mut Object,
    ) -> Result<(), GrammarError> {
        for (keyword, value) in schema {
            let keyword = keyword.as_str();
            let kept = match keyword {
                "type" => self.types(value)?,
                "minLength" | "minItems" | "minProperties" => self.count(keyword, value, true)?,
                "maxLength" | "maxItems" | "maxProperties" => self.count(keyword, value, false)?,
                "exclusiveMinimum" | "exclusiveMaximum" if value.is_boolean() => {
                    Some(value.clone())
                }
                "minimum" | "exclusiveMinimum" => self.bound(keyword, value, 1.0)?,
                "maximum" | "exclusiveMaximum" => self.bound(keyword, value, -1.0)?,
                "multipleOf" => self.divisor(value)?,
                "pattern" => self.string_pattern(value, schema)?,
                "uniqueItems" if *value == false || schema.get("maxItems") == Some(&json!(1)) => {
                    None
                }
                _ if keyword == "uniqueItems" || is_among(UNSUPPORTED, keyword) => {
                    self.refuse(keyword, "is not supported").map(|()| None)?
                }
                _ => None,
            };
            own.extend(kept.map(|value| (keyword.to_owned(), value)));
        }
        let lengths = ["minLength", "maxLength"].map(|it| own.get(it).and_then(Value::as_u64));
        self.budget.count_characters(lengths.into_iter().flatten().max().unwrap_or(0));
        schema.get("format").map_or(Ok(()), |format| self.copy_format(format, own))
    }

    fn types(&self, value: &Value) -> Result<Option<Value>, GrammarError> {
        let names = value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice);
        if !names.iter().all(|name| name.as_str().is_some_and(|name| is_among(TYPES, name))) {
            self.refuse("type", format_args!("must be among: {TYPES}"))?;
            return Ok(None);
        }
        // Each copy of a name would compile all that lies below it again.
        let distinct = TYPES.split(' ').filter(|&name| names.iter().any(|it| it == name));
        Ok(Some(distinct.collect()))
    }

    fn count(
        &self,
        keyword: &str,
        value: &Value,
        is_min: bool,
    ) -> Result<Option<Value>, GrammarError> {
        match value.as_f64().filter(|&count| count >= 0.0 && count.fract() == 0.0) {
            Some(count) if count <= MAX_COUNT => Ok(Some(json!(count as u64))),
            Some(_) if is_min => self.refuse(keyword, "is too large").map(|()| None),
            Some(_) => Ok(None),
            None => Err(self.malformed(keyword, "a whole number, 0 or more")),
        }
    }

    /// Moves an extreme bound inwards. `sign` is 1 for a lower bound, and -1 for an upper one.
    fn bound(
        &mut self,
        keyword: &str,
        value: &Value,
        sign: f64,
    ) -> Result<Option<Value>, GrammarError> {
        self.budget.charge(4, Budget::NODE)?;
        let lower = sign * value.as_f64().ok_or_else(|| self.malformed(keyword, "a number"))?;
        let lower = match lower {
            _ if lower > MAX_NUMBER => return self.refuse(keyword, "is too large").map(|()| None),
            _ if lower.abs() >= MIN_FRACTION => lower.max(-MAX_NUMBER),
            _ if lower > 0.0 => MIN_FRACTION,
            _ => return Ok(Some(json!(0))),
        };
        Ok(Some(json!(sign * lower)))
    }

    fn divisor(&self, value: &Value) -> Result<Option<Value>, GrammarError> {
        let divisor = value.as_f64().filter(|&divisor| divisor > 0.0);
        let divisor = divisor.ok_or_else(|| self.malformed("multipleOf", "a number above 0"))?;
        // The lexer keeps a remainder of the digits, in 32 bits.
        match divisor.to_string().len() <= 8 {
            true => Ok(Some(value.clone())),
            false => self.refuse("multipleOf", "has too many digits").map(|()| None),
        }
    }

    /// The look-aheads that Zod and Pydantic write are left out, where the rest implies them.
    fn string_pattern(
        &mut self,
        value: &Value,
        schema: &Object,
    ) -> Result<Option<Value>, GrammarError> {
        const EMAIL_DOTS: &str = r"^(?!\.)(?!.*\.\.)";
        const DECIMAL: &str = r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$";
        let pattern = value.as_str().ok_or_else(|| self.malformed("pattern", "a string"))?;
        let is_email = schema.get("format").is_some_and(|format| format == "email");
        let pattern = match pattern.strip_prefix(EMAIL_DOTS) {
            Some(rest) if is_email => format!("^{rest}"),
            _ if pattern == DECIMAL => r"^[+-]?\d{1,20}(\.\d{1,20})?$".to_owned(),
            _ => pattern.to_owned(),
        };
        // It is parsed before `is_usable` counts it.
        pattern::charge(&pattern, &mut self.budget.clone())?;
        let pattern = pattern::from_javascript(&pattern);
        Ok(self.is_usable("pattern", &pattern)?.then(|| pattern::for_json_string(&pattern).into()))
    }

    pub(super) fn is_usable(&mut self, keyword: &str, regex: &str) -> Result<bool, GrammarError> {
        // llguidance tries whether each can match at all.
        self.budget.charge(8, Budget::NODE)?;
        pattern::charge(regex, self.budget)?;
        match pattern::with_ascii_classes(regex) {
            Ok(_) => Ok(true),
            Err(why) => self.refuse(keyword, format_args!("is refused: {why}")).map(|()| false),
        }
    }

    fn copy_format(&mut self, format: &Value, own: &mut Object) -> Result<(), GrammarError> {
        let name = match format.as_str().ok_or_else(|| self.malformed("format", "a string"))? {
            "url" | "uri-reference" | "iri" | "iri-reference" => "uri",
            "idn-email" => "email",
            "idn-hostname" => "hostname",
            "ipvanyaddress" => "ipv4",
            name => name,
        };
        let may_be_string = own.get("type").and_then(Value::as_array);
        let may_be_string = may_be_string.is_none_or(|types| types.iter().any(|it| it == "string"));
        let pattern = match name {
            "date" => Some(format!("^{DATE}$")),
            "time" => Some(format!("^{TIME}$")),
            "date-time" => Some(format!("^{DATE}T{TIME}$")),
            "base64" | "byte" => Some(BASE64.to_owned()),
            _ if is_among(UUID_FORMATS, name) => {
                let rest = "[0-9a-f]{3}-[89ab][0-9a-f]{3}-[0-9a-f]{12}";
                Some(format!("^[0-9a-f]{{8}}-[0-9a-f]{{4}}-{}{rest}$", &name["uuid".len()..]))
            }
            _ => None,
        };
        self.budget.charge(16, Budget::NODE)?;
        if let Some(pattern) = pattern.filter(|_| !own.contains_key("pattern")) {
            own.insert("pattern".into(), pattern.into());
        } else if is_among(FORMATS, name) {
            own.insert("format".into(), name.into());
            if name.ends_with("time") && !own.contains_key("minLength") {
                own.entry("maxLength").or_insert(MAX_TIME_LENGTH.into());
            }
        } else if may_be_string && !is_among(FREE_FORMATS, name) && !own.contains_key("pattern") {
            // Beside a pattern, an unknown format is that pattern's name.
            self.refuse("format", format_args!("{format} is not among: {FORMATS}"))?;
        }
        Ok(())
    }

    /// The schema that allows only `values`.
    pub(super) fn constants(
        &mut self,
        keyword: &str,
        values: &'a [Value],
    ) -> Result<(Value, Size), GrammarError> {
        let sizes: Result<Vec<_>, _> = values.iter().map(|it| self.constant(keyword, it)).collect();
        let size = Size::any_of(sizes?);
        Ok((json!({"enum": values}), size))
    }

    fn constant(&mut self, keyword: &str, value: &Value) -> Result<Size, GrammarError> {
        let size = value.as_f64().unwrap_or_default().abs();
        if size != 0.0 && !(MIN_FRACTION..=MAX_NUMBER).contains(&size) {
            return Err(
                self.error(format_args!("`{keyword}` has {value}, which is too long a number"))
            );
        }
        self.budget.charge(value.as_str().map_or(0, str::len), LITERAL_BYTE)?;
        self.budget.charge(if value.is_object() { 4 } else { 1 }, Budget::NODE / 2)?;
        let items = value.as_array().into_iter().flatten();
        let fields = value.as_object().into_iter().flatten();
        for (name, _) in fields.clone() {
            self.charge_property(name)?;
        }
        let mut children = items.chain(fields.map(|(_, field)| field));
        children.try_fold(Size::LEAF, |size, it| Ok(size.holding(self.constant(keyword, it)?)))
    }
}
