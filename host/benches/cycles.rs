//! Prints the ticks of one GEMM with random weights on a board, from packed inputs to stored outputs.
//! `cargo xtask bench cycles` runs it as `cycles BOARD FLASH ENGINE TYPE M N K`.

use std::error::Error;

use forebay::Options;
use forebay::planning::{GraphBuilder, Inputs, Runner, WeightType, Weights};

fn main() -> Result<(), Box<dyn Error>> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let [board, flash, engine, ty, m, n, k] = &arguments[..] else {
        return Err("run `cargo xtask bench cycles`".into());
    };
    let types = [WeightType::Q8_0, WeightType::Q4_0];
    let ty = types.into_iter().find(|it| it.name() == ty).ok_or("the type is Q8_0 or Q4_0")?;
    let [m, n, k]: [usize; 3] = [m.parse()?, n.parse()?, k.parse()?];

    let mut graph = GraphBuilder::default();
    let matrix = graph.weight("matrix", ty, [n as u32, k as u32], 0);
    let x = graph.input("x", k as u32);
    let graph = graph.finish(&x, matrix)?;

    let mut random = fastrand::Rng::with_seed(1);
    let mut blocks = vec![0; n * ty.row_bytes(k)];
    random.fill(&mut blocks);
    for block in blocks.chunks_mut(ty.block_bytes()) {
        // An F16 scale near 2^-10.
        block[1] = 0x14;
    }
    let weights = Weights::default().bytes(matrix, &blocks);
    let mut options = Options::default().board(board).engine(engine);
    if !flash.is_empty() {
        options = options.flash(flash);
    }
    let mut runner = Runner::new(&options, &graph, &weights, m)?;

    let x = Vec::from_iter((0..m * k).map(|_| random.f32() - 0.5));
    // The first step waits for the weights.
    runner.step(&Inputs::default().values("x", &x[..k]))?;
    runner.start_profile();
    let output = runner.step(&Inputs::default().values("x", &x))?;
    let expected = if engine == "cpu" { 0 } else { output.multiply_adds };
    if output.engine_multiply_adds != expected {
        return Err(format!("the board's engine does not take {m} rows of {ty}").into());
    }
    println!("{}", output.operation_ticks["MatMul"]);
    Ok(())
}
