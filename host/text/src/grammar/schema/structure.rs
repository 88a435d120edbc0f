//! The keywords that give an object its properties, and an array its items.

use serde_json::Value;

use super::{Mode, Object, Rewriter, Size};
use crate::grammar::GrammarError;
use crate::grammar::lark::LITERAL_BYTE;
use crate::grammar::lower::Budget;

pub(super) const KEYWORDS: [&str; 7] = [
    "properties",
    "required",
    "additionalProperties",
    "patternProperties",
    "propertyNames",
    "items",
    "prefixItems",
];

impl<'a> Rewriter<'a> {
    /// Returns the size of `own`.
    pub(super) fn copy_structure(
        &mut self,
        schema: &'a Object,
        mode: Mode<'a>,
        own: &mut Object,
    ) -> Result<Size, GrammarError> {
        let implied_type = match () {
            () if schema.contains_key("properties") => Some("object"),
            () => schema.contains_key("items").then_some("array"),
        };
        if let Some(name) = implied_type.filter(|_| !mode.is_intersected || mode.tag.is_some()) {
            own.entry("type").or_insert(name.into());
        }
        let types = own.get("type").and_then(Value::as_array).map_or(1, Vec::len);
        let mut size = Size::any_of(std::iter::repeat_n(Size::LEAF, types));
        size.has_divisor = own.contains_key("multipleOf");
        let items = self.copy_items(schema, Mode { tag: None, ..mode }, own)?;
        let properties = self.copy_properties(schema, mode, own)?;
        Ok(items.into_iter().chain(properties).fold(size, Size::holding))
    }

    fn copy_items(
        &mut self,
        schema: &'a Object,
        mode: Mode<'a>,
        own: &mut Object,
    ) -> Result<Vec<Size>, GrammarError> {
        // Before draft 2020-12, a list of `items` was the tuple.
        let is_old = schema.get("items").is_some_and(Value::is_array);
        let [first, rest] =
            if is_old { ["items", "additionalItems"] } else { ["prefixItems", "items"] };
        let mut sizes = Vec::new();
        if let Some(list) = schema.get(first) {
            let tuple: Vec<_>;
            (tuple, sizes) = self.children(first, list, mode)?.into_iter().unzip();
            own.insert("prefixItems".into(), tuple.into());
        }
        if let Some(items) = schema.get(rest) {
            let (items, size) = self.child(format_args!("/{rest}"), items, mode)?;
            own.insert("items".into(), items);
            sizes.push(size.as_wildcard());
        }
        for keyword in ["minItems", "maxItems", "minProperties", "maxProperties"] {
            self.budget.charge_repetition(own.get(keyword).and_then(Value::as_u64).unwrap_or(0))?;
        }
        Ok(sizes)
    }

    fn copy_properties(
        &mut self,
        schema: &'a Object,
        mode: Mode<'a>,
        own: &mut Object,
    ) -> Result<Vec<Size>, GrammarError> {
        let untagged = Mode { tag: None, ..mode };
        let mut sizes = Vec::new();
        let patterns = self.map(schema, "patternProperties")?;
        // A property must also satisfy the pattern that its name matches.
        let inner = Mode { is_intersected: mode.is_intersected || patterns.is_some(), tag: None };
        let mut properties = Object::new();
        for (name, property) in self.map(schema, "properties")?.into_iter().flatten() {
            self.charge_property(name)?;
            let (property, size) =
                self.child(format_args!("/properties/{name}"), property, inner)?;
            properties.insert(name.clone(), property);
            sizes.push(size);
        }

        let named = sizes.iter().copied().fold(Size::LEAF, Size::holding);
        let mut by_pattern = Object::new();
        for (pattern, property) in patterns.into_iter().flatten() {
            if self.is_usable("patternProperties", pattern)? {
                let (property, size) = self.child("/patternProperties", property, inner)?;
                let copies = self.intersection(named, size.as_wildcard())?;
                if copies.is_recursive && !properties.is_empty() {
                    return Err(self.error("`patternProperties` cannot be combined with recursion"));
                }
                // Each two patterns are tried for a name that matches both.
                self.budget.charge(32 * by_pattern.len(), Budget::NODE)?;
                by_pattern.insert(pattern.clone(), property);
                sizes.push(copies);
            }
        }

        let required = self.required(schema, mode.tag)?;
        let mut others = match schema.get("additionalProperties") {
            Some(others) => Some(self.child("/additionalProperties", others, untagged)?),
            None => None,
        };
        let unlisted: Vec<_> =
            required.iter().filter(|&&it| !properties.contains_key(it)).collect();
        for name in &unlisted {
            self.charge_property(name)?;
            self.budget.charge(others.as_ref().map_or(1, |(_, size)| size.nodes), Budget::NODE)?;
        }
        let lists_all =
            ["patternProperties", "propertyNames", "minProperties", "additionalProperties"];
        let lists_all =
            !mode.is_intersected && !lists_all.iter().any(|&it| schema.contains_key(it));
        if lists_all && schema.contains_key("properties") {
            properties.extend(unlisted.into_iter().map(|&name| (name.to_owned(), true.into())));
            others = Some((false.into(), Size::LEAF));
        }

        if let Some(names) = self.property_names(schema)? {
            let any = (true.into(), Size::LEAF);
            let (value, size) = others.replace((false.into(), Size::LEAF)).unwrap_or(any);
            let (map, keys) = match names {
                Names::Listed(names) => (&mut properties, names),
                Names::Matching(pattern) => (&mut by_pattern, vec![pattern]),
            };
            for key in keys {
                self.charge_property(key)?;
                self.budget.charge(size.nodes, Budget::NODE)?;
                map.insert(key.to_owned(), value.clone());
                sizes.push(size.as_wildcard());
            }
        }
        for (keyword, map) in [("properties", properties), ("patternProperties", by_pattern)] {
            own.extend((!map.is_empty()).then(|| (keyword.to_owned(), map.into())));
        }
        own.extend((!required.is_empty()).then(|| ("required".to_owned(), required.into())));
        if let Some((others, size)) = others {
            sizes.extend(others.is_object().then(|| size.as_wildcard()));
            own.insert("additionalProperties".into(), others);
        }
        Ok(sizes)
    }

    /// A name is a lexeme, and has rules for being first and for being left out.
    pub(super) fn charge_property(&mut self, name: &str) -> Result<(), GrammarError> {
        self.budget.charge(name.len(), LITERAL_BYTE)?;
        self.budget.charge(3, Budget::NODE)
    }

    fn map(&self, schema: &'a Object, keyword: &str) -> Result<Option<&'a Object>, GrammarError> {
        let map =
            |it: &'a Value| it.as_object().ok_or_else(|| self.malformed(keyword, "an object"));
        schema.get(keyword).map(map).transpose()
    }

    fn required(
        &self,
        schema: &'a Object,
        tag: Option<&'a str>,
    ) -> Result<Vec<&'a str>, GrammarError> {
        let names = match schema.get("required") {
            Some(names) => strings(names),
            None => Some(Vec::new()),
        };
        match names {
            Some(names) => Ok(names.into_iter().chain(tag).collect()),
            None => {
                self.refuse("required", "must be a list of strings").map(|()| Vec::from_iter(tag))
            }
        }
    }

    /// The names that a map's keys may have, unless they may have any.
    fn property_names(&mut self, schema: &'a Object) -> Result<Option<Names<'a>>, GrammarError> {
        let Some(names) = schema.get("propertyNames") else { return Ok(None) };
        let is_plain = |(keyword, value): &(&String, &Value)| match keyword.as_str() {
            "type" => *value == "string",
            keyword => ["title", "description"].contains(&keyword),
        };
        let constraints = |names: &'a Value| -> Vec<_> {
            let keywords = names.as_object().into_iter().flatten().filter(|it| !is_plain(it));
            keywords.map(|(keyword, value)| (keyword.as_str(), value)).collect()
        };
        let names = match constraints(names)[..] {
            [("$ref", Value::String(pointer))] => self.resolve(pointer).unwrap_or(names),
            _ => names,
        };
        let is_map =
            !schema.contains_key("properties") && !schema.contains_key("patternProperties");
        let names = match constraints(names)[..] {
            [] if *names != false => return Ok(None),
            [("enum", names)] if is_map => strings(names).map(Names::Listed),
            [("pattern", Value::String(pattern))] if is_map => {
                self.is_usable("propertyNames", pattern)?.then_some(Names::Matching(pattern))
            }
            _ => None,
        };
        if names.is_none() {
            self.refuse("propertyNames", "may only hold an `enum` or a `pattern`, in a map")?;
        }
        Ok(names)
    }
}

enum Names<'a> {
    Listed(Vec<&'a str>),
    Matching(&'a str),
}

fn strings(list: &Value) -> Option<Vec<&str>> {
    list.as_array()?.iter().map(Value::as_str).collect()
}
