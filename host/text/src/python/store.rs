//! Checks each value that a template puts into a namespace, a list or a dictionary. Only that can
//! make a value hold itself, or nest deeper with each turn of a loop, and MiniJinja would print,
//! compare and free such a value until the stack overflows.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, PoisonError};

use minijinja::tests::is_sameas;
use minijinja::value::{Tuple, ValueKind};
use minijinja::{Error, ErrorKind, State, Value};

use super::containers::{Dict, Header, List};
use crate::template_limits::Allowance;

/// The input's JSON nests less than 128 deep.
const MAX_DEPTH: usize = 160;
/// Looking at a value, and copying it, is less work than an instruction.
const VALUES_PER_FUEL: usize = 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Shape {
    Scalar,
    List,
    /// A slice, a sum or a dictionary's items: it reads its source when it is itself read.
    View,
    Tuple,
    Dict,
    /// One of our containers.
    Mutable,
    Namespace,
    /// A macro, a group, or a loop's state.
    Other,
}

impl Shape {
    /// MiniJinja keeps most of these types private, so their names must tell.
    pub fn of(value: &Value) -> Self {
        let Some(object) = value.as_object() else { return Self::Scalar };
        let name = object.type_name();
        match value.kind() {
            _ if Header::of(value).is_some() => Self::Mutable,
            _ if object.is::<Vec<Value>>() => Self::List,
            _ if object.is::<Tuple>() => Self::Tuple,
            ValueKind::Iterable => Self::View,
            ValueKind::Seq if !name.contains("GroupTuple") => Self::View,
            ValueKind::Map if name.ends_with("Namespace") => Self::Namespace,
            ValueKind::Map if name.contains("Map") || name.contains("Kwargs") => Self::Dict,
            _ => Self::Other,
        }
    }
}

/// A pass over a value, which pays for it in fuel. A list that holds another many times over is
/// small, but its walk is not.
pub(super) struct Walk<'a, 'template, 'env> {
    state: Option<&'a State<'template, 'env>>,
    values: usize,
}

impl<'a, 'template, 'env> Walk<'a, 'template, 'env> {
    pub fn new(state: Option<&'a State<'template, 'env>>) -> Self {
        Self { state, values: 0 }
    }

    fn count(&mut self, values: usize) -> Result<(), Error> {
        self.values += values;
        let fuel = self.values / VALUES_PER_FUEL;
        self.values %= VALUES_PER_FUEL;
        self.state.map_or(Ok(()), |state| state.consume_fuel(fuel as u64))
    }

    /// Its items, or its keys and values in turn, as `replace` leaves them; and whether that
    /// replaced any.
    pub fn children(
        &mut self,
        value: &Value,
        depth: usize,
        mut replace: impl FnMut(&mut Self, &Value) -> Result<Option<Value>, Error>,
    ) -> Result<(Vec<Value>, bool), Error> {
        if depth > MAX_DEPTH {
            return Err(invalid(format!("its values nest more than {MAX_DEPTH} deep")));
        }
        let is_map = value.kind() == ValueKind::Map;
        let mut children = Vec::new();
        let mut is_changed = false;
        for item in value.try_iter().into_iter().flatten() {
            self.count(1)?;
            let entry = is_map.then(|| value.get_item(&item)).transpose()?;
            for child in [item].into_iter().chain(entry) {
                let replacement = replace(self, &child)?;
                is_changed |= replacement.is_some();
                children.push(replacement.unwrap_or(child));
            }
        }
        Ok((children, is_changed))
    }

    pub fn pairs(children: Vec<Value>) -> impl Iterator<Item = (Value, Value)> {
        let mut children = children.into_iter();
        std::iter::from_fn(move || children.next().zip(children.next()))
    }
}

/// The state of one rendering.
#[derive(Debug)]
pub(crate) struct Store {
    /// `None` if the template changes no list or dictionary, and MiniJinja's own will do.
    allowance: Option<Arc<Allowance>>,
    /// The namespaces that lie inside another value, and how deep.
    depths: Mutex<Vec<(Value, usize)>>,
}

impl Store {
    pub fn new(allowance: Option<Arc<Allowance>>) -> Arc<Self> {
        Arc::new(Self { allowance, depths: Mutex::default() })
    }

    pub fn has_mutation(&self) -> bool {
        self.allowance.is_some()
    }

    /// `value` as `holders` may keep it: with no views, and with containers that can be changed.
    pub fn adopt(
        self: &Arc<Self>,
        state: Option<&State>,
        value: &Value,
        holders: &[Value],
    ) -> Result<Value, Error> {
        if Shape::of(value) == Shape::Scalar {
            return Ok(value.clone());
        }
        let mut walk = Walk::new(state);
        let mut depth = 0;
        for holder in holders {
            depth = depth.max(1 + self.deepen(&mut walk, holder, 0)?);
        }
        Ok(self.visit(&mut walk, value, depth, holders)?.unwrap_or_else(|| value.clone()))
    }

    /// Jinja's `namespace()`.
    pub fn namespace(
        self: &Arc<Self>,
        state: &mut State,
        fields: Option<Value>,
    ) -> Result<Value, Error> {
        let fields = fields.map(|fields| self.adopt(Some(state), &fields, &[])).transpose()?;
        Value::from_function(minijinja::functions::namespace).call(state, fields.as_slice())
    }

    /// Notes that a container lies `depth` deep at least, and returns how deep it does.
    fn deepen(&self, walk: &mut Walk, value: &Value, depth: usize) -> Result<usize, Error> {
        if let Some(header) = Header::of(value) {
            return Ok(header.depth.fetch_max(depth, Relaxed).max(depth));
        }
        let mut depths = self.depths.lock().unwrap_or_else(PoisonError::into_inner);
        walk.count(depths.len())?;
        match depths.iter_mut().find(|(other, _)| is_sameas(other, value)) {
            Some((_, known)) => {
                *known = depth.max(*known);
                Ok(*known)
            }
            None => {
                depths.extend((depth > 0).then(|| (value.clone(), depth)));
                Ok(depth)
            }
        }
    }

    /// `None` if the value can stay.
    fn visit(
        self: &Arc<Self>,
        walk: &mut Walk,
        value: &Value,
        depth: usize,
        holders: &[Value],
    ) -> Result<Option<Value>, Error> {
        let shape = Shape::of(value);
        match shape {
            Shape::Scalar => return Ok(None),
            Shape::Mutable | Shape::Namespace | Shape::Other if holders.is_empty() => {
                return Ok(None);
            }
            Shape::Mutable | Shape::Namespace if holders.iter().any(|it| is_sameas(it, value)) => {
                return Err(invalid("a namespace, list or dictionary cannot hold itself"));
            }
            Shape::Mutable | Shape::Namespace => _ = self.deepen(walk, value, depth)?,
            // Its items are yet to come, and one of them could be the holder.
            Shape::Other if value.get_attr("revindex0").is_ok_and(|it| !it.is_undefined()) => {
                return Err(invalid("`loop` cannot be stored in a namespace, list or dictionary"));
            }
            _ => {}
        }
        let (children, is_changed) =
            walk.children(value, depth, |walk, child| self.visit(walk, child, depth + 1, holders))?;
        let header = self.allowance.as_ref().map(|allowance| Header::new(self, allowance, depth));
        Ok(match (shape, header) {
            (Shape::List | Shape::View, Some(header)) => Some(List::value(header, children)?),
            (Shape::Dict, Some(header)) => Some(Dict::value(header, children)?),
            (Shape::View, None) => Some(children.into()),
            (Shape::List, None) if is_changed => Some(children.into()),
            (Shape::Dict, None) if is_changed => Some(Value::from_pairs(Walk::pairs(children))),
            (Shape::Tuple, _) if is_changed => Some(Tuple::from(children).into()),
            _ => None,
        })
    }
}

pub(super) fn invalid(reason: impl Into<std::borrow::Cow<'static, str>>) -> Error {
    Error::new(ErrorKind::InvalidOperation, reason)
}
