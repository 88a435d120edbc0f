//! Hands a checkpoint's tensors to the graph, checking each shape, and notices those left over.

mod scaled;

use std::collections::HashSet;
use std::path::PathBuf;

use forebay_checkpoint::{Checkpoint, Format, Tensor};
use forebay_planner::graph::{Location, Stored, Weight};

pub(super) use self::scaled::check_quantization;
use super::ModelError;

/// Endings of tensors that old exporters saved although they follow from the config.
const DERIVED: [&str; 3] = [".rotary_emb.inv_freq", ".attn.bias", ".attn.masked_bias"];

pub(super) struct Tensors<'a> {
    checkpoint: &'a Checkpoint,
    used: HashSet<(usize, u64)>,
}

impl<'a> Tensors<'a> {
    pub fn new(checkpoint: &'a Checkpoint) -> Self {
        Self { checkpoint, used: HashSet::new() }
    }

    pub fn has(&self, name: &str) -> bool {
        let has = |name: &str| self.checkpoint.tensor(name).is_some();
        has(name) || has(&format!("{name}{}", scaled::MXFP4_BLOCKS))
    }

    /// Counts a tensor as used, if it is there, because others hold all that it does.
    pub fn skip(&mut self, name: &str) {
        self.used.extend(self.checkpoint.tensor(name).map(|tensor| (tensor.file, tensor.offset)));
    }

    pub fn is_gguf(&self) -> bool {
        self.checkpoint.format() == Format::Gguf
    }

    /// Whether a GGUF file has this tensor. GGUF has no settings for biases and fused tensors.
    pub fn implies(&self, name: &str) -> bool {
        self.is_gguf() && self.has(name)
    }

    /// The size of the outermost dimension, or the nearest from 1 to `most`.
    pub fn rows(&self, name: &str, max: u32) -> Result<u32, ModelError> {
        Ok(self.find(name)?.shape.first().map_or(1, |&rows| rows.clamp(1, max.into()) as u32))
    }

    pub fn matrix(&mut self, name: &str, rows: u32, columns: u32) -> Result<Weight, ModelError> {
        self.take(name, &[rows, columns], rows, columns)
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

    /// A stack of the `rows` rows from each of `firsts` on, in each matrix of `whole`.
    pub fn parts(
        &self,
        whole: &Weight,
        label: &str,
        firsts: impl IntoIterator<Item = u32>,
        rows: u32,
    ) -> Result<Weight, ModelError> {
        let (firsts, block) = (Vec::from_iter(firsts), whole.ty.rows_per_scale() as u32);
        if !firsts.iter().all(|first| first.is_multiple_of(block)) {
            let path = self.path_of_weight(whole);
            return Err(ModelError::BrokenBlock { path, tensor: whole.name.clone(), block });
        }
        let of_matrix = |&stored| {
            firsts
                .iter()
                .map(move |&first| advanced(stored, whole, first.into(), (first / block).into()))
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
                let (path, found, expected) =
                    (self.path_of(self.find(&tensor)?), part.ty.name(), stack.ty.name());
                return Err(ModelError::MixedExperts { path, tensor, found, expected });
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

    /// Refuses a tensor that `matters` picks and that nothing took.
    pub fn refuse_unused(&self, matters: impl Fn(&str) -> bool) -> Result<(), ModelError> {
        let unused = self.checkpoint.tensors().find(|&(name, tensor)| {
            !self.used.contains(&(tensor.file, tensor.offset))
                && matters(name)
                && !DERIVED.iter().any(|ending| name.ends_with(ending))
        });
        unused.map_or(Ok(()), |(name, tensor)| {
            Err(ModelError::UnusedTensor { path: self.path_of(tensor), tensor: name.to_owned() })
        })
    }

    fn take(
        &mut self,
        name: &str,
        shape: &[u32],
        rows: u32,
        columns: u32,
    ) -> Result<Weight, ModelError> {
        let (ty, stored) = match self.scaled(name, shape)? {
            Some(scaled) => scaled,
            None => {
                let tensor = self.find(name)?;
                let ty = self.checkpoint.weight_type(name, tensor)?;
                (
                    ty,
                    Stored { data: self.claim(name, tensor, shape, !ty.is_float())?, scales: None },
                )
            }
        };
        Ok(Weight { matrices: vec![stored], ..Weight::new(name, ty, rows, columns, stored.data) })
    }

    /// Checks a tensor's shape and counts it as used. Blocks fix which dimension is the last.
    fn claim(
        &mut self,
        name: &str,
        tensor: &Tensor,
        shape: &[u32],
        in_blocks: bool,
    ) -> Result<Location, ModelError> {
        let expected: Vec<u64> = shape.iter().map(|&size| size.into()).collect();
        // The formats differ on dimensions of 1, which do not change the layout.
        if !without_ones(&tensor.shape).eq(without_ones(&expected))
            || (in_blocks && tensor.shape.last() != expected.last())
        {
            let (path, found) = (self.path_of(tensor), tensor.shape.clone());
            return Err(ModelError::WrongShape { path, tensor: name.to_owned(), found, expected });
        }
        self.used.insert((tensor.file, tensor.offset));
        Ok(Location { file: tensor.file, offset: tensor.offset })
    }

    fn find(&self, name: &str) -> Result<&'a Tensor, ModelError> {
        self.checkpoint.tensor(name).ok_or_else(|| {
            let path = match self.checkpoint.files() {
                [only] => only.path.clone(),
                _ => self.checkpoint.folder().to_owned(),
            };
            ModelError::MissingTensor { path, tensor: name.to_owned() }
        })
    }

    pub fn path_of_weight(&self, weight: &Weight) -> PathBuf {
        self.checkpoint.files()[weight.matrices[0].data.file].path.clone()
    }

    fn path_of(&self, tensor: &Tensor) -> PathBuf {
        self.checkpoint.files()[tensor.file].path.clone()
    }
}

fn without_ones(shape: &[u64]) -> impl Iterator<Item = &u64> {
    shape.iter().filter(|&&size| size != 1)
}

/// `stored` from its row `first` on, whose scales are row `first_scale` of theirs.
fn advanced(stored: Stored, of: &Weight, first: u64, first_scale: u64) -> Stored {
    let by = |at: Location, bytes: u64| Location { offset: at.offset + bytes, ..at };
    let scale_bytes = first_scale * of.ty.row_scale_bytes(of.columns as usize) as u64;
    Stored {
        data: by(stored.data, first * of.row_bytes()),
        scales: stored.scales.map(|at| by(at, scale_bytes)),
    }
}
