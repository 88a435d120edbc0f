//! Reads the values of small tensors, for those few that a graph holds as constants.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

use forebay_shared::weight::WeightType;
use half::{bf16, f16};

use crate::checkpoint::Checkpoint;
use crate::error::{CheckpointError, FormatError};
use crate::tensor::{Encoding, Tensor};

impl Checkpoint {
    /// The values of these tensors, one after the other. A file is opened once for each run of
    /// tensors in it.
    ///
    /// # Panics
    /// If one is not F32, F16 or BF16.
    pub fn read_floats<'a>(
        &self,
        tensors: impl IntoIterator<Item = &'a Tensor>,
    ) -> Result<Vec<f32>, CheckpointError> {
        let mut values = Vec::new();
        for run in Vec::from_iter(tensors).chunk_by(|a, b| a.file == b.file) {
            let path = &self.files()[run[0].file].path;
            let read = File::open(path)
                .and_then(|file| run.iter().try_for_each(|it| append(&file, it, &mut values)));
            read.map_err(|error| FormatError::from(error).at(path))?;
        }
        Ok(values)
    }

    /// The values of a tensor whose type is I64.
    pub fn read_integers(&self, tensor: &Tensor) -> Result<Vec<i64>, CheckpointError> {
        let path = &self.files()[tensor.file].path;
        let mut bytes = vec![0; tensor.bytes as usize];
        let read = File::open(path).and_then(|file| file.read_exact_at(&mut bytes, tensor.offset));
        read.map_err(|error| FormatError::from(error).at(path))?;
        Ok(bytes.as_chunks().0.iter().copied().map(i64::from_le_bytes).collect())
    }
}

fn append(file: &File, tensor: &Tensor, values: &mut Vec<f32>) -> io::Result<()> {
    let mut bytes = vec![0; tensor.bytes as usize];
    file.read_exact_at(&mut bytes, tensor.offset)?;
    let halves = bytes.as_chunks().0.iter().copied();
    match tensor.encoding {
        Encoding::Weights(WeightType::F32) => {
            values.extend(bytes.as_chunks().0.iter().copied().map(f32::from_le_bytes))
        }
        Encoding::Weights(WeightType::F16) => {
            values.extend(halves.map(|it| f16::from_le_bytes(it).to_f32()))
        }
        Encoding::Weights(WeightType::Bf16) => {
            values.extend(halves.map(|it| bf16::from_le_bytes(it).to_f32()))
        }
        _ => panic!("{} is not a floating-point type", tensor.encoding),
    }
    Ok(())
}
