//! Python's list and dictionary, with the methods that change them.
//!
//! No lock is held for writing while a value is compared, hashed or adopted, since that may read the
//! container itself.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, PoisonError, RwLock, RwLockReadGuard, RwLockWriteGuard, Weak};

use indexmap::IndexMap;
use minijinja::value::{Enumerator, Kwargs, Object, ObjectRepr, Tuple, ValueKind, from_args};
use minijinja::{Error, ErrorKind, State, Value};

use super::store::{Shape, Store, Walk, invalid};
use crate::template_limits::{Allowance, charge, charge_for_text};

/// A template that calls none of these keeps MiniJinja's containers.
pub(super) const METHODS: [&str; 13] = [
    "append",
    "clear",
    "copy",
    "extend",
    "index",
    "insert",
    "pop",
    "popitem",
    "remove",
    "reverse",
    "setdefault",
    "sort",
    "update",
];
/// A container's own block, and its table's.
const BASE_BYTES: usize = 192;
const ITEM_BYTES: usize = size_of::<Value>();
/// A key, a value, their hash and their slot in the index.
const ENTRY_BYTES: usize = 2 * ITEM_BYTES + 24;

/// For a value that nothing holds, such as the result of `split`: the methods that give something back.
pub(crate) fn call_on_copy(
    store: &Arc<Store>,
    state: &mut State,
    value: &Value,
    method: &str,
    args: &[Value],
) -> Option<Result<Value, Error>> {
    let applies = ["copy", "index", "pop", "popitem"].contains(&method)
        && matches!(Shape::of(value), Shape::List | Shape::View | Shape::Dict)
        && store.has_mutation();
    applies.then(|| store.adopt(Some(state), value, &[])?.call_method(state, method, args))
}

/// What both containers have.
#[derive(Debug)]
pub(super) struct Header {
    store: Weak<Store>,
    allowance: Arc<Allowance>,
    /// Those that it has taken of the allowance.
    bytes: AtomicUsize,
    /// How deep it lies in other values.
    pub depth: AtomicUsize,
}

impl Header {
    pub fn new(store: &Arc<Store>, allowance: &Arc<Allowance>, depth: usize) -> Self {
        let allowance = Arc::clone(allowance);
        Self { store: Arc::downgrade(store), allowance, bytes: 0.into(), depth: depth.into() }
    }

    pub fn of(value: &Value) -> Option<&Self> {
        let of_list = value.downcast_object_ref::<List>().map(|list| &list.header);
        of_list.or_else(|| value.downcast_object_ref::<Dict>().map(|dict| &dict.header))
    }

    fn grow_to(&self, table_bytes: usize) -> Result<(), Error> {
        let more = (BASE_BYTES + table_bytes).saturating_sub(self.bytes.load(Relaxed));
        self.allowance.take(more)?;
        self.bytes.fetch_add(more, Relaxed);
        Ok(())
    }

    fn adopt(&self, state: &State, value: &Value, holders: &[Value]) -> Result<Value, Error> {
        let store = self.store.upgrade().ok_or_else(|| invalid("the rendering has ended"))?;
        store.adopt(Some(state), value, holders)
    }
}

impl Drop for Header {
    fn drop(&mut self) {
        self.allowance.give_back(*self.bytes.get_mut());
    }
}

fn read<T>(lock: &RwLock<T>) -> RwLockReadGuard<'_, T> {
    lock.read().unwrap_or_else(PoisonError::into_inner)
}

fn write<T>(lock: &RwLock<T>) -> RwLockWriteGuard<'_, T> {
    lock.write().unwrap_or_else(PoisonError::into_inner)
}

#[derive(Debug)]
pub(super) struct List {
    header: Header,
    items: RwLock<Vec<Value>>,
}

impl List {
    pub fn value(header: Header, mut items: Vec<Value>) -> Result<Value, Error> {
        items.shrink_to_fit();
        header.grow_to(ITEM_BYTES * items.len())?;
        Ok(Value::from_object(Self { header, items: items.into() }))
    }

    fn insert(self: &Arc<Self>, state: &State, index: usize, item: &Value) -> Result<(), Error> {
        let item = self.header.adopt(state, item, &[Value::from_dyn_object(Arc::clone(self))])?;
        let mut items = write(&self.items);
        charge(state, ITEM_BYTES + items.len().saturating_sub(index))?;
        // A buffer that doubles is there three times while it moves.
        self.header.grow_to(3 * ITEM_BYTES * (items.len() + 1))?;
        let index = index.min(items.len());
        items.insert(index, item);
        Ok(())
    }

    fn position(&self, state: &State, wanted: &Value) -> Result<usize, Error> {
        let items = read(&self.items);
        charge_for_text(state, wanted, items.len())?;
        items
            .iter()
            .position(|item| item == wanted)
            .ok_or_else(|| invalid("the item is not in the list"))
    }
}

impl Object for List {
    fn repr(self: &Arc<Self>) -> ObjectRepr {
        ObjectRepr::Seq
    }

    fn get_value(self: &Arc<Self>, key: &Value) -> Option<Value> {
        read(&self.items).get(key.as_usize()?).cloned()
    }

    fn enumerate(self: &Arc<Self>) -> Enumerator {
        Enumerator::Seq(read(&self.items).len())
    }

    fn call_method(
        self: &Arc<Self>,
        state: &mut State,
        method: &str,
        args: &[Value],
    ) -> Result<Value, Error> {
        let length = read(&self.items).len();
        let from_start = |index: i64| if index < 0 { index + length as i64 } else { index };
        let snapshot = |state: &State| {
            charge(state, ITEM_BYTES * length).map(|()| Value::from(read(&self.items).clone()))
        };
        match (method, args) {
            ("append", [item]) => self.insert(state, length, item)?,
            ("insert", [index, item]) => {
                self.insert(state, from_start(index.clone().try_into()?).max(0) as usize, item)?;
            }
            ("extend", [items]) => {
                items.try_iter()?.try_for_each(|item| self.insert(state, usize::MAX, &item))?;
            }
            ("pop", [] | [_]) => {
                let (index,): (Option<i64>,) = from_args(args)?;
                let index =
                    usize::try_from(from_start(index.unwrap_or(-1))).ok().filter(|&it| it < length);
                let index = index.ok_or_else(|| invalid("the list has no such item to pop"))?;
                charge(state, length - index)?;
                return Ok(write(&self.items).remove(index));
            }
            ("remove", [item]) => {
                let index = self.position(state, item)?;
                write(&self.items).remove(index);
            }
            ("index", [item]) => return Ok(self.position(state, item)?.into()),
            ("copy", []) => return self.header.adopt(state, &snapshot(state)?, &[]),
            ("clear", []) => write(&self.items).clear(),
            ("reverse", []) => {
                charge(state, ITEM_BYTES * length)?;
                write(&self.items).reverse();
            }
            ("sort", _) => {
                let (options,): (Kwargs,) = from_args(args)?;
                let reverse = options.get::<Option<bool>>("reverse")?.unwrap_or(false);
                options.assert_all_used()?;
                let options = Kwargs::from_iter([
                    ("reverse", reverse.into()),
                    ("case_sensitive", true.into()),
                ]);
                let items = snapshot(state)?;
                let sorted =
                    state.apply_filter("sort", &[items, options.into()])?.try_iter()?.collect();
                *write(&self.items) = sorted;
            }
            _ => return Err(ErrorKind::UnknownMethod.into()),
        }
        Ok(().into())
    }
}

#[derive(Debug)]
pub(super) struct Dict {
    header: Header,
    entries: RwLock<IndexMap<Value, Value>>,
}

impl Dict {
    /// `children` are the keys and the values in turn.
    pub fn value(header: Header, children: Vec<Value>) -> Result<Value, Error> {
        header.grow_to(ENTRY_BYTES * (children.len() / 2).max(3))?;
        let mut entries = IndexMap::with_capacity(children.len() / 2);
        entries.extend(Walk::pairs(children));
        Ok(Value::from_object(Self { header, entries: entries.into() }))
    }

    fn insert(self: &Arc<Self>, state: &State, key: Value, value: &Value) -> Result<Value, Error> {
        let is_flat =
            || key.try_iter().is_ok_and(|mut items| items.all(|it| it.as_object().is_none()));
        if key.as_object().is_some() && !(Shape::of(&key) == Shape::Tuple && is_flat()) {
            return Err(invalid(format!("a {} cannot be a dictionary's key", key.kind())));
        }
        let value = self.header.adopt(state, value, &[Value::from_dyn_object(Arc::clone(self))])?;
        charge(state, ENTRY_BYTES + key.as_str().map_or(0, str::len))?;
        self.header.grow_to(3 * ENTRY_BYTES * (read(&self.entries).len() + 1))?;
        write(&self.entries).insert(key, value.clone());
        Ok(value)
    }
}

impl Object for Dict {
    fn get_value(self: &Arc<Self>, key: &Value) -> Option<Value> {
        read(&self.entries).get(key).cloned()
    }

    fn enumerate(self: &Arc<Self>) -> Enumerator {
        Enumerator::Values(read(&self.entries).keys().cloned().collect())
    }

    fn enumerator_len(self: &Arc<Self>) -> Option<usize> {
        Some(read(&self.entries).len())
    }

    fn call_method(
        self: &Arc<Self>,
        state: &mut State,
        method: &str,
        args: &[Value],
    ) -> Result<Value, Error> {
        let missing = || invalid("the dictionary has no such key to pop");
        match (method, args) {
            ("update", _) => {
                for source in args {
                    for item in source.try_iter()? {
                        let (key, value) = match source.kind() {
                            ValueKind::Map => (item.clone(), source.get_item(&item)?),
                            _ => (item.get_item_by_index(0)?, item.get_item_by_index(1)?),
                        };
                        self.insert(state, key, &value)?;
                    }
                }
            }
            ("setdefault", [key, default @ ..]) => {
                let default = default.first().cloned().unwrap_or_else(|| ().into());
                return self
                    .get_value(key)
                    .map_or_else(|| self.insert(state, key.clone(), &default), Ok);
            }
            ("pop", [key, default @ ..]) => {
                charge_for_text(state, key, 1)?;
                charge(state, ITEM_BYTES * read(&self.entries).len())?;
                let index = read(&self.entries).get_index_of(key);
                let entry = index.and_then(|index| write(&self.entries).shift_remove_index(index));
                return entry
                    .map(|(_, value)| value)
                    .or(default.first().cloned())
                    .ok_or_else(missing);
            }
            ("popitem", []) => {
                let (key, value) = write(&self.entries).pop().ok_or_else(missing)?;
                return Ok(Tuple::from([key, value]).into());
            }
            ("copy", []) => {
                let copy = Value::from_pairs(read(&self.entries).clone());
                return self.header.adopt(state, &copy, &[]);
            }
            ("clear", []) => write(&self.entries).clear(),
            _ => return Err(ErrorKind::UnknownMethod.into()),
        }
        Ok(().into())
    }
}
