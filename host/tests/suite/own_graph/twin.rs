//! Builds a graph and, beside it, computes the same values naively in `f64`.

use forebay::planning::{Graph, GraphBuilder, Inputs, Runner, Value, Weight, WeightType, Weights};
use forebay::training::{bf16, f16};
use forebay::{Error, Options};

/// The rows of a case, which cross a block of the KV cache.
pub const ROWS: usize = 37;
/// Every embedding table has at least so many rows.
pub const TOKENS: u32 = 11;

type Matrix = Vec<Vec<f64>>;

pub struct Twin {
    pub value: Value,
    rows: Matrix,
}

impl Twin {
    pub fn width(&self) -> usize {
        self.rows[0].len()
    }
}

/// A weight's handle, its bytes, and where [`Case::file`] has them.
pub struct Stored {
    pub weight: Weight,
    pub bytes: Vec<u8>,
    pub offset: u64,
}

pub struct TwinBuilder {
    pub rng: fastrand::Rng,
    graph: GraphBuilder,
    stored: Vec<Stored>,
    tokens: Option<Vec<u32>>,
    inputs: Vec<(String, Vec<f32>)>,
}

pub struct Case {
    pub graph: Graph,
    pub stored: Vec<Stored>,
    tokens: Option<Vec<u32>>,
    inputs: Vec<(String, Vec<f32>)>,
    expected: Matrix,
}

fn dot(a: &[f64], b: &[f64]) -> f64 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

fn times_transposed(input: &Matrix, weight: &Matrix) -> Matrix {
    input.iter().map(|row| weight.iter().map(|other| dot(row, other)).collect()).collect()
}

impl TwinBuilder {
    pub fn new(seed: u64) -> Self {
        Self {
            rng: fastrand::Rng::with_seed(seed),
            graph: GraphBuilder::default(),
            stored: Vec::new(),
            tokens: None,
            inputs: Vec::new(),
        }
    }

    pub fn input(&mut self, columns: usize) -> Twin {
        let name = format!("x{}", self.inputs.len());
        let values = Vec::from_iter((0..ROWS * columns).map(|_| 2.0 * self.rng.f32() - 1.0));
        let rows = values.chunks(columns).map(|row| row.iter().map(|&it| it.into()).collect());
        let twin = Twin { value: self.graph.input(&name, columns as u32), rows: rows.collect() };
        self.inputs.push((name, values));
        twin
    }

    pub fn embed(&mut self, ty: WeightType, shape: [usize; 2]) -> Twin {
        let (weight, table) = self.weight(ty, shape, 1.0);
        let random = || (0..ROWS).map(|_| self.rng.u32(..TOKENS)).collect();
        let tokens = self.tokens.get_or_insert_with(random);
        let rows = tokens.iter().map(|&token| table[token as usize].clone()).collect();
        Twin { value: self.graph.embed(weight), rows }
    }

    pub fn linear(&mut self, input: &Twin, ty: WeightType, outputs: usize) -> Twin {
        let (weight, matrix) = self.projection(input, ty, outputs);
        let value = self.graph.linear("linear", &input.value, weight);
        Twin { value, rows: times_transposed(&input.rows, &matrix) }
    }

    pub fn copy(&mut self, input: &Twin) -> Twin {
        Twin { value: self.graph.copy("copy", &input.value), rows: input.rows.clone() }
    }

    pub fn normalize(&mut self, mut twin: Twin, group: usize) -> Twin {
        const EPSILON: f32 = 1e-2;
        let (weight, gains) = self.weight(WeightType::F32, [1, group], 1.0);
        for values in twin.rows.iter_mut().flat_map(|row| row.chunks_mut(group)) {
            let rms = (dot(values, values) / group as f64 + f64::from(EPSILON)).sqrt();
            values.iter_mut().zip(&gains[0]).for_each(|(value, gain)| *value *= gain / rms);
        }
        Twin { value: self.graph.normalize(twin.value, weight, EPSILON), ..twin }
    }

    pub fn silu(&mut self, mut twin: Twin) -> Twin {
        twin.rows.iter_mut().flatten().for_each(|x| *x /= 1.0 + (-*x).exp());
        Twin { value: self.graph.silu(twin.value), ..twin }
    }

    pub fn add(&mut self, mut twin: Twin, other: &Twin) -> Twin {
        twin.rows.iter_mut().flatten().zip(other.rows.concat()).for_each(|(a, b)| *a += b);
        Twin { value: self.graph.add(twin.value, &other.value), ..twin }
    }

    pub fn multiply(&mut self, mut twin: Twin, other: &Twin) -> Twin {
        twin.rows.iter_mut().flatten().zip(other.rows.concat()).for_each(|(a, b)| *a *= b);
        Twin { value: self.graph.multiply(twin.value, &other.value), ..twin }
    }

    pub fn attention(&mut self, query: &Twin, key: &Twin, value: &Twin, head_dim: usize) -> Twin {
        let group = query.width() / key.width();
        let mut rows = vec![Vec::new(); ROWS];
        for (position, out) in rows.iter_mut().enumerate() {
            for (head, query) in query.rows[position].chunks(head_dim).enumerate() {
                let first = head / group * head_dim;
                let score = |key: &Vec<f64>| dot(query, &key[first..]) / (head_dim as f64).sqrt();
                let shares = Vec::from_iter(key.rows[..=position].iter().map(|it| score(it).exp()));
                let total: f64 = shares.iter().sum();
                out.extend((first..first + head_dim).map(|column| {
                    let values = Vec::from_iter(value.rows.iter().map(|row| row[column]));
                    dot(&shares, &values) / total
                }));
            }
        }
        let value = self.graph.attention(&query.value, &key.value, &value.value, head_dim as u32);
        Twin { value, rows }
    }

    pub fn finish(mut self, input: &Twin, ty: WeightType, outputs: usize) -> Case {
        let (head, matrix) = self.projection(input, ty, outputs);
        let Self { graph, stored, tokens, inputs, .. } = self;
        let graph = graph.finish(&input.value, head).unwrap();
        Case { graph, stored, tokens, inputs, expected: times_transposed(&input.rows, &matrix) }
    }

    fn projection(&mut self, input: &Twin, ty: WeightType, outputs: usize) -> (Weight, Matrix) {
        self.weight(ty, [outputs, input.width()], (3.0 / input.width() as f32).sqrt())
    }

    /// Random values up to `size`, stored as GGUF defines the type, at an odd offset.
    fn weight(&mut self, ty: WeightType, shape: [usize; 2], size: f32) -> (Weight, Matrix) {
        let mut bytes = Vec::new();
        let mut values = Vec::new();
        while values.len() < shape[0] * shape[1] {
            let random = size * (2.0 * self.rng.f32() - 1.0);
            match ty {
                WeightType::F32 => {
                    bytes.extend(random.to_le_bytes());
                    values.push(f64::from(random));
                }
                WeightType::F16 => {
                    bytes.extend(f16::from_f32(random).to_le_bytes());
                    values.push(f16::from_f32(random).to_f64());
                }
                WeightType::Bf16 => {
                    bytes.extend(bf16::from_f32(random).to_le_bytes());
                    values.push(bf16::from_f32(random).to_f64());
                }
                WeightType::Q8_0 => {
                    let scale = f16::from_f32(random / 64.0);
                    let codes: [i8; 32] = std::array::from_fn(|_| self.rng.i8(-127..));
                    bytes.extend(scale.to_le_bytes().into_iter().chain(codes.map(|it| it as u8)));
                    values.extend(codes.map(|code| scale.to_f64() * f64::from(code)));
                }
                WeightType::Q4_0 => {
                    let scale = f16::from_f32(random / 4.0);
                    let pairs: [u8; 16] = std::array::from_fn(|_| self.rng.u8(..));
                    bytes.extend(scale.to_le_bytes().into_iter().chain(pairs));
                    let codes = [pairs.map(|it| it & 15), pairs.map(|it| it >> 4)].concat();
                    values.extend(codes.iter().map(|&it| scale.to_f64() * (f64::from(it) - 8.0)));
                }
                _ => unimplemented!("{ty}"),
            }
        }
        let offset = self.stored.last().map_or(0, |it| it.offset + it.bytes.len() as u64) | 1;
        let name = format!("w{}", self.stored.len());
        let weight = self.graph.weight(&name, ty, shape.map(|size| size as u32), offset);
        self.stored.push(Stored { weight, bytes, offset });
        (weight, values.chunks(shape[1]).map(Vec::from).collect())
    }
}

impl Case {
    pub fn in_memory(&self) -> Weights<'_> {
        self.stored.iter().fold(Weights::default(), |all, it| all.bytes(it.weight, &it.bytes))
    }

    /// Every weight at its declared offset.
    pub fn file(&self) -> Vec<u8> {
        let mut file = Vec::new();
        for stored in &self.stored {
            file.resize(stored.offset as usize, 0xff);
            file.extend(&stored.bytes);
        }
        file
    }

    pub fn inputs(&self, rows: std::ops::Range<usize>) -> Inputs<'_> {
        let tokens = self.tokens.as_ref().map(|all| Inputs::default().tokens(&all[rows.clone()]));
        self.inputs.iter().fold(tokens.unwrap_or_default(), |inputs, (name, values)| {
            let columns = values.len() / ROWS;
            inputs.values(name, &values[rows.start * columns..rows.end * columns])
        })
    }

    pub fn start(&self, options: &Options, max_results: usize) -> Result<Runner, Error> {
        Runner::new(options, &self.graph, &self.in_memory(), max_results)
    }

    /// The results of all rows, in steps of `rows`.
    pub fn run(&self, runner: &mut Runner, rows: usize) -> Vec<f32> {
        let steps = (0..ROWS).step_by(rows).map(|first| first..ROWS.min(first + rows));
        steps.flat_map(|rows| runner.step(&self.inputs(rows)).unwrap().results).collect()
    }

    /// The largest difference from the naive results, over the largest of those. NaN if one is.
    pub fn error(&self, results: &[f32]) -> f64 {
        let expected = self.expected.concat();
        assert_eq!(results.len(), expected.len());
        let differences = results.iter().zip(&expected).map(|(&a, b)| (f64::from(a) - b).abs());
        let largest = expected.iter().map(|it| it.abs()).fold(0.0, f64::max);
        differences.max_by(f64::total_cmp).unwrap() / largest
    }
}
