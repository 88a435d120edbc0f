//! The key of a batch result: a hash of the model, its KV type and everything in the request.
//!
//! A resumed batch refuses a results file whose keys differ, so the hashed text is a stored format.
//! It is spelled out here, and follows no type's name, field order or `Debug` output.
//! `docs/formats.md` describes it.

use std::fmt::{self, Write};

use crate::KvType;
use crate::sampler::Sampling;
use crate::scheduler::Request;
use crate::session::identity::ShortHash;

/// `model` is the model's [`identity`](crate::session::identity::identity).
pub(super) fn result_key(model: &str, kv_type: KvType, request: &Request) -> String {
    let cache = if kv_type == KvType::F16 { String::new() } else { format!(" kv_type={kv_type}") };
    let mut hash = ShortHash::new();
    write!(hash, "{model}{}{cache}", encode(request)).expect("a hash takes any text");
    hash.finish()
}

/// The patterns name every field, so that a new one does not compile until it is encoded. Append
/// it as ` name=value`, and only when it is not the default: then every existing key stays valid.
fn encode(request: &Request) -> impl fmt::Display {
    let Request { prompt, sampling, stop_tokens, max_tokens, .. } = request;
    let Sampling { temperature, top_k, top_p, seed, .. } = *sampling;
    let prompt = list(prompt);
    let temperature = float(temperature);
    let top_p = float(top_p);
    let seed = seed.map_or_else(|| "None".to_owned(), |seed| format!("Some({seed})"));
    let stop_tokens = list(stop_tokens.as_deref().unwrap_or_default());
    fmt::from_fn(move |f| {
        write!(
            f,
            "Job {{ prompt: {prompt}, sampling: Sampling {{ temperature: {temperature}, \
         top_k: {top_k}, top_p: {top_p}, seed: {seed} }}, stop_tokens: {stop_tokens}, \
         max_tokens: {max_tokens} }}"
        )
    })
}

fn list(tokens: &[u32]) -> impl fmt::Display {
    fmt::from_fn(move |f| {
        f.write_char('[')?;
        for (index, token) in tokens.iter().enumerate() {
            write!(f, "{}{token}", if index == 0 { "" } else { ", " })?;
        }
        f.write_char(']')
    })
}

/// The shortest digits that read back as `value`: `1.0`, `0.0001`, `1.5e-7`, `1e16`.
fn float(value: f32) -> String {
    if value != 0.0 && !(1e-4..1e16).contains(&value.abs()) {
        format!("{value:e}")
    } else if value.fract() == 0.0 {
        format!("{value}.0")
    } else {
        value.to_string()
    }
}
