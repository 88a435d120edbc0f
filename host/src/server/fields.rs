//! Reads the fields of a request's JSON, for every dialect. `null` is the same as no field, and an
//! error names the field.

use std::fmt::Display;
use std::ops::{Index, RangeInclusive};

use serde::Deserialize;
use serde_json::Value;

use super::api_error::ApiError;
use super::completion::Defaults;
use crate::Sampling;

/// Each token's text is compared with every stop string.
const MAX_STOPS: usize = 256;
const MAX_STOP_BYTES: usize = 16 << 10;
/// The tokens that llama.cpp's `repeat_penalty` looks back on.
const REPEAT_LAST_N: usize = 64;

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

    pub fn count(
        &self,
        name: &'static str,
        range: RangeInclusive<usize>,
    ) -> Result<Option<usize>, ApiError> {
        let check = |count: i64| {
            let advice = format_args!("give a number from {} to {}", range.start(), range.end());
            count
                .try_into()
                .ok()
                .filter(|it| range.contains(it))
                .ok_or_else(|| invalid(name, advice))
        };
        self.integer(name)?.map(check).transpose()
    }

    /// A number of tokens, where -1 is no limit.
    fn token_limit(&self, name: &'static str) -> Result<Option<usize>, ApiError> {
        match self.integer(name)? {
            Some(..-1) => Err(invalid(name, "give a number of tokens, or -1 for no limit")),
            limit => Ok(limit.map(|limit| limit.try_into().unwrap_or(usize::MAX))),
        }
    }

    /// The most tokens of an answer, by the first of `names` that is given. As in llama.cpp, -1
    /// lifts the route's own default, but not the server's.
    pub fn max_tokens(
        &self,
        names: &[&'static str],
        defaults: &Defaults,
    ) -> Result<Option<usize>, ApiError> {
        let mut asked = None;
        for name in names {
            asked = asked.or(self.token_limit(name)?);
        }
        Ok(asked.filter(|&tokens| tokens != usize::MAX).or(defaults.max_tokens).or(asked))
    }

    /// One stop string, or a list of them.
    pub fn stops(&self, name: &'static str) -> Result<Vec<String>, ApiError> {
        let stops: Vec<Option<String>> = match self[name].as_str() {
            Some(stop) => vec![Some(stop.to_owned())],
            None => self.get(name)?.unwrap_or_default(),
        };
        let stops: Vec<_> = stops.into_iter().flatten().collect();
        if stops.len() > MAX_STOPS || stops.iter().map(String::len).sum::<usize>() > MAX_STOP_BYTES
        {
            let advice =
                format_args!("give at most {MAX_STOPS} strings, of {MAX_STOP_BYTES} bytes in all");
            return Err(invalid(name, advice));
        }
        Ok(stops)
    }

    /// `sampling`, with the settings that the request names.
    pub fn sampling(&self, mut sampling: Sampling) -> Result<Sampling, ApiError> {
        type Setter = fn(Sampling, f32) -> Sampling;
        let setters: [(&str, Setter); 7] = [
            ("temperature", Sampling::temperature),
            ("top_p", Sampling::top_p),
            ("min_p", Sampling::min_p),
            ("presence_penalty", Sampling::presence_penalty),
            ("frequency_penalty", Sampling::frequency_penalty),
            ("repeat_penalty", |it, penalty| {
                it.repetition_penalty(penalty).repetition_window(REPEAT_LAST_N)
            }),
            ("repetition_penalty", Sampling::repetition_penalty),
        ];
        for (name, set) in setters {
            sampling = self.get(name)?.map_or(sampling, |value| set(sampling, value));
            sampling.check().map_err(|error| invalid(name, error.public_message()))?;
        }
        let window = self.token_limit("repeat_last_n")?;
        sampling = window.map_or(sampling, |it| sampling.repetition_window(it));
        // Other servers take -1 for no limit, and for no seed.
        let top_k = self.integer("top_k")?;
        sampling = top_k.map_or(sampling, |it| sampling.top_k(it.try_into().unwrap_or(0)));
        let seed = match self["seed"].as_u64() {
            Some(seed) => Some(seed),
            None => self.integer("seed")?.filter(|&seed| seed != -1).map(i64::cast_unsigned),
        };
        Ok(seed.map_or(sampling, |it| sampling.seed(it)))
    }

    /// Refuses the fields that the server cannot obey. Each comes with the values that ask for
    /// nothing, which clients often send: their JSON, joined by " or ".
    pub fn refuse_unless_neutral(&self, fields: &[(&'static str, &str)]) -> Result<(), ApiError> {
        for &(name, neutral) in fields.iter().filter(|(name, _)| !self[name].is_null()) {
            let given = &self[name];
            let is_given = |neutral: Value| {
                *given == neutral || (given.is_number() && given.as_f64() == neutral.as_f64())
            };
            if !neutral.split(" or ").any(|it| serde_json::from_str(it).is_ok_and(is_given)) {
                let advice = format_args!("it is not supported; leave it out, or give {neutral}");
                return Err(invalid(name, advice));
            }
        }
        Ok(())
    }
}
