//! The expected texts are Jinja2's, from `scripts/make_text_fixtures.py`.

use crate::chat::ChatTemplate;
use crate::{Limits, Message, TextError};

fn render(template: &str, bytes: usize) -> Result<String, TextError> {
    let template = ChatTemplate::new("t".into(), template, Default::default());
    template
        .render(&[Message::user("a"), Message::assistant("b")], Limits { bytes, ..Limits::NONE })
}

#[test]
fn containers_change_and_floats_print_as_in_jinja2() {
    let path = concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/fixtures/text/jinja2.json");
    let fixture = std::fs::read_to_string(path).unwrap();
    for (template, expected) in serde_json::from_str::<Vec<(String, String)>>(&fixture).unwrap() {
        assert_eq!(
            render(&template, 1 << 20).map_err(|it| it.to_string()),
            Ok(expected),
            "{template}"
        );
    }
}

#[test]
fn a_value_that_holds_itself_or_nests_without_end_is_an_error() {
    let looped = |body: &str| format!("{{% for i in range(99999) %}}{body}{{% endfor %}}");
    for (statements, named) in [
        ("{% set n.a = n %}".into(), "hold itself"),
        ("{% set n.a, n.b = 1, [{'k': (n,)}] %}".into(), "hold itself"),
        ("{% set m = namespace(n=n) %}{% set n.a = m %}".into(), "hold itself"),
        ("{% set n.a = [] %}{% set _ = n.a.append(n) %}".into(), "hold itself"),
        ("{% set l = [] %}{% set _ = l.append([l]) %}{{ l }}".into(), "hold itself"),
        ("{% set d = {} %}{% set _ = d.update(k=d) %}{{ d }}".into(), "hold itself"),
        ("{% for i in [1, 2, n] %}{% set n.a = loop %}{% endfor %}".into(), "`loop`"),
        (looped("{% set n.a = [n.a] %}"), "nest more than"),
        (
            looped("{% set t = n.a or n %}{% set t.b = namespace(c=1) %}{% set n.a = t.b %}"),
            "nest more than",
        ),
        (
            looped("{% set t = n.a or [] %}{% set _ = t.append([1]) %}{% set n.a = t[-1] %}"),
            "nest more than",
        ),
    ] {
        let template = format!("{{% set n = namespace(a=0) %}}{statements}{{{{ n }}}}");
        let error = render(&template, usize::MAX).unwrap_err().to_string();
        assert!(error.contains(named), "{template}: {error}");
    }
    // A view of the namespace is stored as what it shows then.
    let view = "{% set n = namespace(a=0) %}{% set n.a = n | items %}{{ n.a }}";
    assert_eq!(render(view, usize::MAX).unwrap(), "[('a', 0)]");
}

#[test]
fn an_endless_loop_is_not_taken_for_a_lack_of_memory() {
    for body in [
        "",
        "x",
        "{{ a }}",
        "{% set n.a = n.a + 1 %}",
        "{% if messages[0].role in 'abc' %}{% endif %}",
    ] {
        let template = format!(
            "{{% set n = namespace(a=0) %}}{{% for a in range(9999) %}}{{% for b in range(9999) -%}}\
             {body}{{% endfor %}}{{% endfor %}}"
        );
        let error = render(&template, 1 << 20).unwrap_err().to_string();
        assert!(error.contains("still looping"), "{body}: {error}");
    }
}
