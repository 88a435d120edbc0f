//! The syntax, filters and functions that transformers gives a chat template.

use std::fmt::Write;
use std::sync::Arc;

use minijinja::syntax::SyntaxConfig;
use minijinja::value::{Kwargs, Value, ValueKind};
use minijinja::{Environment, Error, ErrorKind, State};

use crate::python::{self, Store};
use crate::template_limits::{Allowance, charge, charge_for_text, python_method};
use crate::tojson::tojson;

/// The most that a byte of a time format prints: `%+` gives 35.
const TIME_BYTES_PER_BYTE: usize = 18;

pub(crate) fn environment(
    fuel: u64,
    allowance: &Arc<Allowance>,
    store: &Arc<Store>,
) -> Result<Environment<'static>, Error> {
    let mut jinja = Environment::new();
    jinja.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
    jinja.set_fuel(Some(fuel));
    let for_methods = Arc::clone(allowance);
    let store = Arc::clone(store);
    jinja.set_unknown_method_callback(move |state, value, method, args| {
        python::call_on_copy(&store, state, value, method, args)
            .unwrap_or_else(|| python_method(state, value, method, args, &for_methods))
    });
    let allowance = Arc::clone(allowance);
    jinja.add_filter("tojson", move |state: &State, value: &Value, options: Kwargs| {
        tojson(state, value, options, &allowance)
    });
    // Templates ask whether `tools` is iterable, and in Python `None` is not.
    jinja.add_test("iterable", |value: &Value| {
        value.kind() != ValueKind::None && value.try_iter().is_ok()
    });
    jinja.add_function("raise_exception", |state: &State, message: &Value| -> Result<(), Error> {
        charge_for_text(state, message, 1)?;
        Err(Error::new(ErrorKind::InvalidOperation, message.to_string()))
    });
    jinja.add_function("strftime_now", strftime_now);
    Ok(jinja)
}

fn strftime_now(state: &State, format: &str) -> Result<String, Error> {
    charge(state, format.len() * TIME_BYTES_PER_BYTE)?;
    let mut text = String::new();
    write!(text, "{}", chrono::Local::now().format(format))
        .map_err(|_| Error::new(ErrorKind::InvalidOperation, format!("time format {format:?}")))?;
    Ok(text)
}
