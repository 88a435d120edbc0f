//! Counts the work of one decode step, with the executor's own tiles. `cargo xtask bench cores` runs
//! it as `cores MODEL TOKENS CORES...`.
//!
//! For each number of cores and each kind of operation it prints a line: the cores, the kind, the
//! work, the critical path and the barriers.

use std::error::Error;
use std::sync::Arc;

use forebay_checkpoint::Checkpoint;
use forebay_driver::device::BoardSpec;
use forebay_driver::engine::{BatchEntry, Engine, SequenceId, Setup};
use forebay_firmware::work_counter::{WorkCount, WorkCounter};
use forebay_planner::{HostShare, OptionalCapacity, PlanRequest, Workload};
use forebay_shared::plan::ExecutionResidency;

const SEQUENCE: SequenceId = SequenceId { model: 0, slot: 0 };

fn main() -> Result<(), Box<dyn Error>> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let [model, tokens, all_cores @ ..] = &arguments[..] else {
        return Err("run `cargo xtask bench cores`".into());
    };
    let tokens: u32 = tokens.parse()?;
    let checkpoint = Checkpoint::open(model.as_ref())?;
    let description = forebay_models::describe(&checkpoint)?;
    let workload = Workload {
        graph: &description.graph,
        first_file: 0,
        max_positions: description.max_positions as u32,
        is_draft: false,
    };
    for cores in all_cores {
        let planned = forebay_planner::plan(&[workload], &request(cores.parse()?, tokens + 1))?;
        let counter = Arc::new(WorkCounter::default());
        let board = BoardSpec::counting(Arc::clone(&counter));
        let mut engine =
            Engine::start(planned, Setup::on_board(&board, false, checkpoint.files()))?;
        // The tiles do not depend on what the KV cache holds, so no prompt is computed.
        engine.set_tokens(SEQUENCE, &vec![0; tokens as usize])?;
        // The first step meets the weights as they load, and so in more and smaller parallel-fors.
        let mut counts = Vec::new();
        for _ in 0..2 {
            engine.roll_back(SEQUENCE, tokens as usize);
            engine.step(&[BatchEntry::new(SEQUENCE, &[0], 1)])?;
            counts = counter.take().collect();
        }
        for (kind, WorkCount { work, critical_path, barriers, .. }) in counts {
            println!("{cores} {kind:?} {work} {critical_path} {barriers}");
        }
    }
    Ok(())
}

/// With memory to spare.
fn request(cores: u32, context: u32) -> PlanRequest {
    PlanRequest {
        memory: 64 << 30,
        sram: None,
        hbm: None,
        host_cache: None,
        residency: Some(ExecutionResidency::FullyResident),
        chips: 1,
        machines: 1,
        cores,
        context: Some(context),
        longest_sequence: None,
        longest_prompt: Some(1),
        sequences: 1,
        outputs: 1,
        optional: OptionalCapacity::default(),
        host: HostShare::default(),
        board: Default::default(),
    }
}
