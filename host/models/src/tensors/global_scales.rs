//! Finds and reads the global scales of NVFP4 and per-tensor FP8 weights. They are the only values
//! that are read while a graph is built.

use forebay_checkpoint::{Checkpoint, Encoding, Tensor};
use forebay_planner::graph::{Builder, Location};
use forebay_shared::program::MAX_EXPERTS;
use forebay_shared::weight::WeightType;

use super::claims::Claims;
use super::scaled::{FP8, PACKED, fp8_scales, is, wrong_type};
use crate::error::ModelError;

/// Where the global scale of a stored tensor would be.
pub(super) struct ScaleName {
    pub name: String,
    /// Whether the weights are divided by it, as in compressed-tensors' NVFP4.
    divides: bool,
}

/// `None` if a tensor of this kind has no global scale.
pub(super) fn name_for(checkpoint: &Checkpoint, name: &str, tensor: &Tensor) -> Option<ScaleName> {
    let factor = |name| Some(ScaleName { name, divides: false });
    if tensor.encoding == Encoding::Weights(WeightType::Nvfp4) {
        return factor(format!("{}.scale", name.strip_suffix(".weight")?));
    }
    if is(tensor, "U8") {
        return match name.strip_suffix(PACKED) {
            Some(name) => Some(ScaleName { name: format!("{name}_global_scale"), divides: true }),
            None => factor(format!("{name}_scale_2")),
        };
    }
    let scales = is(tensor, FP8).then(|| fp8_scales(checkpoint, name))?;
    // The scales of FP8's blocks have the same name, and two dimensions even if there is one block.
    if matches!(checkpoint.tensor(&scales)?.shape[..], [] | [1]) { factor(scales) } else { None }
}

/// A stored tensor and its global scales.
struct Scaled<'a> {
    weights: &'a Tensor,
    scales: &'a Tensor,
    scale_name: ScaleName,
    /// One for each expert of a stack, or 1.
    count: u64,
}

/// Tells `graph` every global scale of the checkpoint, and counts them as used.
pub(super) fn declare_all(claims: &mut Claims, graph: &mut Builder) -> Result<(), ModelError> {
    let checkpoint = claims.checkpoint;
    let mut found = Vec::new();
    for (name, weights) in checkpoint.tensors() {
        let Some(scale_name) = name_for(checkpoint, name, weights) else { continue };
        let Some(scales) = checkpoint.tensor(&scale_name.name) else { continue };
        if !matches!(scales.encoding, Encoding::Weights(ty) if ty.is_float()) {
            return Err(wrong_type(claims, &scale_name.name, scales, "F32, F16 or BF16"));
        }
        let count = match weights.shape[..] {
            [experts, _, _] if name.ends_with("_exps.weight") => {
                experts.clamp(1, MAX_EXPERTS as u64)
            }
            _ => 1,
        };
        claims.claim(&scale_name.name, scales, &[count as u32], false)?;
        found.push(Scaled { weights, scales, scale_name, count });
    }
    // A large MoE has tens of thousands, which lie side by side in each shard.
    found.sort_unstable_by_key(|it| (it.scales.file, it.scales.offset));
    let mut values = checkpoint.read_floats(found.iter().map(|it| it.scales))?.into_iter();
    for Scaled { weights, scales, scale_name, count } in found {
        let bytes = weights.bytes / count;
        for (index, value) in (0..count).zip(&mut values) {
            if !value.is_finite() {
                return Err(ModelError::WrongType {
                    path: claims.path_of(scales),
                    tensor: scale_name.name,
                    found: value.to_string(),
                    expected: "a finite number",
                });
            }
            let start = Location { file: weights.file, offset: weights.offset + index * bytes };
            graph.global_scale(
                start,
                bytes,
                if scale_name.divides { value.recip() } else { value },
            );
        }
    }
    Ok(())
}
