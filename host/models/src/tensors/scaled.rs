//! Quantized safetensors, whose scales are a tensor beside the weights: FP8, MXFP4, NVFP4 and INT4.
//! Each is known by its tensors' names and types, so a checkpoint may mix them.

use forebay_checkpoint::{Checkpoint, Encoding, Tensor};
use forebay_planner::graph::{Location, Stored};
use forebay_shared::weight::WeightType;

use super::claims::Claims;
use super::global_scales;
use crate::error::ModelError;

pub(super) const FP8: &str = "F8_E4M3";
const E8M0: &str = "F8_E8M0";
/// What MXFP4 puts after the name of a weight.
const MXFP4_BLOCKS: &str = "_blocks";
/// What compressed-tensors puts after the name of a weight of 4 bits.
pub(super) const PACKED: &str = "_packed";

/// Whether the checkpoint has the weight `name` under the name of its packed form.
pub(super) fn is_packed(claims: &Claims, name: &str) -> bool {
    let has = |ending| claims.checkpoint.tensor(&format!("{name}{ending}")).is_some();
    has(MXFP4_BLOCKS) || has(PACKED)
}

pub(super) fn wrong_type(
    claims: &Claims,
    name: &str,
    tensor: &Tensor,
    expected: &'static str,
) -> ModelError {
    let path = claims.path_of(tensor);
    let found = tensor.encoding.to_string();
    ModelError::WrongType { path, tensor: name.to_owned(), found, expected }
}

/// The weight `name` of `shape`, if it is stored in one of these ways.
pub(super) fn take(
    claims: &mut Claims,
    name: &str,
    shape: &[u32],
) -> Result<Option<(WeightType, Stored)>, ModelError> {
    let checkpoint = claims.checkpoint;
    let &[ref outer @ .., columns] = shape else { return Ok(None) };
    let taken = match (checkpoint.tensor(name), outer) {
        (Some(tensor), &[ref outer @ .., rows]) if is(tensor, FP8) => {
            fp8(claims, name, outer, rows, columns)
        }
        (Some(tensor), _)
            if is(tensor, "I8") && checkpoint.tensor(&module_scales(name)).is_some() =>
        {
            deepseek_fp4(claims, name, outer, columns)
        }
        // ModelOpt keeps the weight's own name.
        (Some(tensor), _) if is(tensor, "U8") && checkpoint.tensor(&scales_of(name)).is_some() => {
            nvfp4(claims, name, name, outer, columns)
        }
        (None, _) if is_packed(claims, name) => {
            let packed = format!("{name}{PACKED}");
            match checkpoint.tensor(&packed) {
                Some(tensor) if is(tensor, "U8") => nvfp4(claims, name, &packed, outer, columns),
                Some(_) => int4(claims, name, &packed, outer, columns),
                None => mxfp4(claims, name, outer, columns),
            }
        }
        _ => return Ok(None),
    };
    taken.map(Some)
}

/// What compressed-tensors and ModelOpt call a weight's scales.
fn scales_of(name: &str) -> String {
    format!("{name}_scale")
}

/// What DeepSeek-V4 calls them.
fn module_scales(name: &str) -> String {
    format!("{}.scale", name.strip_suffix(".weight").unwrap_or(name))
}

/// The name of the scales of the FP8 weight `name`. All these names are of factors.
pub(super) fn fp8_scales(checkpoint: &Checkpoint, name: &str) -> String {
    let mut names = [scales_of(name), module_scales(name)].into_iter();
    names.find(|it| checkpoint.tensor(it).is_some()).unwrap_or_else(|| scales_of(name) + "_inv")
}

/// The name of the scales of `name`, if that is FP8 with a scale for each of its several rows.
pub(super) fn row_scales(checkpoint: &Checkpoint, name: &str) -> Option<String> {
    let weight = checkpoint.tensor(name).filter(|weight| is(weight, FP8))?;
    let (_, rows) = weight.shape.split_last()?;
    let scales = fp8_scales(checkpoint, name);
    let is_by_row = checkpoint.tensor(&scales)?.shape.strip_suffix(&[1]) == Some(rows);
    (is_by_row && rows.last() > Some(&1)).then_some(scales)
}

/// FP8 weights whose scales apply to the result of a GEMM.
pub(super) fn unscaled_fp8(
    claims: &mut Claims,
    name: &str,
    outer: &[u32],
    columns: u32,
) -> Result<Location, ModelError> {
    blocks_per_row(claims, name, WeightType::Fp8PerTensor, columns)?;
    claim_typed(claims, name, FP8, &[outer, &[columns]].concat())
}

fn fp8(
    claims: &mut Claims,
    name: &str,
    outer: &[u32],
    rows: u32,
    columns: u32,
) -> Result<(WeightType, Stored), ModelError> {
    if global_scales::name_for(claims.checkpoint, name, claims.find(name)?).is_some() {
        let data = unscaled_fp8(claims, name, &[outer, &[rows]].concat(), columns)?;
        return Ok((WeightType::Fp8PerTensor, Stored::new(data, None)));
    }
    if let Some(scales) = row_scales(claims.checkpoint, name) {
        return Err(ModelError::RowScales { path: claims.path_of(claims.find(&scales)?), scales });
    }
    let scales = fp8_scales(claims.checkpoint, name);
    let (ty, scale_type) = match claims.find(&scales)? {
        stored if is(stored, "BF16") => (WeightType::Fp8Bf16, "BF16"),
        stored if is(stored, E8M0) => (WeightType::Fp8E8m0, E8M0),
        _ => (WeightType::Fp8, "F32"),
    };
    let shape_in_blocks =
        [rows.div_ceil(ty.rows_per_scale() as u32), blocks_per_row(claims, name, ty, columns)?];
    let data = claim_typed(claims, name, FP8, &[outer, &[rows, columns]].concat())?;
    let scales = claim_typed(claims, &scales, scale_type, &[outer, &shape_in_blocks].concat())?;
    Ok((ty, Stored::new(data, Some(scales))))
}

fn mxfp4(
    claims: &mut Claims,
    name: &str,
    outer: &[u32],
    columns: u32,
) -> Result<(WeightType, Stored), ModelError> {
    let ty = WeightType::Mxfp4Split;
    let data = format!("{name}{MXFP4_BLOCKS}");
    let shape_in_blocks = [outer, &[blocks_per_row(claims, &data, ty, columns)?]].concat();
    let data = claim_typed(
        claims,
        &data,
        "U8",
        &[&shape_in_blocks[..], &[ty.block_bytes() as u32]].concat(),
    )?;
    let scales = claim_typed(claims, &format!("{name}_scales"), "U8", &shape_in_blocks)?;
    Ok((ty, Stored::new(data, Some(scales))))
}

/// MXFP4 as DeepSeek-V4 has it: the weight keeps its name, and is a matrix of I8.
fn deepseek_fp4(
    claims: &mut Claims,
    name: &str,
    outer: &[u32],
    columns: u32,
) -> Result<(WeightType, Stored), ModelError> {
    let ty = WeightType::Mxfp4Split;
    let blocks = blocks_per_row(claims, name, ty, columns)?;
    let data = claim_typed(claims, name, "I8", &[outer, &[columns / 2]].concat())?;
    let scales = claim_typed(claims, &module_scales(name), E8M0, &[outer, &[blocks]].concat())?;
    Ok((ty, Stored::new(data, Some(scales))))
}

/// The weight `name`, whose levels are the tensor `packed`.
fn int4(
    claims: &mut Claims,
    name: &str,
    packed: &str,
    outer: &[u32],
    columns: u32,
) -> Result<(WeightType, Stored), ModelError> {
    let scales = scales_of(name);
    let (ty, scale_type) = match claims.find(&scales)?.encoding {
        Encoding::Weights(WeightType::F16) => (WeightType::Int4F16, "F16"),
        _ => (WeightType::Int4, "BF16"),
    };
    let groups = blocks_per_row(claims, packed, ty, columns)?;
    let data = claim_typed(claims, packed, "I32", &[outer, &[columns / 8]].concat())?;
    let scales = claim_typed(claims, &scales, scale_type, &[outer, &[groups]].concat())?;
    Ok((ty, Stored::new(data, Some(scales))))
}

/// The same for NVFP4.
fn nvfp4(
    claims: &mut Claims,
    name: &str,
    packed: &str,
    outer: &[u32],
    columns: u32,
) -> Result<(WeightType, Stored), ModelError> {
    let ty = WeightType::Nvfp4Split;
    let groups = 2 * blocks_per_row(claims, packed, ty, columns)?;
    let data = claim_typed(claims, packed, "U8", &[outer, &[columns / 2]].concat())?;
    let scales = claim_typed(claims, &scales_of(name), FP8, &[outer, &[groups]].concat())?;
    // Only GGUF leaves out a global scale of 1.
    if let Some(global) = global_scales::name_for(claims.checkpoint, packed, claims.find(packed)?) {
        claims.find(&global.name)?;
    }
    Ok((ty, Stored::new(data, Some(scales))))
}

fn blocks_per_row(
    claims: &Claims,
    name: &str,
    ty: WeightType,
    columns: u32,
) -> Result<u32, ModelError> {
    let block = ty.block_weights() as u32;
    if columns.is_multiple_of(block) {
        return Ok(columns / block);
    }
    Err(ModelError::BrokenBlock {
        path: claims.path_of(claims.find(name)?),
        tensor: name.to_owned(),
        block,
    })
}

fn claim_typed(
    claims: &mut Claims,
    name: &str,
    expected: &'static str,
    shape: &[u32],
) -> Result<Location, ModelError> {
    let tensor = claims.find(name)?;
    if !is(tensor, expected) {
        return Err(wrong_type(claims, name, tensor, expected));
    }
    claims.claim(name, tensor, shape, true)
}

pub(super) fn is(tensor: &Tensor, ty: &str) -> bool {
    match &tensor.encoding {
        Encoding::Weights(found) => found.name() == ty,
        Encoding::Other(found) => **found == *ty,
    }
}
