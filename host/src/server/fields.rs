//! Reads the fields of a request's JSON, for every dialect. `null` is the same as no field, and an
//! error names the field.

use std::fmt::Display;
use std::ops::Index;

use serde::Deserialize;
use serde_json::Value;

use super::api_error::ApiError;
use crate::Sampling;

/// Each token's text is compared with every stop string.
const MAX_STOPS: usize = 16;
const MAX_STOP_BYTES: usize = 1024;

pub(super) struct Fields(Value);

pub(super) fn invalid(name: &'static str, cause: impl Display) -> ApiError {
    ApiError::invalid(Some(name), format_args!("`{name}`: {cause}"))
}

/// Some languages write every number with a fraction, such as `6.0`.
pub(super) fn whole_number(value: &Value) -> Option<i64> {
    let from_float = || value.as_f64().filter(|it| it.fract() == 0.0).map(|it| it as i64);
    value.as_i64().or_else(from_float)
}

impl Index<&str> for Fields {
    type Output = Value;

    fn index(&self, name: &str) -> &Value {
        &self.0[name]
    }
}

impl Fields {
    pub fn parse(body: &[u8]) -> Result<Self, ApiError> {
        let not_json =
            |error| ApiError::invalid(None, format_args!("the body is not a JSON object: {error}"));
        Ok(Self(Value::Object(serde_json::from_slice(body).map_err(not_json)?)))
    }

    pub fn get<'a, T: Deserialize<'a>>(
        &'a self,
        name: &'static str,
    ) -> Result<Option<T>, ApiError> {
        Option::deserialize(&self[name]).map_err(|error| invalid(name, error))
    }

    pub fn flag(&self, name: &'static str) -> Result<bool, ApiError> {
        Ok(self.get(name)? == Some(true))
    }

    pub fn integer(&self, name: &'static str) -> Result<Option<i64>, ApiError> {
        let read = |value| whole_number(value).ok_or_else(|| invalid(name, "give a whole number"));
        Some(&self[name]).filter(|value| !value.is_null()).map(read).transpose()
    }

    /// A number of tokens, where -1 is no limit.
    pub fn token_limit(&self, name: &'static str) -> Result<Option<usize>, ApiError> {
        match self.integer(name)? {
            Some(..-1) => Err(invalid(name, "give a number of tokens, or -1 for no limit")),
            limit => Ok(limit.map(|limit| limit.try_into().unwrap_or(usize::MAX))),
        }
    }

    /// One stop string, or a list of them.
    pub fn stops(&self, name: &'static str) -> Result<Vec<String>, ApiError> {
        let stops = match self[name].as_str() {
            Some(stop) => vec![stop.to_owned()],
            None => self.get(name)?.unwrap_or_default(),
        };
        if stops.len() > MAX_STOPS || stops.iter().any(|stop| stop.len() > MAX_STOP_BYTES) {
            let advice = format_args!("give at most {MAX_STOPS} strings of {MAX_STOP_BYTES} bytes");
            return Err(invalid(name, advice));
        }
        Ok(stops)
    }

    /// `sampling`, with the settings that the request names.
    pub fn sampling(&self, mut sampling: Sampling) -> Result<Sampling, ApiError> {
        sampling = self.get("temperature")?.map_or(sampling, |it| sampling.temperature(it));
        sampling = self.get("top_p")?.map_or(sampling, |it| sampling.top_p(it));
        // Other servers take -1 for no limit.
        let top_k = self.integer("top_k")?;
        sampling = top_k.map_or(sampling, |it| sampling.top_k(it.try_into().unwrap_or(0)));
        let seed = match self["seed"].as_u64() {
            Some(seed) => Some(seed),
            None => self.integer("seed")?.map(i64::cast_unsigned),
        };
        Ok(seed.map_or(sampling, |it| sampling.seed(it)))
    }

    /// Refuses the fields that the server cannot obey. Each comes with the JSON of the value that
    /// asks for nothing, which clients often send.
    pub fn refuse_unless_neutral(&self, fields: &[(&'static str, &str)]) -> Result<(), ApiError> {
        for &(name, neutral) in fields {
            let given = &self[name];
            let is_given = |neutral: Value| {
                *given == neutral || (given.is_number() && given.as_f64() == neutral.as_f64())
            };
            if !given.is_null() && !serde_json::from_str(neutral).is_ok_and(is_given) {
                let advice = format_args!("it is not supported; leave it out, or give {neutral}");
                return Err(invalid(name, advice));
            }
        }
        Ok(())
    }
}
