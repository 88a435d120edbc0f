//! Trains a layer of experts to imitate another, on a board whose HBM cannot hold its weights.

use forebay::Options;
use forebay::training::{ExpertLayer, Router, Stack, Wanted};

const EXPERTS: usize = 32;
const WIDTH: usize = 128;
const INNER: usize = 128;
const ROWS: usize = 96;
const HBM_BYTES: u64 = 2 << 20;

/// Evenly spread numbers with this standard deviation.
fn noise(count: usize, deviation: f32, seed: &mut u32) -> Vec<f32> {
    let mut next = || {
        *seed = seed.wrapping_mul(1_664_525).wrapping_add(1_013_904_223);
        (*seed as f32 / u32::MAX as f32 - 0.5) * 12f32.sqrt() * deviation
    };
    (0..count).map(|_| next()).collect()
}

fn random_layer(seed: &mut u32) -> Result<ExpertLayer<f32>, forebay::Error> {
    let shapes = [[EXPERTS, INNER, WIDTH], [EXPERTS, INNER, WIDTH], [EXPERTS, WIDTH, INNER]];
    let values =
        shapes.map(|[experts, n, k]| noise(experts * n * k, (k as f32).sqrt().recip(), seed));
    let weights = [0, 1, 2].map(|at| Stack::new(shapes[at], &values[at]));
    let (options, router) = (Options::default().hbm(HBM_BYTES), Router::softmax(2).renormalized());
    ExpertLayer::new(&options, &router, weights, ROWS)
}

/// The loss before each step.
fn train(steps: usize) -> Result<Vec<f32>, forebay::Error> {
    let seed = &mut 1;
    let (x, mut logits) = (noise(ROWS * WIDTH, 1.0, seed), noise(ROWS * EXPERTS, 1.0, seed));
    let target = random_layer(seed)?.forward(&x, &logits)?;

    let (mut layer, mut losses) = (random_layer(seed)?, Vec::new());
    for _ in 0..steps {
        let y = layer.forward(&x, &logits)?;
        let error: Vec<f32> = y.iter().zip(&target).map(|(y, target)| y - target).collect();
        losses.push(error.iter().map(|error| error * error).sum::<f32>() / error.len() as f32);

        let gradients = layer.backward(&error, Wanted::ALL)?;
        layer.descend(0.002)?;
        // The router is the caller's. This one has nothing but a logit for each row and expert.
        for (logit, gradient) in logits.iter_mut().zip(gradients.router_logits.iter().flatten()) {
            *logit -= 0.002 * gradient;
        }
    }
    Ok(losses)
}

fn main() -> Result<(), forebay::Error> {
    println!(
        "{} MiB of weights, {} MiB of HBM",
        (12 * EXPERTS * INNER * WIDTH) >> 20,
        HBM_BYTES >> 20
    );
    for (step, loss) in train(41)?.iter().enumerate().step_by(5) {
        println!("step {step:2}: loss {loss:.5}");
    }
    Ok(())
}

#[test]
fn the_loss_falls() {
    let losses = train(20).unwrap();
    assert!(losses.is_sorted_by(|a, b| a > b) && losses[19] < losses[0] / 10.0, "{losses:?}");
}
