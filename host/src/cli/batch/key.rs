//! The key of a batch result: a hash of the model, its KV type and everything in the request.
//!
//! A resumed batch refuses a results file whose keys differ, so the hashed text is a stored format.
//! It is spelled out here, and follows no type's name, field order or `Debug` output.
//! `docs/formats.md` describes it.

use std::fmt::{self, Write};

use serde_json::json;

use crate::cli::constraints::{Constraints, Format};
use crate::session::identity::ShortHash;
use crate::{KvType, Request, Sampling};

/// All that decides a result.
pub(super) struct Keyed<'a> {
    /// The model's identity.
    pub model: &'a str,
    pub kv_type: KvType,
    /// Its logit bias and its processors are those of the constraints.
    pub request: &'a Request,
    pub constraints: &'a Constraints,
    pub thinking: Option<bool>,
}

pub(super) fn result_key(keyed: &Keyed<'_>) -> String {
    let mut hash = ShortHash::new();
    encode(keyed, &mut hash).expect("a hash takes any text");
    hash.finish()
}

/// The patterns name every setting, so that a new one does not compile until it is encoded. Append
/// it as ` name=value`, and only when it is not the default: then every existing key stays valid.
fn encode(keyed: &Keyed<'_>, out: &mut impl Write) -> fmt::Result {
    let &Keyed { model, kv_type, request, constraints, thinking } = keyed;
    let Constraints { stops, logit_bias, format } = constraints;
    let Sampling {
        temperature,
        top_k,
        top_p,
        seed,
        min_p,
        repetition_penalty,
        repetition_window,
        presence_penalty,
        frequency_penalty,
    } = request.sampling;
    let prompt = list(&request.prompt);
    let temperature = float(temperature);
    let top_p = float(top_p);
    let seed = seed.map_or_else(|| "None".to_owned(), |seed| format!("Some({seed})"));
    let stop_tokens = list(request.stop_tokens.as_deref().unwrap_or_default());
    let max_tokens = request.max_tokens;
    write!(
        out,
        "{model}Job {{ prompt: {prompt}, sampling: Sampling {{ temperature: {temperature}, \
         top_k: {top_k}, top_p: {top_p}, seed: {seed} }}, stop_tokens: {stop_tokens}, \
         max_tokens: {max_tokens} }}"
    )?;
    if kv_type != KvType::F16 {
        write!(out, " kv_type={kv_type}")?;
    }
    for (name, value, default) in [
        ("min_p", min_p, 0.0),
        ("repeat_penalty", repetition_penalty, 1.0),
        ("presence_penalty", presence_penalty, 0.0),
        ("frequency_penalty", frequency_penalty, 0.0),
    ] {
        if value != default {
            write!(out, " {name}={}", float(value))?;
        }
    }
    if repetition_window != usize::MAX {
        write!(out, " repeat_window={repetition_window}")?;
    }
    let mut logit_bias = logit_bias.clone();
    logit_bias.sort_by_key(|&(token, _)| token);
    for (token, bias) in logit_bias {
        write!(out, " logit_bias={token}:{}", float(bias))?;
    }
    stops.iter().try_for_each(|stop| write!(out, " stop={}", json!(stop)))?;
    thinking.map_or(Ok(()), |is_on| write!(out, " thinking={is_on}"))?;
    format.iter().try_for_each(|Format { is_schema, source, path: _ }| {
        write!(out, " {}={}", if *is_schema { "json_schema" } else { "grammar" }, json!(source))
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn new_settings_follow_the_released_text_in_the_documented_form() {
        let text = |request: &Request, constraints: &Constraints, thinking| {
            let keyed = Keyed { model: "m", kv_type: KvType::F16, request, constraints, thinking };
            let mut text = String::new();
            encode(&keyed, &mut text).unwrap();
            text
        };
        let released = "mJob { prompt: [9, 10], sampling: Sampling { temperature: 0.0, top_k: 0, \
            top_p: 1.0, seed: None }, stop_tokens: [2], max_tokens: 5 }";
        let request = Request::new([9, 10]).stop_at(&[2]).max_tokens(5);
        assert_eq!(text(&request, &Constraints::default(), None), released);

        let sampling = Sampling::default().min_p(0.1).repetition_penalty(1.5).repetition_window(64);
        let request = request.sampling(sampling.presence_penalty(1.0).frequency_penalty(-2.0));
        let constraints = Constraints {
            stops: vec!["a\n".into(), "b".into()],
            logit_bias: vec![(7, f32::NEG_INFINITY), (3, 2.0)],
            format: Some(Format { is_schema: true, source: "{}".into(), path: None }),
        };
        let added = concat!(
            " min_p=0.1 repeat_penalty=1.5 presence_penalty=1.0 frequency_penalty=-2.0",
            r#" repeat_window=64 logit_bias=3:2.0 logit_bias=7:-inf stop="a\n" stop="b""#,
            r#" thinking=false json_schema="{}""#
        );
        assert_eq!(text(&request, &constraints, Some(false)), [released, added].concat());
    }
}
