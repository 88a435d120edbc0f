use super::*;

/// Single quotes stand for double ones.
#[track_caller]
fn assert_schema(schema: &str, valid: &[&str], refused: &[&str]) {
    let matcher = compiled(Syntax::JsonSchema, &schema.replace('\'', "\""));
    for text in valid.iter().chain(refused) {
        assert_eq!(accepts(&matcher, &text.replace('\'', "\"")), valid.contains(text), "{text}");
    }
}

#[test]
fn white_space_and_digits_are_bounded() {
    let indented = |width| format!("{{\n{}'a': [1, 2]\n}}", " ".repeat(width));
    let digits = |count| format!("{{'a':0.{}}}", "1".repeat(count));
    let in_string = format!("{{'a':'{}'}}", "1".repeat(30));
    assert_schema(
        "{'type': 'object'}",
        &["{}", &indented(20), &digits(20), &in_string],
        &["[]", " {}", "{} ", "{  }", "{\n\n}", &indented(21), &digits(30)],
    );
}

#[test]
fn a_class_that_excludes_a_quote_or_a_backslash_excludes_its_escape() {
    let schema = r"{'type': 'string', 'pattern': '^[^\']*-[^\\\\]*$'}";
    assert_schema(schema, &[r"'a\n\\-\''"], &[r"'\'-'", r"'-\\'"]);
}

#[test]
fn a_pattern_may_leave_unescaped_what_javascript_does() {
    let schema = |pattern| format!("{{'type': 'string', 'pattern': '{pattern}'}}");
    assert_schema(&schema(r"^[\\w-.]{2,3}@[+-\\d]$"), &["'a-.@-'", "'ab@7'"], &["'a@7'", "'ab@,'"]);
    assert_schema(&schema(r"^[^[\\]][[]$"), &["'a['"], &["'[['", "']['"]);
    assert_schema(&schema(r"^{[a-c]{2}}$"), &["'{ab}'"], &["'ab'", "'{a-}'"]);
}

#[test]
fn pydantic_s_formats_for_uuids_and_base64_are_enforced() {
    let uuid = |version| format!("'0123abcd-0123-{version}123-8123-0123456789ab'");
    assert_schema("{'type': 'string', 'format': 'uuid7'}", &[&uuid(7)], &[&uuid(4)]);
    assert_schema(
        "{'type': 'string', 'format': 'base64'}",
        &["'aGk='", "''"],
        &["'aGk'", "'a==='"],
    );
}

#[test]
fn an_object_gets_only_its_properties_unless_others_are_asked_for() {
    let one = "'properties': {'a': {'type': 'null'}}";
    let both = "{'a':null,'b':1}";
    assert_schema(&format!("{{{one}}}"), &["{}", "{'a':null}"], &[both, "1"]);
    assert_schema(&format!("{{{one}, 'additionalProperties': true}}"), &[both], &["{'a':1}"]);
    assert_schema(&format!("{{{one}, 'required': ['b']}}"), &[both], &["{}"]);
    let extended = "'allOf': [{'$ref': '#/$defs/a~1%20b'}, {'required': ['b']}]";
    let extended = format!("{{'type': 'object', {extended}, '$defs': {{'a/ b': {{{one}}}}}}}");
    assert_schema(&extended, &[both], &["{'a':null}", "{'a':1,'b':1}"]);
}

#[test]
fn what_pydantic_and_zod_write_is_enforced() {
    let pet = |name| {
        format!(
            "{{'type': 'object', 'title': 'T', 'properties': {{
        'kind': {{'const': '{name}', 'default': '{name}', 'type': 'string'}},
        'pal': {{'anyOf': [{{'$ref': '#'}}, {{'type': 'null'}}], 'default': null}}}}}}"
        )
    };
    let pets = format!(
        "{{'$defs': {{'Cat': {}, 'Dog': {}}}, 'discriminator': {{'propertyName': 'kind'}},
        'oneOf': [{{'$ref': '#/$defs/Cat'}}, {{'$ref': '#/$defs/Dog', 'description': 'd'}}]}}",
        pet("cat"),
        pet("dog")
    );
    assert_schema(&pets, &["{'kind':'cat','pal':{'kind':'dog'}}"], &["{}", "{'kind':'cow'}"]);

    let email = r"^(?!\\.)(?!.*\\.\\.)([a-z.]*)[a-z]@([a-z]+\\.)+[a-z]{2,}$";
    let email = format!("{{'type': 'string', 'format': 'email', 'pattern': '{email}'}}");
    assert_schema(&email, &["'a.b@c.de'"], &["'a..b@c.de'", "'.a@c.de'", "'a@c'"]);
    let integer = "{'type': 'integer', 'minimum': -9007199254740991, 'exclusiveMaximum': 1e300}";
    assert_schema(integer, &["-9007199254740991"], &["-9007199254740992", "1.5"]);
    let map = "{'type': 'object', 'propertyNames': {'enum': ['a', 'b']},
        'additionalProperties': {'anyOf': [{'not': {}}, {'type': 'boolean'}]}}";
    assert_schema(map, &["{'b':true}"], &["{'c':true}", "{'a':1}"]);
    let tuple = "{'$schema': 'http://json-schema.org/draft-07/schema#', 'type': 'array',
        'items': [{'oneOf': [{'const': 1}, {'const': 2}]}], 'additionalItems': {'type': 'null'},
        'maxItems': 2.0, 'uniqueItems': false, 'x-note': {'not': 1}}";
    assert_schema(tuple, &["[2,null]"], &["[3]", "[1,1]", "[1,null,null]"]);
    let leap_days = [["'2024-02-29'", "'2000-02-29'"], ["'2023-02-29'", "'1900-02-29'"]];
    assert_schema("{'type': 'string', 'format': 'date'}", &leap_days[0], &leap_days[1]);
    let time = "{'type': 'string', 'format': 'date-time'}";
    let endless = format!("'2024-05-06T07:08:09.{}Z'", "0".repeat(20));
    assert_schema(
        time,
        &["'2024-05-06T07:08:09.123+01:00'"],
        &["'2024-13-01T07:08:09Z'", &endless],
    );
}

#[test]
fn a_keyword_that_cannot_be_enforced_is_named_or_left_out_on_request() {
    for (keyword, value) in [
        ("uniqueItems", "true"),
        ("not", r#"{"type": "null"}"#),
        ("if", "{}"),
        ("contains", "{}"),
        ("dependentRequired", "{}"),
        ("unevaluatedProperties", "false"),
        ("propertyNames", r#"{"maxLength": 3}"#),
        ("format", r#""colour""#),
        ("pattern", r#""^(?!a)""#),
        ("pattern", r#""\\bword""#),
        ("oneOf", r#"[{"type": "integer"}, {"type": "number"}]"#),
        ("oneOf", r#"[{"const": 1}, {"enum": [1.0]}]"#),
        ("$ref", r#""other.json""#),
        ("$ref", r##""#/$defs/none""##),
        ("multipleOf", "1e-20"),
        ("minItems", "1e12"),
        ("type", r#""str""#),
    ] {
        let schema = format!(r#"{{"properties": {{"a": {{"{keyword}": {value}}}}}}}"#);
        let refusal = refusal(Syntax::JsonSchema, &schema);
        let is_named = refusal.contains(&format!("`{keyword}`"));
        assert!(is_named && refusal.ends_with("at #/properties/a"), "{refusal}");
        if ["uniqueItems", "format", "pattern", "oneOf"].contains(&keyword) {
            assert!(accepts(&compiled(Syntax::LenientJsonSchema, &schema), r#"{"a":1}"#));
        }
    }
}

#[test]
fn a_schema_that_is_malformed_or_allows_nothing_is_refused() {
    for (schema, named) in [
        ("{", "not JSON"),
        ("[]", "must be an object"),
        ("false", "no value"),
        (r#"{"maxLength": "3"}"#, "`maxLength`"),
        (r#"{"type": "string", "minLength": 3, "maxLength": 2}"#, "minLength (3)"),
        (r##"{"$ref": "#"}"##, "only to itself"),
        (r##"{"properties": {"a": {"$ref": "#"}}, "required": ["a"]}"##, "only to itself"),
    ] {
        let refusal = refusal(Syntax::JsonSchema, schema);
        assert!(refusal.contains(named), "{refusal}");
    }
}
