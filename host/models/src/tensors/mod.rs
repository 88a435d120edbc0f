//! Hands a checkpoint's tensors to the graph, checking each shape, and notices those left over.

mod claims;
mod global_scales;
mod scaled;
mod schemes;
mod sharded_table;

use std::path::PathBuf;

use forebay_checkpoint::{Checkpoint, Format};
use forebay_planner::graph::{Builder, Location, Stored, Weight};
use forebay_shared::weight::WeightType;

use self::claims::Claims;
pub(crate) use self::schemes::check_quantization;
use crate::error::ModelError;

/// Endings of tensors that old exporters saved although they follow from the config.
const DERIVED: [&str; 3] = [".rotary_emb.inv_freq", ".attn.bias", ".attn.masked_bias"];

/// Endings of what a quantizer saves and no kernel needs: the scales with which it would round
/// activations and the KV cache, and the shape of a packed weight.
const UNNEEDED: [&str; 6] = [
    ".input_scale",
    ".input_global_scale",
    ".activation_scale",
    ".k_scale",
    ".v_scale",
    ".weight_shape",
];

pub(crate) struct Tensors<'a> {
    claims: Claims<'a>,
}

impl<'a> Tensors<'a> {
    pub fn new(checkpoint: &'a Checkpoint) -> Self {
        Self { claims: Claims::new(checkpoint) }
    }

    pub fn has(&self, name: &str) -> bool {
        self.claims.checkpoint.tensor(name).is_some() || scaled::is_packed(&self.claims, name)
    }

    /// Has `graph` apply each tensor's global scale wherever it uses the tensor.
    pub fn declare_global_scales(&mut self, graph: &mut Builder) -> Result<(), ModelError> {
        global_scales::declare_all(&mut self.claims, graph)
    }

    pub fn has_shape(&self, name: &str, shape: [u32; 3]) -> bool {
        self.claims.checkpoint.tensor(name).is_some_and(|it| it.shape[..] == shape.map(u64::from))
    }

    /// Counts a tensor as used, if it is there, because others hold all that it does.
    pub fn skip(&mut self, name: &str) {
        if let Some(tensor) = self.claims.checkpoint.tensor(name) {
            self.claims.count_as_used(tensor);
        }
    }

    /// Whether the graph already has this tensor.
    pub fn is_taken(&self, name: &str) -> bool {
        self.claims.checkpoint.tensor(name).is_some_and(|tensor| self.claims.is_used(tensor))
    }

    pub fn is_gguf(&self) -> bool {
        self.claims.checkpoint.format() == Format::Gguf
    }

    /// Whether a GGUF file has this tensor. GGUF has no settings for biases and fused tensors.
    pub fn gguf_has(&self, name: &str) -> bool {
        self.is_gguf() && self.has(name)
    }

    /// The size of the outermost dimension, or the nearest from 1 to `max`.
    pub fn rows(&self, name: &str, max: u32) -> Result<u32, ModelError> {
        Ok(self
            .claims
            .find(name)?
            .shape
            .first()
            .map_or(1, |&rows| rows.clamp(1, max.into()) as u32))
    }

    pub fn matrix(&mut self, name: &str, rows: u32, columns: u32) -> Result<Weight, ModelError> {
        self.take(name, &[rows, columns], rows, columns)
    }

    /// As [`matrix`](Self::matrix), for a caller that can multiply each output by a scale. Those
    /// scales come second, if the weights are FP8 with one for each row.
    pub fn matrix_with_row_scales(
        &mut self,
        name: &str,
        rows: u32,
        columns: u32,
    ) -> Result<(Weight, Option<Weight>), ModelError> {
        let Some(scales) = scaled::row_scales(self.claims.checkpoint, name) else {
            return Ok((self.matrix(name, rows, columns)?, None));
        };
        let data = scaled::unscaled_fp8(&mut self.claims, name, &[rows], columns)?;
        let weight = Weight::new(name, WeightType::Fp8PerTensor, rows, columns, data);
        Ok((weight, Some(self.floats(&scales, &[rows], 1)?)))
    }

    /// A tensor of `count` matrices, one after the other.
    pub fn stack(
        &mut self,
        name: &str,
        count: u32,
        rows: u32,
        columns: u32,
    ) -> Result<Weight, ModelError> {
        let first = self.take(name, &[count, rows, columns], rows, columns)?;
        let scale_rows = u64::from(rows).div_ceil(first.ty.rows_per_scale() as u64);
        let matrix = |index| {
            advanced(first.matrices[0], &first, index * u64::from(rows), index * scale_rows)
        };
        Ok(Weight { matrices: (0..count.into()).map(matrix).collect(), ..first })
    }

    /// The same, of matrices stored `[K, N]`. No kernel takes those quantized.
    pub fn transposed_stack(
        &mut self,
        name: &str,
        [count, rows, columns]: [u32; 3],
    ) -> Result<Weight, ModelError> {
        let stack = self.stack(name, count, rows, columns)?;
        if stack.ty.is_float() {
            return Ok(stack);
        }
        Err(ModelError::WrongType {
            path: self.path_of_weight(&stack),
            found: stack.ty.name().to_owned(),
            tensor: stack.name,
            expected: "BF16, F16 or F32, since it is stored transposed",
        })
    }

    /// A stack of the `rows` rows from each of `firsts` on, in each matrix of `whole`.
    pub fn parts(
        &self,
        whole: &Weight,
        label: &str,
        firsts: impl IntoIterator<Item = u32>,
        rows: u32,
    ) -> Result<Weight, ModelError> {
        self.parts_at(whole, label, firsts, rows, u32::MAX)
    }

    /// The same for a matrix of each head. Those may start within a block of rows that share scales.
    pub fn heads(
        &self,
        whole: &Weight,
        label: &str,
        firsts: impl IntoIterator<Item = u32>,
        rows: u32,
    ) -> Result<Weight, ModelError> {
        // Their pages can be no longer than what all starts are multiples of.
        const MIN_PAGE_ROWS: u32 = 16;
        self.parts_at(whole, label, firsts, rows, MIN_PAGE_ROWS)
    }

    /// Each part must start at a block of scales, or at a multiple of `alignment` rows.
    fn parts_at(
        &self,
        whole: &Weight,
        label: &str,
        firsts: impl IntoIterator<Item = u32>,
        rows: u32,
        alignment: u32,
    ) -> Result<Weight, ModelError> {
        let firsts = Vec::from_iter(firsts);
        let block = whole.ty.rows_per_scale() as u32;
        if !firsts.iter().all(|first| first.is_multiple_of(block.min(alignment))) {
            let path = self.path_of_weight(whole);
            return Err(ModelError::BrokenBlock { path, tensor: whole.name.clone(), block });
        }
        let of_matrix = |&stored| {
            firsts.iter().map(move |&first| Stored {
                scale_phase: first % block,
                ..advanced(stored, whole, first.into(), (first / block).into())
            })
        };
        let matrices = whole.matrices.iter().flat_map(of_matrix).collect();
        Ok(Weight { name: format!("{}[{label}]", whole.name), rows, matrices, ..whole.clone() })
    }

    /// `columns` values from `first` on, in each row vector of `whole`.
    pub fn vector_part(whole: &Weight, label: &str, first: u32, columns: u32) -> Weight {
        let mut part =
            Weight { name: format!("{}[{label}]", whole.name), columns, ..whole.clone() };
        let skipped = whole.ty.row_bytes(first as usize) as u64;
        part.matrices.iter_mut().for_each(|stored| stored.data.offset += skipped);
        part
    }

    /// A stack of tensors that are one matrix each, and all of one type.
    pub fn gathered(
        &mut self,
        name: String,
        mut parts: impl Iterator<Item = String>,
        rows: u32,
        columns: u32,
    ) -> Result<Weight, ModelError> {
        let mut stack = self.matrix(&parts.next().unwrap_or_default(), rows, columns)?;
        for tensor in parts {
            let part = self.matrix(&tensor, rows, columns)?;
            if part.ty != stack.ty {
                return Err(ModelError::MixedExperts {
                    path: self.path_of_weight(&part),
                    tensor,
                    found: part.ty.name(),
                    expected: stack.ty.name(),
                });
            }
            stack.matrices.extend(part.matrices);
        }
        Ok(Weight { name, ..stack })
    }

    /// A tensor of floating-point numbers, as `rows` rows.
    pub fn floats(&mut self, name: &str, shape: &[u32], rows: u32) -> Result<Weight, ModelError> {
        let weight = self.take(name, shape, rows, shape.iter().product::<u32>() / rows)?;
        if !weight.ty.is_float() {
            let path = self.path_of_weight(&weight);
            return Err(ModelError::NotFloat {
                path,
                tensor: weight.name,
                found: weight.ty.name(),
            });
        }
        Ok(weight)
    }

    /// A table of I32 or I64. No kernel decodes it, so its rows pass for words of F32.
    pub fn integer_table(
        &mut self,
        name: &str,
        rows: u32,
        columns: u32,
    ) -> Result<Weight, ModelError> {
        let tensor = self.claims.find(name)?;
        let words = match tensor {
            _ if scaled::is(tensor, "I32") => 1,
            _ if scaled::is(tensor, "I64") => 2,
            _ => return Err(scaled::wrong_type(&self.claims, name, tensor, "I32 or I64")),
        };
        let data = self.claims.claim(name, tensor, &[rows, columns], false)?;
        Ok(Weight::new(name, WeightType::F32, rows, words * columns, data))
    }

    /// Refuses the weight `name` if it is a plain tensor, and not MXFP4 blocks and scales.
    pub fn require_mxfp4(&self, name: &str) -> Result<(), ModelError> {
        match self.claims.checkpoint.tensor(name) {
            Some(tensor) => Err(scaled::wrong_type(&self.claims, name, tensor, "MXFP4")),
            None => Ok(()),
        }
    }

    /// Refuses a tensor that `matters` picks and that nothing took.
    pub fn refuse_unused(&self, matters: impl Fn(&str) -> bool) -> Result<(), ModelError> {
        let unused = self.claims.checkpoint.tensors().find(|&(name, tensor)| {
            !self.claims.is_used(tensor)
                && matters(name)
                && !DERIVED.iter().chain(&UNNEEDED).any(|ending| name.ends_with(ending))
        });
        unused.map_or(Ok(()), |(name, tensor)| {
            Err(ModelError::UnusedTensor {
                path: self.claims.path_of(tensor),
                tensor: name.to_owned(),
            })
        })
    }

    fn take(
        &mut self,
        name: &str,
        shape: &[u32],
        rows: u32,
        columns: u32,
    ) -> Result<Weight, ModelError> {
        let (ty, stored) = match scaled::take(&mut self.claims, name, shape)? {
            Some(scaled) => scaled,
            None => {
                let tensor = self.claims.find(name)?;
                let ty = self.claims.checkpoint.weight_type(name, tensor)?;
                let data = self.claims.claim(name, tensor, shape, !ty.is_float())?;
                (ty, Stored::new(data, None))
            }
        };
        Ok(Weight { matrices: vec![stored], ..Weight::new(name, ty, rows, columns, stored.data) })
    }

    fn path_of_weight(&self, weight: &Weight) -> PathBuf {
        self.claims.checkpoint.files()[weight.matrices[0].data.file].path.clone()
    }
}

/// `stored` from its row `first` on, whose scales start at row `first_scale` of theirs.
fn advanced(stored: Stored, of: &Weight, first: u64, first_scale: u64) -> Stored {
    let by = |at: Location, bytes: u64| Location { offset: at.offset + bytes, ..at };
    let scale_bytes = first_scale * of.ty.row_scale_bytes(of.columns as usize) as u64;
    let scales = stored.scales.map(|at| by(at, scale_bytes));
    Stored::new(by(stored.data, first * of.row_bytes()), scales)
}
