//! What Jinja2 has from Python and MiniJinja lacks: lists and dictionaries that change, and Python's
//! way to print a float.
//!
//! MiniJinja has no hook for a literal, an assignment or an operator. So the template's source is
//! [rewritten](mod@rewrite) to pass those through functions of ours. The same functions keep any value
//! from holding itself, which could be neither printed nor freed.

mod containers;
mod floats;
mod lexer;
mod rewrite;
mod store;
#[cfg(test)]
mod tests;

use std::sync::Arc;

use minijinja::value::{Rest, Tuple, ValueOrKwargs};
use minijinja::{Environment, Error, State, Value};

pub(crate) use self::containers::call_on_copy;
pub(crate) use self::floats::{float_text, has_exponent};
pub(crate) use self::rewrite::{Hooks, rewrite};
pub(crate) use self::store::Store;
use crate::template_limits::Tally;

/// Defines what a template that was rewritten with `hooks` calls.
pub(crate) fn install(
    jinja: &mut Environment,
    hooks: Hooks,
    store: &Arc<Store>,
    tally: &Arc<Tally>,
) {
    let shared = || (Arc::clone(store), Arc::clone(tally));

    let (store, tally) = shared();
    jinja.add_function("_store", move |state: &State, value: &Value, holders: Rest<Value>| {
        let value = store.adopt(Some(state), value, &holders)?;
        if hooks.counts_loops && !holders.is_empty() {
            tally.store(&value);
        }
        // MiniJinja charges for a string that a function returns, though this one is not new.
        Ok::<_, Error>(Value::from(Tuple::from([value])))
    });
    let (store, _) = shared();
    jinja.add_function("_own", move |state: &State, value: &Value| {
        store.adopt(Some(state), value, &[])
    });
    let (store, _) = shared();
    jinja.add_function("namespace", move |state: &mut State, fields: Option<ValueOrKwargs>| {
        store.namespace(state, fields.map(ValueOrKwargs::into_value))
    });
    jinja.add_filter("indent", indent);
    jinja.add_function("_printed", floats::printed);
    jinja.add_filter("_printed", floats::printed);

    let (_, tally) = shared();
    jinja.add_function("_turn", move || tally.turn());
    if hooks.prints_floats || hooks.counts_loops {
        let (_, tally) = shared();
        jinja.set_formatter(move |output, state, value| {
            tally.print(value);
            let value = floats::printed(state, value)?;
            minijinja::escape_formatter(output, state, &value)
        });
    }
}

/// MiniJinja's drops a last line feed, which Jinja2 keeps.
fn indent(state: &mut State, arguments: Rest<ValueOrKwargs>) -> Result<Value, Error> {
    let arguments: Vec<_> = arguments.0.into_iter().map(ValueOrKwargs::into_value).collect();
    let indented = Value::from_function(minijinja::filters::indent).call(state, &arguments)?;
    let ends_line = arguments.first().and_then(Value::as_str).is_some_and(|it| it.ends_with('\n'));
    Ok(if ends_line { format!("{indented}\n").into() } else { indented })
}
