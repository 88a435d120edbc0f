//! A whole GEMM as the executor does it: rows are packed, tiles go to whichever core is free, and
//! their results are copied from scratch to their place.

use std::cell::Cell;
use std::sync::RwLock;

use forebay_firmware::kernels::{Kernels, TileRows, WeightTile};
use forebay_firmware::sram::Stack;
use forebay_shared::weight::WeightType;

use crate::memory::Buffer;
use crate::tiles::Tiles;
use crate::timer::{Barrier, Timer};

/// What a plan gives each core by default.
const SCRATCH_BYTES: usize = 768 << 10;

/// Operations a second, two for each weight and row.
pub fn rate(timer: Timer, kernels: Kernels, ty: WeightType, [m, n, k]: [usize; 3]) -> f64 {
    let [data, scales] = random_blocks(kernels, ty);
    let data = Buffer::new(n * ty.row_bytes(k), &data);
    let scales = Buffer::new(n * ty.row_scale_bytes(k), &scales);
    let x = Buffer::new(4 * m * k, &random_blocks(kernels, WeightType::F32)[0]);
    let packing = kernels.packing(ty.activation_format(), k, m, SCRATCH_BYTES);
    let row_bytes = packing.row_bytes();
    let packed = Buffer::new(m * row_bytes, &[0; 64]);
    let out = Buffer::new(4 * m * n, &[0; 64]);
    let TileRows { multiple, most } = kernels.tile_rows(ty, packing);
    let fresh_tiles = || Tiles::new(n).sized(multiple, most).partitioned(timer.threads);
    let tiles = RwLock::new(fresh_tiles());

    let data = &data;
    let scales = &scales;
    let x = &x;
    let packed = &packed;
    let out = &out;
    let tiles = &tiles;
    let seconds = timer.median(|thread| {
        let mut scratch = Buffer::new(SCRATCH_BYTES, &[0; 64]);
        move |barrier: &Barrier| {
            if thread == 0 {
                *tiles.write().unwrap() = fresh_tiles();
            }
            for row in thread * m / timer.threads..(thread + 1) * m / timer.threads {
                // SAFETY: each thread has its own rows, and none reads them before the barrier.
                let to = unsafe { packed.part(row * row_bytes..(row + 1) * row_bytes) };
                kernels.pack(packing, &x.values()[row * k..][..k], to);
            }
            barrier.wait();
            let tiles = tiles.read().unwrap();
            while let Some(rows) = tiles.claim(thread, timer.threads) {
                let lookahead = tiles.with_lookahead(&rows);
                let tile = WeightTile {
                    ty,
                    rows: rows.len(),
                    columns: k,
                    data: &data.values()
                        [lookahead.start * ty.row_bytes(k)..lookahead.end * ty.row_bytes(k)],
                    scales: &scales.values()[ty.scale_span(rows.clone(), k).start as usize..],
                };
                let used = Cell::new(0);
                let mut stack = Stack::new(scratch.values_mut(), &used);
                let height = m.div_ceil(m.div_ceil(SCRATCH_BYTES / 16 / rows.len()));
                for (group, packed) in packed.values().chunks(height * row_bytes).enumerate() {
                    let mut stack = stack.frame();
                    let result = stack.alloc(packed.len() / row_bytes * rows.len()).unwrap();
                    kernels.matmul(tile, packing, packed, result, &mut stack);
                    for (row, result) in (group * height..).zip(result.chunks(rows.len())) {
                        // SAFETY: the columns are those of a tile that this thread has claimed.
                        unsafe { out.part(row * n + rows.start..row * n + rows.end) }
                            .copy_from_slice(result);
                    }
                }
            }
        }
    });
    2.0 * (m * n * k) as f64 / seconds
}

/// Some blocks and their separate scales. Their weights are of a usual size, since subnormal numbers
/// slow some CPUs down.
fn random_blocks(kernels: Kernels, ty: WeightType) -> [Vec<u8>; 2] {
    // With no scale to shrink them, random E4M3 are too large: this clears the top of the exponent.
    let mask = if ty == WeightType::Fp8PerTensor { 0xbf } else { 0xff };
    let mut state = 1u64;
    let mut random = |count: usize| -> Vec<u8> {
        let byte = |_| {
            state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
            (state >> 56) as u8 & mask
        };
        (0..count).map(byte).collect()
    };
    let mut blocks = [Vec::new(), Vec::new()];
    let mut values = vec![0.0; ty.block_weights()];
    while blocks[0].len() < 1 << 14 {
        let data = &random(ty.block_bytes());
        let scales = &random(ty.block_scale_bytes());
        kernels
            .decode(WeightTile { ty, rows: 1, columns: values.len(), data, scales }, &mut values);
        if values.iter().all(|w| w.abs() < 16.0) && values.iter().any(|w| w.abs() > 0.01) {
            blocks[0].extend(data);
            blocks[1].extend(scales);
        }
    }
    blocks
}
