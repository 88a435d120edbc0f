//! Quantized safetensors, whose scales are a tensor beside the weights: block-scaled FP8, and MXFP4.

use forebay_checkpoint::{Encoding, Tensor};
use forebay_planner::graph::{Location, Stored};
use forebay_shared::weight::WeightType;

use super::Tensors;
use crate::ModelError;
use crate::config::{Config, Key};

const FP8: &str = "F8_E4M3";
/// What MXFP4 puts after the name of a weight.
pub(super) const MXFP4_BLOCKS: &str = "_blocks";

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

impl Tensors<'_> {
    pub fn require_mxfp4(&self, name: &str) -> Result<(), ModelError> {
        self.checkpoint
            .tensor(name)
            .map_or(Ok(()), |tensor| Err(self.wrong_type(name, tensor, "MXFP4")))
    }

    fn wrong_type(&self, name: &str, tensor: &Tensor, expected: &'static str) -> ModelError {
        let (path, found) = (self.path_of(tensor), tensor.encoding.to_string());
        ModelError::WrongType { path, tensor: name.to_owned(), found, expected }
    }

    /// The weight `name` of `shape`, if it is stored in either way.
    pub(super) fn scaled(
        &mut self,
        name: &str,
        shape: &[u32],
    ) -> Result<Option<(WeightType, Stored)>, ModelError> {
        match (self.checkpoint.tensor(name), shape) {
            (Some(tensor), &[ref outer @ .., rows, columns]) if is(tensor, FP8) => {
                self.fp8(name, outer, rows, columns).map(Some)
            }
            (None, &[ref outer @ .., columns]) if self.has(name) => {
                self.mxfp4(name, outer, columns).map(Some)
            }
            _ => Ok(None),
        }
    }

    fn fp8(
        &mut self,
        name: &str,
        outer: &[u32],
        rows: u32,
        columns: u32,
    ) -> Result<(WeightType, Stored), ModelError> {
        let scales = format!("{name}_scale_inv");
        let (ty, scale_type) = match self.find(&scales)?.encoding {
            Encoding::Weights(WeightType::Bf16) => (WeightType::Fp8Bf16, "BF16"),
            _ => (WeightType::Fp8, "F32"),
        };
        let blocks = [rows.div_ceil(ty.rows_per_scale() as u32), self.blocks(name, ty, columns)?];
        let data = self.plane(name, FP8, &[outer, &[rows, columns]].concat())?;
        let scales = self.plane(&scales, scale_type, &[outer, &blocks].concat())?;
        Ok((ty, Stored { data, scales: Some(scales) }))
    }

    fn mxfp4(
        &mut self,
        name: &str,
        outer: &[u32],
        columns: u32,
    ) -> Result<(WeightType, Stored), ModelError> {
        let (ty, data) = (WeightType::Mxfp4Split, format!("{name}{MXFP4_BLOCKS}"));
        let blocks = [outer, &[self.blocks(&data, ty, columns)?]].concat();
        let data = self.plane(&data, "U8", &[&blocks[..], &[ty.block_bytes() as u32]].concat())?;
        let scales = self.plane(&format!("{name}_scales"), "U8", &blocks)?;
        Ok((ty, Stored { data, scales: Some(scales) }))
    }

    /// The blocks in a row of `columns`.
    fn blocks(&self, name: &str, ty: WeightType, columns: u32) -> Result<u32, ModelError> {
        let block = ty.block_weights() as u32;
        if columns.is_multiple_of(block) {
            return Ok(columns / block);
        }
        Err(ModelError::BrokenBlock {
            path: self.path_of(self.find(name)?),
            tensor: name.to_owned(),
            block,
        })
    }

    fn plane(
        &mut self,
        name: &str,
        expected: &'static str,
        shape: &[u32],
    ) -> Result<Location, ModelError> {
        let tensor = self.find(name)?;
        if !is(tensor, expected) {
            return Err(self.wrong_type(name, tensor, expected));
        }
        self.claim(name, tensor, shape, true)
    }
}

fn is(tensor: &Tensor, ty: &str) -> bool {
    match &tensor.encoding {
        Encoding::Weights(found) => found.name() == ty,
        Encoding::Other(found) => **found == *ty,
    }
}
