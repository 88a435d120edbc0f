//! Runs a small MLP on the board that is named, or on `native`, and prints what a step takes.

use forebay::Options;
use forebay::planning::{GraphBuilder, Inputs, Runner, WeightType, Weights};

const ROWS: usize = 8;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let mut graph = GraphBuilder::default();
    let up = graph.weight("up", WeightType::F32, [256, 64], 0);
    let down = graph.weight("down", WeightType::F32, [4, 256], 0);
    let x = graph.input("x", 64);
    let wide = graph.linear("wide", &x, up);
    let wide = graph.silu(wide);
    let graph = graph.finish(&wide, down)?;

    let wave = |length| Vec::from_iter((0..length).map(|at: usize| (at as f32).sin() / 8.0));
    let up_values = wave(256 * 64);
    let down_values = wave(4 * 256);
    let weights = Weights::default().values(up, &up_values).values(down, &down_values);

    let board = std::env::args().nth(1).unwrap_or("native".to_owned());
    let mut runner = Runner::new(&Options::default().board(board), &graph, &weights, ROWS)?;
    let x = wave(ROWS * 64);
    let inputs = Inputs::default().values("x", &x);
    // The first step also waits for the weights.
    runner.step(&inputs)?;
    let output = runner.step(&inputs)?;
    println!("first row: {:?}", &output.results[..4]);
    println!(
        "{} multiply-adds in {} ticks, at {} a second",
        output.multiply_adds,
        output.ticks,
        runner.ticks_per_second()
    );
    Ok(())
}
