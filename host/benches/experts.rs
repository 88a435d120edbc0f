//! Times a layer of experts and one segmented GEMM, forward and backward, and prints the
//! milliseconds as JSON. `cargo xtask bench experts` runs it in turn with
//! `scripts/bench_experts.py`.
//!
//! Arguments: the type, then the cores, rows, experts, choices, hidden size and intermediate size.

use std::error::Error;
use std::time::Instant;

use forebay::Options;
use forebay::training::{Element, ExpertLayer, Router, SegmentedGemm, Stack, Wanted, bf16, f16};

/// The first is not counted.
const REPEATS: usize = 4;

fn noise<T>(count: usize, size: f32, narrow: fn(f32) -> T) -> Vec<T> {
    let mut seed = count as u32;
    let mut next = || {
        seed = seed.wrapping_mul(1_664_525).wrapping_add(1_013_904_223);
        narrow((seed as f32 / u32::MAX as f32 - 0.5) * size)
    };
    (0..count).map(|_| next()).collect()
}

/// The least time of `pass(false)`, and of the `pass(true)` that follows each.
fn time(
    mut pass: impl FnMut(bool) -> Result<(), forebay::Error>,
) -> Result<[f64; 2], forebay::Error> {
    let mut least = [f64::INFINITY; 2];
    for repeat in 0..REPEATS {
        for (least, is_backward) in least.iter_mut().zip([false, true]) {
            let started = Instant::now();
            pass(is_backward)?;
            if repeat > 0 {
                *least = least.min(started.elapsed().as_secs_f64() * 1e3);
            }
        }
    }
    Ok(least)
}

fn measure<T: Element>(
    sizes: [usize; 6],
    narrow: fn(f32) -> T,
) -> Result<Vec<f64>, forebay::Error> {
    let [cores, rows, experts, choices, hidden_size, intermediate_size] = sizes;
    let options = Options::default().cores(cores as u32);
    let routed_rows = rows * choices;
    let weights = noise(experts * intermediate_size * hidden_size, 0.1, narrow);
    let [up, down] =
        [[experts, intermediate_size, hidden_size], [experts, hidden_size, intermediate_size]]
            .map(|shape| Stack::new(shape, &weights));

    let x = noise(routed_rows * hidden_size, 2.0, narrow);
    let dy = noise(routed_rows * intermediate_size, 2.0, narrow);
    let offsets: Vec<_> = (0..=experts).map(|expert| expert * routed_rows / experts).collect();
    let mut gemm = SegmentedGemm::new(&options, up, routed_rows)?;
    let gemm_times = time(|is_backward| match is_backward {
        false => gemm.forward(&x, &offsets).map(drop),
        true => gemm.backward(&x, &offsets, &dy, Wanted::ALL).map(drop),
    })?;
    drop(gemm);

    let x = &x[..rows * hidden_size];
    let logits = noise(rows * experts, 2.0, f32::from);
    let router = Router::softmax(choices).renormalized();
    let mut layer = ExpertLayer::new(&options, &router, [up, up, down], rows)?;
    let layer_times = time(|is_backward| match is_backward {
        false => layer.forward(x, &logits).map(drop),
        true => layer.backward(x, Wanted::ALL).map(drop),
    })?;
    Ok([gemm_times, layer_times].concat())
}

fn main() -> Result<(), Box<dyn Error>> {
    const USAGE: &str = "run this through `cargo xtask bench experts`";
    let mut arguments = std::env::args().skip(1).filter(|argument| argument != "--bench");
    let ty = arguments.next().ok_or(USAGE)?;
    let sizes = arguments.map(|size| size.parse()).collect::<Result<Vec<_>, _>>()?;
    let sizes = sizes.try_into().or(Err(USAGE))?;
    let times = match ty.as_str() {
        "float32" => measure(sizes, f32::from)?,
        "float16" => measure(sizes, f16::from_f32)?,
        "bfloat16" => measure(sizes, bf16::from_f32)?,
        _ => return Err(USAGE.into()),
    };
    println!("{times:?}");
    Ok(())
}
