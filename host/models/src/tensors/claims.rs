//! Records which of a checkpoint's tensors the graph has taken, and checks their shapes.

use std::collections::HashSet;
use std::path::PathBuf;

use forebay_checkpoint::{Checkpoint, Tensor};
use forebay_planner::graph::Location;

use crate::error::ModelError;

pub(super) struct Claims<'a> {
    pub checkpoint: &'a Checkpoint,
    /// The file and the offset of each.
    used: HashSet<(usize, u64)>,
}

impl<'a> Claims<'a> {
    pub fn new(checkpoint: &'a Checkpoint) -> Self {
        Self { checkpoint, used: HashSet::new() }
    }

    pub fn count_as_used(&mut self, tensor: &Tensor) {
        self.used.insert((tensor.file, tensor.offset));
    }

    pub fn is_used(&self, tensor: &Tensor) -> bool {
        self.used.contains(&(tensor.file, tensor.offset))
    }

    /// Checks a tensor's shape and counts it as used. Quantization blocks run along the last
    /// dimension, so with them that one must match as it is.
    pub fn claim(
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
            let path = self.path_of(tensor);
            let found = tensor.shape.clone();
            return Err(ModelError::WrongShape { path, tensor: name.to_owned(), found, expected });
        }
        self.count_as_used(tensor);
        Ok(Location { file: tensor.file, offset: tensor.offset })
    }

    pub fn find(&self, name: &str) -> Result<&'a Tensor, ModelError> {
        self.checkpoint.tensor(name).ok_or_else(|| {
            let path = match self.checkpoint.files() {
                [only] => only.path.clone(),
                _ => self.checkpoint.folder().to_owned(),
            };
            ModelError::MissingTensor { path, tensor: name.to_owned() }
        })
    }

    pub fn path_of(&self, tensor: &Tensor) -> PathBuf {
        self.checkpoint.files()[tensor.file].path.clone()
    }
}

fn without_ones(shape: &[u64]) -> impl Iterator<Item = &u64> {
    shape.iter().filter(|&&size| size != 1)
}
