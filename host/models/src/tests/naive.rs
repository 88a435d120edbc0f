//! A transformer's arithmetic from its definitions, in `f64`, over random weights.
//!
//! A tensor is drawn when the computation first names it, so the checkpoint that is written
//! afterwards holds exactly what the computation used.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use serde_json::{Map, Value, json};

pub const HIDDEN_SIZE: usize = 32;
pub const INTERMEDIATE_SIZE: usize = 48;
pub const VOCABULARY: usize = 50;
pub const EPSILON: f64 = 1e-5;

/// A vector for each position.
pub type Rows = Vec<Vec<f64>>;

#[derive(Clone, Copy)]
pub struct Heads {
    pub query: usize,
    pub kv: usize,
    pub size: usize,
    pub sliding_window: Option<usize>,
    pub rope_theta: Option<f64>,
}

pub struct Naive {
    rng: fastrand::Rng,
    /// The shape and the values of each.
    tensors: BTreeMap<String, (Vec<usize>, Vec<f32>)>,
}

impl Naive {
    pub fn new() -> Self {
        Self { rng: fastrand::Rng::with_seed(1), tensors: BTreeMap::new() }
    }

    pub fn write_safetensors(&self, path: &Path) {
        let mut header = Map::new();
        let mut data = Vec::new();
        for (name, (shape, values)) in &self.tensors {
            let offsets = [data.len(), data.len() + 4 * values.len()];
            let entry = json!({"dtype": "F32", "shape": shape, "data_offsets": offsets});
            header.insert(name.clone(), entry);
            data.extend(values.iter().flat_map(|value| value.to_le_bytes()));
        }
        let header = Value::from(header).to_string();
        let length = (header.len() as u64).to_le_bytes();
        fs::write(path, [&length, header.as_bytes(), &data].concat()).unwrap();
    }

    /// The weight of `module`, uniform within `spread` of `mean`.
    fn weight(&mut self, module: &str, shape: &[usize], mean: f32, spread: f32) -> Vec<f64> {
        let (_, values) = self.tensors.entry(format!("{module}.weight")).or_insert_with(|| {
            let draw = |_| mean + spread * (2.0 * self.rng.f32() - 1.0);
            (shape.to_vec(), (0..shape.iter().product()).map(draw).collect())
        });
        values.iter().map(|&value| value.into()).collect()
    }

    pub fn embed(&mut self, tokens: &[u32]) -> Rows {
        let table = self.weight("embed_tokens", &[VOCABULARY, HIDDEN_SIZE], 0.0, 1.0);
        let row = |&token: &u32| table[token as usize * HIDDEN_SIZE..][..HIDDEN_SIZE].to_vec();
        tokens.iter().map(row).collect()
    }

    pub fn logits(&mut self, hidden: &Rows) -> Rows {
        let normed = self.rms_norm("norm", hidden);
        self.linear("lm_head", &normed, VOCABULARY)
    }

    pub fn rms_norm(&mut self, module: &str, x: &Rows) -> Rows {
        let weight = self.weight(module, &[HIDDEN_SIZE], 1.0, 0.5);
        let normalize = |row: &Vec<f64>| {
            let rms = (dot(row, row) / row.len() as f64 + EPSILON).sqrt();
            row.iter().zip(&weight).map(|(x, weight)| x / rms * weight).collect()
        };
        x.iter().map(normalize).collect()
    }

    fn linear(&mut self, module: &str, x: &Rows, outputs: usize) -> Rows {
        let inputs = x[0].len();
        let weight = self.weight(module, &[outputs, inputs], 0.0, 2.0 / (inputs as f32).sqrt());
        x.iter().map(|x| weight.chunks(inputs).map(|row| dot(row, x)).collect()).collect()
    }

    pub fn attention(&mut self, layer: usize, x: &Rows, heads: Heads) -> Rows {
        let Heads { size, .. } = heads;
        let module = |name: &str| format!("layers.{layer}.self_attn.{name}_proj");
        let mut queries = self.linear(&module("q"), x, heads.query * size);
        let mut keys = self.linear(&module("k"), x, heads.kv * size);
        let values = self.linear(&module("v"), x, heads.kv * size);
        if let Some(theta) = heads.rope_theta {
            rope(&mut queries, size, theta);
            rope(&mut keys, size, theta);
        }
        let mut attended = vec![vec![0.0; heads.query * size]; x.len()];
        for (position, out) in attended.iter_mut().enumerate() {
            let first = heads.sliding_window.map_or(0, |size| (position + 1).saturating_sub(size));
            for (head, out) in out.chunks_mut(size).enumerate() {
                let query = &queries[position][head * size..][..size];
                let kv = head / (heads.query / heads.kv) * size;
                let score = |key: &Vec<f64>| dot(query, &key[kv..]) / (size as f64).sqrt();
                let weights = softmax(keys[first..=position].iter().map(score));
                for (weight, value) in weights.iter().zip(&values[first..]) {
                    out.iter_mut().zip(&value[kv..]).for_each(|(out, v)| *out += weight * v);
                }
            }
        }
        self.linear(&module("o"), &attended, HIDDEN_SIZE)
    }

    pub fn swiglu(&mut self, module: &str, x: &Rows) -> Rows {
        let gate = self.linear(&format!("{module}.gate_proj"), x, INTERMEDIATE_SIZE);
        let up = self.linear(&format!("{module}.up_proj"), x, INTERMEDIATE_SIZE);
        let gated = zip_with(&gate, &up, |gate, up| gate / (1.0 + (-gate).exp()) * up);
        self.linear(&format!("{module}.down_proj"), &gated, HIDDEN_SIZE)
    }

    /// Every token takes all the experts, so that no rounding can change a choice.
    pub fn moe(&mut self, module: &str, x: &Rows, experts: usize) -> Rows {
        let logits = self.linear(&format!("{module}.gate"), x, experts);
        let mut sum = vec![vec![0.0; HIDDEN_SIZE]; x.len()];
        for expert in 0..experts {
            let results = self.swiglu(&format!("{module}.experts.{expert}"), x);
            for ((sum, result), logits) in sum.iter_mut().zip(results).zip(&logits) {
                let weight = softmax(logits.iter().copied())[expert];
                sum.iter_mut().zip(result).for_each(|(sum, result)| *sum += weight * result);
            }
        }
        sum
    }

    /// `x + attention(norm(x))`.
    pub fn attention_block(&mut self, layer: usize, x: &Rows, heads: Heads) -> Rows {
        let normed = self.rms_norm(&format!("layers.{layer}.input_layernorm"), x);
        add(x, &self.attention(layer, &normed, heads))
    }

    /// `x + swiglu(norm(x))`.
    pub fn ffn_block(&mut self, layer: usize, x: &Rows) -> Rows {
        let normed = self.rms_norm(&format!("layers.{layer}.post_attention_layernorm"), x);
        add(x, &self.swiglu(&format!("layers.{layer}.mlp"), &normed))
    }
}

pub fn add(a: &Rows, b: &Rows) -> Rows {
    zip_with(a, b, |a, b| a + b)
}

pub fn zip_with(a: &Rows, b: &Rows, f: impl Fn(f64, f64) -> f64) -> Rows {
    a.iter().zip(b).map(|(a, b)| a.iter().zip(b).map(|(&a, &b)| f(a, b)).collect()).collect()
}

/// Over the length of the shorter.
fn dot(a: &[f64], b: &[f64]) -> f64 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

fn softmax(scores: impl Iterator<Item = f64>) -> Vec<f64> {
    let weights: Vec<f64> = scores.map(f64::exp).collect();
    let sum: f64 = weights.iter().sum();
    weights.iter().map(|weight| weight / sum).collect()
}

fn rope(rows: &mut Rows, head_size: usize, theta: f64) {
    for (position, row) in rows.iter_mut().enumerate() {
        for head in row.chunks_mut(head_size) {
            let (low, high) = head.split_at_mut(head_size / 2);
            for (pair, (a, b)) in low.iter_mut().zip(high).enumerate() {
                let angle = position as f64 / theta.powf(2.0 * pair as f64 / head_size as f64);
                let (sin, cos) = angle.sin_cos();
                (*a, *b) = (*a * cos - *b * sin, *a * sin + *b * cos);
            }
        }
    }
}
