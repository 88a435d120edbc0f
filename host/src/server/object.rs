//! Reads the objects that are nested in a request's fields: blocks, items and tools. `null` is the
//! same as no key, and an error names the field, the object's type and the key.

use std::fmt::Display;

use serde_json::Value;

use super::api_error::ApiError;
use super::fields::{Fields, invalid};

#[derive(Clone, Copy)]
pub(super) struct Object<'a> {
    /// The request's field in which it lies.
    field: &'static str,
    pub value: &'a Value,
}

impl<'a> Object<'a> {
    /// A field that is an object, or absent and then empty.
    pub fn of(fields: &'a Fields, field: &'static str) -> Result<Self, ApiError> {
        let object = Self { field, value: &fields[field] };
        match object.value {
            Value::Null | Value::Object(_) => Ok(object),
            _ => Err(object.error("give an object")),
        }
    }

    /// A field that is a list of objects, or absent.
    pub fn list_of(fields: &'a Fields, field: &'static str) -> Result<Vec<Self>, ApiError> {
        Self { field, value: &fields[field] }
            .as_list()
            .ok_or_else(|| invalid(field, "give a list of objects"))
    }

    pub fn is_absent(self) -> bool {
        self.value.is_null()
    }

    /// Its `type`.
    pub fn kind(self) -> Option<&'a str> {
        self.value["type"].as_str()
    }

    pub fn error(self, cause: impl Display) -> ApiError {
        invalid(self.field, cause)
    }

    /// `known` lists the types that would do.
    pub fn unsupported(self, known: &str) -> ApiError {
        match self.kind() {
            Some(kind) => {
                self.error(format_args!("the type `{kind:.64}` is not supported; give {known}"))
            }
            None => self.error(format_args!("a `type` is missing; give {known}")),
        }
    }

    pub fn object(self, key: &str) -> Result<Self, ApiError> {
        match &self.value[key] {
            value @ (Value::Null | Value::Object(_)) => Ok(Self { value, ..self }),
            _ => Err(self.needs(key, "an object")),
        }
    }

    pub fn list(self, key: &str) -> Result<Vec<Self>, ApiError> {
        let list = Self { value: &self.value[key], ..self }.as_list();
        list.ok_or_else(|| self.needs(key, "a list of objects"))
    }

    pub fn text(self, key: &str) -> Result<&'a str, ApiError> {
        self.value[key].as_str().ok_or_else(|| self.needs(key, "a string"))
    }

    pub fn optional_text(self, key: &str) -> Result<Option<&'a str>, ApiError> {
        (!self.value[key].is_null()).then(|| self.text(key)).transpose()
    }

    pub fn flag(self, key: &str) -> Result<bool, ApiError> {
        Ok(self.optional_flag(key)? == Some(true))
    }

    pub fn optional_flag(self, key: &str) -> Result<Option<bool>, ApiError> {
        match self.value[key] {
            Value::Null => Ok(None),
            Value::Bool(flag) => Ok(Some(flag)),
            _ => Err(self.needs(key, "true or false")),
        }
    }

    /// The JSON text of an object that must be there.
    pub fn json(self, key: &str) -> Result<String, ApiError> {
        let value = Some(&self.value[key]).filter(|value| value.is_object());
        value.map(Value::to_string).ok_or_else(|| self.needs(key, "an object"))
    }

    pub fn needs(self, key: &str, what: &str) -> ApiError {
        let of = self.kind().map(|kind| format!(" of `{kind:.64}`")).unwrap_or_default();
        self.error(format_args!("`{key}`{of} must be {what}"))
    }

    fn as_list(self) -> Option<Vec<Self>> {
        let each = |value: &'a Value| value.is_object().then_some(Self { value, ..self });
        match self.value {
            Value::Null => Some(Vec::new()),
            list => list.as_array()?.iter().map(each).collect(),
        }
    }
}
