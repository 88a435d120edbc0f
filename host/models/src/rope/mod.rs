//! Reads a model's rotary position embedding (RoPE) and its scaling (linear, Llama 3, YaRN or
//! LongRoPE), in each of the ways that checkpoints state them.

mod query_scaling;
mod scaling;

pub(crate) use query_scaling::{QueryScaling, with_whole_log_multiplier};
use scaling::Yarn;

use crate::config::{self, CHANGES_RESULT, Config, Key};
use crate::error::ModelError;

pub(crate) const THETA: Key = Key("rope_theta", "rope.freq_base");
pub(crate) const PARAMETERS: Key = Key::json("rope_parameters");
pub(crate) const PARTIAL_ROTARY_FACTOR: Key = Key::json("partial_rotary_factor");
const SCALING: Key = Key::json("rope_scaling");
const KIND: Key = Key("rope_type", "rope.scaling.type");
const OLD_KIND: Key = Key::json("type");
const ROTARY_DIM: Key = Key::gguf("rope.dimension_count");
const FACTOR: Key = Key("factor", "rope.scaling.factor");
const OLD_FACTOR: Key = Key::gguf("rope.scale_linear");
const ORIGINAL: Key =
    Key("original_max_position_embeddings", "rope.scaling.original_context_length");
/// Replaces the attention factor that a kind of scaling would choose.
const ATTENTION_FACTOR: Key = Key("attention_factor", "rope.scaling.yarn_attn_factor");
/// Multiplies that attention factor.
pub(crate) const EXTRA_ATTENTION_FACTOR: Key = Key::gguf("rope.scaling.attn_factor");
const BETA_FAST: Key = Key("beta_fast", "rope.scaling.yarn_beta_fast");
const BETA_SLOW: Key = Key("beta_slow", "rope.scaling.yarn_beta_slow");
const TRUNCATE: Key = Key("truncate", "rope.scaling.yarn_truncate");
const MSCALE: Key = Key::json("mscale");
const MSCALE_ALL: Key = Key::json("mscale_all_dim");
/// A tenth of `mscale_all_dim`. GGUF takes `mscale` to be the same.
const LOG_MULTIPLIER: Key = Key::gguf("rope.scaling.yarn_log_multiplier");
/// M-RoPE: which pairs follow time, height and width. For text all three are the position.
pub(crate) const SECTIONS: Key = Key("mrope_section", "rope.dimension_sections");
const LOW_FREQ_FACTOR: Key = Key::json("low_freq_factor");
const HIGH_FREQ_FACTOR: Key = Key::json("high_freq_factor");
const SHORT_FACTORS: Key = Key::json("short_factor");
const LONG_FACTORS: Key = Key::json("long_factor");
pub(crate) const FINETUNED: Key = Key("finetuned", "rope.scaling.finetuned");
pub(crate) const LOCAL_THETA: Key = Key("rope_local_base_freq", "rope.freq_base_swa");

#[rustfmt::skip]
const KNOWN: [Key; 25] = [
    THETA, LOCAL_THETA, PARTIAL_ROTARY_FACTOR, ROTARY_DIM, KIND, OLD_KIND, FACTOR, OLD_FACTOR,
    ORIGINAL, ATTENTION_FACTOR, EXTRA_ATTENTION_FACTOR, BETA_FAST, BETA_SLOW, TRUNCATE, MSCALE,
    MSCALE_ALL, LOG_MULTIPLIER, LOW_FREQ_FACTOR, HIGH_FREQ_FACTOR, SHORT_FACTORS, LONG_FACTORS,
    FINETUNED, SECTIONS, Key::json("max_position_embeddings"), Key::json("mrope_interleaved"),
];

const DEFAULT_THETA: f64 = 10_000.0;

/// The angles by which queries and keys are rotated.
pub(crate) struct Rope {
    /// `inv_freq`: the radians per position of each rotated pair of values.
    pub frequencies: Vec<f64>,
    /// Multiplies the cosines and sines.
    pub attention_factor: f64,
    /// YaRN's factor from `mscale_all_dim`. MLA applies it to the whole of each query and key, and
    /// not only to the rotated part.
    pub mscale_all_dim: f64,
    /// The GGUF tensor that divides the frequencies, if the checkpoint has it.
    pub divisors: Option<&'static str>,
    /// The context length, as the scaling extends or bounds it.
    pub max_positions: u32,
}

impl Rope {
    /// RoPE over `rotary_dim` values of each head, without scaling.
    pub fn plain(theta: f64, rotary_dim: u32, max_positions: u32) -> Self {
        let frequency = |pair| theta.powf(-2.0 * f64::from(pair) / f64::from(rotary_dim));
        let frequencies = (0..rotary_dim / 2).map(frequency).collect();
        Self {
            frequencies,
            attention_factor: 1.0,
            mscale_all_dim: 1.0,
            divisors: None,
            max_positions,
        }
    }

    /// Proportional RoPE: only the fastest `share` of the pairs turn, `factor` times slower. Unlike
    /// partial RoPE, it keeps the pairs and the frequencies of the whole head.
    pub fn proportional(mut self, share: f64, factor: f64) -> Self {
        let turned = (share * self.frequencies.len() as f64) as usize;
        self.divide(|(pair, _)| if pair < turned { factor } else { f64::INFINITY });
        self
    }

    /// The RoPE of the layers with full attention.
    pub fn read(model: &Config, head_dim: u32, context: u32) -> Result<Self, ModelError> {
        let by_layer_type = Key::json("full_attention");
        let section = match (model.section(SCALING)?, model.section(PARAMETERS)?) {
            (Some(scaling), _) => Some(scaling),
            (None, Some(nested)) => Some(nested.section(by_layer_type)?.unwrap_or(nested)),
            (None, None) => None,
        };
        let theta = model.positive(THETA)?.unwrap_or(DEFAULT_THETA);
        Self::read_section(model, section.as_ref(), theta, head_dim, context)
    }

    /// The RoPE that `section` states, with `theta` unless it has its own. GGUF has no sections.
    pub fn read_section(
        model: &Config,
        section: Option<&Config>,
        theta: f64,
        head_dim: u32,
        context: u32,
    ) -> Result<Self, ModelError> {
        let Some(rope) = section.or(model.is_gguf().then_some(model)) else {
            return Ok(Self::plain(theta, rotary_dim(model, model, head_dim)?, context));
        };
        let theta = rope.positive(THETA)?.unwrap_or(theta);
        let mut plain = Self::plain(theta, rotary_dim(model, rope, head_dim)?, context);
        plain.divisors = model.is_gguf().then_some("rope_freqs");
        let mut scaled = plain.scaled(model, rope, theta)?;
        scaled.attention_factor *= rope.positive(EXTRA_ATTENTION_FACTOR)?.unwrap_or(1.0);
        rope.refuse_unknown(if model.is_gguf() { "rope." } else { "" }, &KNOWN)?;
        Ok(scaled)
    }

    /// For a family that rotates whole heads.
    pub fn refuse_partial(&self, model: &Config, head_dim: u32) -> Result<(), ModelError> {
        if 2 * self.frequencies.len() == head_dim as usize {
            return Ok(());
        }
        let mut places = [ROTARY_DIM, PARTIAL_ROTARY_FACTOR, SCALING].into_iter();
        let key = places.find(|&key| model.get(key).is_some()).unwrap_or(PARAMETERS);
        Err(model.unsupported(key, "this family's RoPE must turn the whole of each head"))
    }

    fn scaled(mut self, model: &Config, rope: &Config, theta: f64) -> Result<Self, ModelError> {
        let stated = model.count(ORIGINAL, u32::MAX)?.or(rope.count(ORIGINAL, u32::MAX)?);
        let original = stated.unwrap_or(self.max_positions);
        let factor = rope.positive(FACTOR)?.or(rope.positive(OLD_FACTOR)?);
        let stretch = factor.unwrap_or(f64::from(self.max_positions) / f64::from(original));

        let kind_key = if rope.get(KIND).is_some() { KIND } else { OLD_KIND };
        // Phi-3's GGUF tells of its LongRoPE only through the attention factor and the tensors of
        // factors.
        let is_longrope = rope.get(SHORT_FACTORS).is_some()
            || (rope.get(EXTRA_ATTENTION_FACTOR).is_some() && stated.is_some() && factor.is_none());
        match rope.text(kind_key)? {
            None if is_longrope && rope.is_gguf() => self.longrope(rope, original, stretch)?,
            None if rope.is_gguf() => self.divide(|_| factor.unwrap_or(1.0)),
            None if factor.is_some() => return Err(rope.bad(KIND, "the kind of scaling")),
            None | Some("default" | "none") => {}
            Some("longrope" | "su") => self.longrope(rope, original, stretch)?,
            // Early Phi-3 configs call LongRoPE so.
            Some("yarn") if is_longrope => self.longrope(rope, original, stretch)?,
            Some("yarn") => self.yarn(rope, theta, original, stretch)?,
            Some("linear") => {
                let factor = rope.required_positive(FACTOR)?;
                self.divide(|_| factor);
            }
            Some("llama3") => self.llama3(rope, original)?,
            Some(_) => {
                let advice = "the supported kinds are default, linear, llama3, yarn and longrope";
                return Err(rope.unsupported(kind_key, advice));
            }
        }
        Ok(self)
    }

    fn divide(&mut self, divisor_of: impl Fn((usize, f64)) -> f64) {
        for (pair, frequency) in self.frequencies.iter_mut().enumerate() {
            *frequency /= divisor_of((pair, *frequency));
        }
    }

    fn llama3(&mut self, rope: &Config, original: u32) -> Result<(), ModelError> {
        let factor = rope.required_positive(FACTOR)?;
        let rotations =
            rope.required_positive(LOW_FREQ_FACTOR)?..rope.required_positive(HIGH_FREQ_FACTOR)?;
        self.divide(|(_, frequency)| {
            scaling::llama3_divisor(frequency, factor, original, &rotations)
        });
        Ok(())
    }

    fn yarn(
        &mut self,
        rope: &Config,
        theta: f64,
        original: u32,
        factor: f64,
    ) -> Result<(), ModelError> {
        let yarn = Yarn {
            theta,
            pairs: self.frequencies.len(),
            original,
            rotations: rope.positive(BETA_SLOW)?.unwrap_or(1.0)
                ..rope.positive(BETA_FAST)?.unwrap_or(32.0),
            truncate: rope.flag(TRUNCATE)?.unwrap_or(true),
        };
        self.divide(|(pair, _)| yarn.divisor(pair, factor));
        let attention_factor = |mscale| scaling::yarn_attention_factor(factor, mscale);
        let both = rope.positive_or_off(LOG_MULTIPLIER)?.map(|tenth| 10.0 * tenth);
        let all = rope.positive_or_off(MSCALE_ALL)?.or(both);
        self.mscale_all_dim = all.map_or(1.0, attention_factor);
        let mscales = rope.positive(MSCALE)?.or(both).zip(all);
        let implied = mscales.map_or(attention_factor(1.0), |(own, all)| {
            attention_factor(own) / attention_factor(all)
        });
        self.attention_factor = rope.positive(ATTENTION_FACTOR)?.unwrap_or(implied);
        self.max_positions = self.max_positions.max((factor * f64::from(original)) as u32);
        Ok(())
    }

    /// LongRoPE rotates all positions by other angles once a sequence outgrows the original
    /// context. A row's result may not depend on what follows it, so the context ends there.
    fn longrope(&mut self, rope: &Config, original: u32, factor: f64) -> Result<(), ModelError> {
        self.max_positions = self.max_positions.min(original);
        if rope.is_gguf() {
            self.divisors = Some("rope_factors_short");
            return Ok(());
        }
        let pairs = self.frequencies.len();
        let short = rope.list(SHORT_FACTORS, pairs, "positive numbers", config::positive)?;
        let short = short.ok_or_else(|| rope.bad(SHORT_FACTORS, "a list of numbers"))?;
        self.divide(|(pair, _)| short[pair]);
        self.attention_factor = rope
            .positive(ATTENTION_FACTOR)?
            .unwrap_or(scaling::longrope_attention_factor(factor, original));
        Ok(())
    }
}

/// How many values of each head are rotated.
fn rotary_dim(model: &Config, rope: &Config, head_dim: u32) -> Result<u32, ModelError> {
    let (holder, key) = match rope.get(PARTIAL_ROTARY_FACTOR) {
        _ if model.is_gguf() => (model, ROTARY_DIM),
        Some(_) => (rope, PARTIAL_ROTARY_FACTOR),
        None => (model, PARTIAL_ROTARY_FACTOR),
    };
    let whole = if model.is_gguf() { 1.0 } else { f64::from(head_dim) };
    let rotated = holder.positive(key)?.map_or(head_dim, |stated| (stated * whole) as u32);
    match rotated {
        2.. if rotated <= head_dim && rotated.is_multiple_of(2) => Ok(rotated),
        _ if holder.get(key).is_none() => {
            Err(model.bad(Key("head_dim", "attention.key_length"), "even, for RoPE"))
        }
        _ => Err(holder.unsupported(key, CHANGES_RESULT)),
    }
}
