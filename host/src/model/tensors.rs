//! Hands a checkpoint's tensors to the graph, checking each shape, and notices those left over.

use std::collections::HashSet;
use std::path::PathBuf;

use super::ModelError;
use crate::checkpoint::{Checkpoint, Format, Tensor};
use crate::graph::{Location, Weight};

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
        self.checkpoint.tensor(name).is_some()
    }

    pub fn is_gguf(&self) -> bool {
        self.checkpoint.format() == Format::Gguf
    }

    /// Whether a GGUF file has this tensor. GGUF has no settings for biases and fused tensors.
    pub fn implies(&self, name: &str) -> bool {
        self.is_gguf() && self.has(name)
    }

    /// The size of the outermost dimension, or the nearest from 1 to `most`.
    pub fn rows(&self, name: &str, most: u32) -> Result<u32, ModelError> {
        Ok(self.find(name)?.shape.first().map_or(1, |&rows| rows.clamp(1, most.into()) as u32))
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
        let mut stack = self.take(name, &[count, rows, columns], rows, columns)?;
        let (first, bytes) = (stack.matrices[0], u64::from(rows) * stack.row_bytes());
        stack.matrices = vec![first; count as usize];
        (0..).zip(&mut stack.matrices).for_each(|(index, it)| it.data.offset += index * bytes);
        Ok(stack)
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
            let path = self.path_of(self.find(name)?);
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
        let tensor = self.find(name)?;
        let ty = self.checkpoint.weight_type(name, tensor)?;
        let expected: Vec<u64> = shape.iter().map(|&size| size.into()).collect();
        // The formats differ on dimensions of 1, which do not change the layout.
        if !without_ones(&tensor.shape).eq(without_ones(&expected))
            || !(ty.is_float() || tensor.shape.last() == expected.last())
        {
            let (path, found) = (self.path_of(tensor), tensor.shape.clone());
            return Err(ModelError::WrongShape { path, tensor: name.to_owned(), found, expected });
        }
        self.used.insert((tensor.file, tensor.offset));
        let data = Location { file: tensor.file, offset: tensor.offset };
        Ok(Weight::new(name, ty, rows, columns, data))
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

    fn path_of(&self, tensor: &Tensor) -> PathBuf {
        self.checkpoint.files()[tensor.file].path.clone()
    }
}

fn without_ones(shape: &[u64]) -> impl Iterator<Item = &u64> {
    shape.iter().filter(|&&size| size != 1)
}
