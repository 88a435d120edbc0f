//! Fused epilogues: store, residual add, SwiGLU and GeGLU gates, and elementwise multiply.

use forebay_shared::program::Epilogue;

use crate::executor::fault::TaskError;
use crate::executor::worker::Core;
use crate::kernels::Activation;
use crate::memory::AreaMut;
use crate::sram::ALIGN;

/// Combines `scale * result`, rows without gaps, with `out`.
pub(super) fn epilogue(
    core: &mut Core<'_>,
    mut out: AreaMut<'_>,
    result: &mut [f32],
    how: Epilogue,
    scale: f32,
) -> Result<(), TaskError> {
    let kernels = core.kernels;
    if scale != 1.0 {
        kernels.scale(result, scale);
    }
    if how == Epilogue::STORE {
        return core.store(out, result);
    }
    let width = out.width();
    // In place, each row is a slice of its own. Through DMA, few large transfers are cheaper.
    let fitting = core.stack.free_bytes().saturating_sub(ALIGN) / out.row_bytes();
    let height = if core.chip.reaches(&out) { 1 } else { fitting.max(1) };
    result.chunks(height * width).try_for_each(|result| {
        core.update(out.split_off_rows(result.len() / width), |out: &mut [f32]| match how {
            Epilogue::ADD => kernels.add_scaled(out, result, 1.0),
            Epilogue::SILU_GATE => kernels.gate(Activation::Silu, out, result),
            Epilogue::GELU_GATE => kernels.gate(Activation::GeluTanh, out, result),
            _ => out.iter_mut().zip(result).for_each(|(out, factor)| *out *= factor),
        })
    })
}
