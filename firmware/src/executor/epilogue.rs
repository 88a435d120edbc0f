//! Fused epilogues: store, residual add, SwiGLU and GeGLU gates, and elementwise multiply.

use forebay_shared::program::Epilogue;

use crate::executor::fault::TaskError;
use crate::executor::worker::Core;
use crate::kernels::Activation;
use crate::memory::AreaMut;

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
    result.chunks_exact(out.width()).enumerate().try_for_each(|(row, result)| {
        core.update(out.reborrow().row(row), |out: &mut [f32]| match how {
            Epilogue::ADD => kernels.add_scaled(out, result, 1.0),
            Epilogue::SILU_GATE => kernels.gate(Activation::Silu, out, result),
            Epilogue::GELU_GATE => kernels.gate(Activation::GeluTanh, out, result),
            _ => out.iter_mut().zip(result).for_each(|(out, factor)| *out *= factor),
        })
    })
}
