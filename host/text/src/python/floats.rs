//! Prints floats as Python does. It differs from MiniJinja only where it takes an exponent: below
//! 0.0001 and from 1e16 on.

use std::fmt;

use minijinja::value::{Object, ObjectRepr, Tuple, ValueKind};
use minijinja::{Error, State, Value};

use super::store::{Shape, Walk};

/// Python's `repr` of a float that takes an exponent.
pub(crate) fn float_text(value: &Value) -> Option<String> {
    let is_float = value.kind() == ValueKind::Number && !value.is_integer();
    let float = f64::try_from(is_float.then(|| value.clone())?).ok()?;
    // Rust's debug form has the same digits, and takes an exponent at the same sizes.
    let text = format!("{float:?}");
    let (digits, exponent) = text.split_once('e')?;
    Some(format!("{digits}e{:+03}", exponent.parse::<i32>().ok()?))
}

/// Whether such a float is in a value that was parsed from JSON.
pub(crate) fn has_exponent(value: &Value) -> bool {
    let items = || value.try_iter().into_iter().flatten();
    match value.kind() {
        ValueKind::Seq => items().any(|item| has_exponent(&item)),
        ValueKind::Map => items().any(|key| value.get_item(&key).is_ok_and(|it| has_exponent(&it))),
        _ => float_text(value).is_some(),
    }
}

/// A value that MiniJinja prints as Python prints `value`.
pub(super) fn printed(state: &State, value: &Value) -> Result<Value, Error> {
    match float_text(value) {
        Some(text) => Ok(text.into()),
        None => {
            Ok(replaced(&mut Walk::new(Some(state)), value, 0)?.unwrap_or_else(|| value.clone()))
        }
    }
}

/// `None` if no float in it needs replacing.
fn replaced(walk: &mut Walk, value: &Value, depth: usize) -> Result<Option<Value>, Error> {
    if let Some(text) = float_text(value) {
        return Ok(Some(Value::from_object(Float(text))));
    }
    let shape = Shape::of(value);
    if matches!(shape, Shape::Scalar | Shape::Other) {
        return Ok(None);
    }
    let (children, is_changed) =
        walk.children(value, depth, |walk, child| replaced(walk, child, depth + 1))?;
    Ok(is_changed.then(|| match shape {
        _ if value.kind() == ValueKind::Map => Value::from_pairs(Walk::pairs(children)),
        Shape::Tuple => Tuple::from(children).into(),
        _ => children.into(),
    }))
}

/// It prints without quotes, also inside a list.
struct Float(String);

impl fmt::Debug for Float {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl Object for Float {
    fn repr(self: &std::sync::Arc<Self>) -> ObjectRepr {
        ObjectRepr::Plain
    }
}
