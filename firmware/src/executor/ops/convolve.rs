//! A short causal convolution, whose last inputs are a recurrent state of fixed size.

use forebay_shared::device::Failure;
use forebay_shared::program::Convolve;

use super::vector::Vector;
use crate::executor::step::{Operands, Step, member};

pub(super) fn convolve<'a>(
    step: &mut Step<'_, 'a>,
    op: &Convolve,
    operands: &Operands<'_, 'a>,
) -> Result<(), Failure> {
    let (values, states) = (operands.area(op.values)?, operands.page_set()?);
    let taps = Vector::take(step, operands, op.taps)?;
    for run in step.input.runs() {
        let run = run?;
        let state = step.pages.take(member(&states, run.slot)?)?;
        // Each row needs the one before it, and there is too little work to split by columns.
        step.team.run_alone(|core| {
            let taps = taps.decode(core)?;
            let history = core.load::<f32>(state.area)?;
            if run.positions.start == 0 {
                history.fill(0.0);
            }
            for row in run.rows.clone() {
                core.update(values.row(row), |row| advance(row, history, taps))?;
            }
            core.store(state.area, history);
            Ok(())
        })?;
        step.pages.release_written(&[state]);
    }
    step.pages.release(&[taps.page]);
    Ok(())
}

/// Replaces each value by its column's convolution, and shifts it into that column's history.
fn advance(row: &mut [f32], history: &mut [f32], taps: &[f32]) {
    let past = history.len() / row.len();
    let columns = history.chunks_exact_mut(past).zip(taps.chunks_exact(past + 1));
    for (value, (history, taps)) in row.iter_mut().zip(columns) {
        let sum = history.iter().chain([&*value]).zip(taps).map(|(input, tap)| input * tap).sum();
        history.rotate_left(1);
        history[past - 1] = core::mem::replace(value, sum);
    }
}
