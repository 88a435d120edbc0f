//! Quantized safetensors, whose scales are a tensor beside the weights: block-scaled FP8, and
//! MXFP4.

use forebay_checkpoint::{Encoding, Tensor};
use forebay_planner::graph::{Location, Stored};
use forebay_shared::weight::WeightType;

use super::claims::Claims;
use crate::config::{Config, Key};
use crate::error::ModelError;

const FP8: &str = "F8_E4M3";
/// What MXFP4 puts after the name of a weight.
const MXFP4_BLOCKS: &str = "_blocks";

/// Refuses any quantization but those two.
pub(crate) fn check_quantization(config: &Config) -> Result<(), ModelError> {
    const ADVICE: &str = "the supported kinds are mxfp4, and fp8 as e4m3 in blocks of 128 by 128; \
                          use such a checkpoint, an unquantized one, or a GGUF file";
    const METHOD: Key = Key::json("quant_method");
    // MLX's name for it.
    config.refuse_if_on(Key::json("quantization"), ADVICE)?;
    let Some(stated) = config.section(Key::json("quantization_config"))? else { return Ok(()) };
    match stated.text(METHOD)? {
        Some("mxfp4") => return Ok(()),
        Some("fp8") => {}
        _ => return Err(stated.unsupported(METHOD, ADVICE)),
    }
    let blocks = Key::json("weight_block_size");
    if stated.get(blocks) != Some(&[128, 128].into()) {
        return Err(stated.unsupported(blocks, ADVICE));
    }
    for (key, usual) in [(Key::json("fmt"), "e4m3"), (Key::json("activation_scheme"), "dynamic")] {
        if stated.text(key)?.is_some_and(|found| found != usual) {
            return Err(stated.unsupported(key, ADVICE));
        }
    }
    Ok(())
}

/// Whether the checkpoint has the weight `name` as MXFP4 blocks.
pub(super) fn has_mxfp4(claims: &Claims, name: &str) -> bool {
    claims.checkpoint.tensor(&format!("{name}{MXFP4_BLOCKS}")).is_some()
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

/// The weight `name` of `shape`, if it is stored in either way.
pub(super) fn take(
    claims: &mut Claims,
    name: &str,
    shape: &[u32],
) -> Result<Option<(WeightType, Stored)>, ModelError> {
    match (claims.checkpoint.tensor(name), shape) {
        (Some(tensor), &[ref outer @ .., rows, columns]) if is(tensor, FP8) => {
            fp8(claims, name, outer, rows, columns).map(Some)
        }
        (None, &[ref outer @ .., columns]) if has_mxfp4(claims, name) => {
            mxfp4(claims, name, outer, columns).map(Some)
        }
        _ => Ok(None),
    }
}

fn fp8(
    claims: &mut Claims,
    name: &str,
    outer: &[u32],
    rows: u32,
    columns: u32,
) -> Result<(WeightType, Stored), ModelError> {
    let scales = format!("{name}_scale_inv");
    let (ty, scale_type) = match claims.find(&scales)?.encoding {
        Encoding::Weights(WeightType::Bf16) => (WeightType::Fp8Bf16, "BF16"),
        _ => (WeightType::Fp8, "F32"),
    };
    let shape_in_blocks =
        [rows.div_ceil(ty.rows_per_scale() as u32), blocks_per_row(claims, name, ty, columns)?];
    let data = claim_typed(claims, name, FP8, &[outer, &[rows, columns]].concat())?;
    let scales = claim_typed(claims, &scales, scale_type, &[outer, &shape_in_blocks].concat())?;
    Ok((ty, Stored { data, scales: Some(scales) }))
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
    Ok((ty, Stored { data, scales: Some(scales) }))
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

fn is(tensor: &Tensor, ty: &str) -> bool {
    match &tensor.encoding {
        Encoding::Weights(found) => found.name() == ty,
        Encoding::Other(found) => **found == *ty,
    }
}
