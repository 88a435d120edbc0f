//! Seeded operands, and the instruction sets to try them on.

use std::fmt::Debug;

use forebay_firmware::kernels::{Isa, Kernels, WeightTile};
use forebay_shared::weight::WeightType;
use half::{bf16, f16};
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed, TestRunner};

pub fn scalar() -> Kernels {
    Kernels::new(Isa::Scalar).unwrap()
}

pub fn every_isa() -> impl Iterator<Item = Kernels> {
    Isa::ALL.iter().filter_map(|&isa| Kernels::new(isa))
}

/// Runs `test` on `cases` values of `strategy`, the same ones each time, and shrinks a failure.
/// `FOREBAY_FEWER_CASES` divides their number, for an emulator.
pub fn for_all<T: Debug>(cases: u32, strategy: impl Strategy<Value = T>, test: impl Fn(T, Noise)) {
    let divisor = std::env::var("FOREBAY_FEWER_CASES").map_or(1, |text| text.parse().unwrap());
    let cases = cases.div_ceil(divisor);
    let config = Config { cases, failure_persistence: None, ..Config::default() };
    let mut runner = TestRunner::new(Config { rng_seed: RngSeed::Fixed(1), ..config });
    let outcome = runner.run(&(strategy, any::<u64>().no_shrink()), |(value, seed)| {
        test(value, Noise(seed | 1));
        Ok(())
    });
    outcome.unwrap_or_else(|failure| panic!("{failure}"));
}

pub fn bits(values: &[f32]) -> &[u32] {
    bytemuck::cast_slice(values)
}

/// A xorshift generator.
pub struct Noise(u64);

impl Noise {
    fn next(&mut self) -> u32 {
        self.0 ^= self.0 << 13;
        self.0 ^= self.0 >> 7;
        self.0 ^= self.0 << 17;
        (self.0 >> 32) as u32
    }

    pub fn below(&mut self, end: usize) -> usize {
        self.next() as usize % end
    }

    /// Uniform between `-limit` and `limit`.
    pub fn floats(&mut self, count: usize, limit: f32) -> Vec<f32> {
        (0..count).map(|_| self.next() as i32 as f32 / i32::MAX as f32 * limit).collect()
    }

    /// A block and its separate scales, whose largest weight is neither tiny nor huge.
    fn block(&mut self, ty: WeightType) -> Vec<u8> {
        let value = self.floats(1, 4.0)[0];
        match ty {
            WeightType::F32 => return value.to_le_bytes().into(),
            WeightType::F16 => return f16::from_f32(value).to_le_bytes().into(),
            WeightType::Bf16 => return bf16::from_f32(value).to_le_bytes().into(),
            _ => {}
        }
        let mut values = vec![0.0; ty.block_weights()];
        // With no scale to shrink them, random E4M3 are too large: this clears the top of the exponent.
        let mask = if ty == WeightType::Fp8PerTensor { 0xbf } else { 0xff };
        loop {
            let length = ty.block_bytes() + ty.block_scale_bytes();
            let bytes: Vec<u8> = (0..length).map(|_| self.next() as u8 & mask).collect();
            let (data, scales) = bytes.split_at(ty.block_bytes());
            let tile = WeightTile { ty, rows: 1, columns: values.len(), data, scales };
            scalar().decode(tile, &mut values);
            if values.iter().all(|w| w.abs() < 16.0) && values.iter().any(|w| w.abs() > 0.5) {
                return bytes;
            }
        }
    }
}

/// Random weights that start at an odd place and end with their allocation.
pub struct Matrix {
    pub ty: WeightType,
    pub rows: usize,
    pub columns: usize,
    skip: usize,
    data: Vec<u8>,
    scales: Vec<u8>,
}

impl Matrix {
    pub fn new(ty: WeightType, rows: usize, columns: usize, noise: &mut Noise) -> Self {
        let blocks: Vec<_> = (0..61).map(|_| noise.block(ty)).collect();
        let skip = noise.below(64);
        let mut data = vec![0xff; skip];
        let mut scales = Vec::new();
        for _ in 0..rows * columns / ty.block_weights() {
            let (block, scale) = blocks[noise.below(blocks.len())].split_at(ty.block_bytes());
            data.extend(block);
            scales.extend(scale);
        }
        data.shrink_to_fit();
        Self { ty, rows, columns, skip, data, scales }
    }

    /// The same shape with any bytes, so its scales may be subnormal, infinite or NaN.
    pub fn scrambled(mut self, noise: &mut Noise) -> Self {
        self.data.iter_mut().chain(&mut self.scales).for_each(|byte| *byte = noise.next() as u8);
        self
    }

    /// The same shape with `byte` everywhere, but for the `spared` places of each block.
    pub fn filled(mut self, byte: u8, spared: &[usize]) -> Self {
        for block in self.data[self.skip..].chunks_mut(self.ty.block_bytes()) {
            let places = block.iter_mut().enumerate();
            places.filter(|(at, _)| !spared.contains(at)).for_each(|(_, to)| *to = byte);
        }
        self
    }

    pub fn tile(&self, rows: std::ops::Range<usize>) -> WeightTile<'_> {
        let Self { ty, columns, .. } = *self;
        let data = &self.data[self.skip + rows.start * ty.row_bytes(columns)..];
        let scale_row = if ty.rows_per_scale() > 1 { 0 } else { rows.start };
        let scales = &self.scales[scale_row * ty.row_scale_bytes(columns)..];
        WeightTile { ty, rows: rows.len(), columns, data, scales }
    }

    pub fn values(&self, kernels: Kernels) -> Vec<f32> {
        let mut values = vec![f32::NAN; self.rows * self.columns];
        kernels.decode(self.tile(0..self.rows), &mut values);
        values
    }
}
