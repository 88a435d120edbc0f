//! Where a tensor lies, whatever the format of its file.

use std::collections::BTreeMap;
use std::fmt;

use forebay_os::WeightFile;
use forebay_shared::weight::WeightType;

use crate::error::{CheckpointError, FormatError};
use crate::limits;

/// One tensor of a checkpoint.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Tensor {
    /// Outermost dimension first, in both formats.
    pub shape: Vec<u64>,
    /// Its type.
    pub encoding: Encoding,
    /// An index into the checkpoint's files.
    pub file: usize,
    /// From the start of the file.
    pub offset: u64,
    /// Its stored size.
    pub bytes: u64,
}

/// How a tensor's values are stored.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Encoding {
    /// A type that the kernels read.
    Weights(WeightType),
    /// A type that no kernel reads. It is an error only in a tensor that the model needs.
    Other(Box<str>),
}

impl fmt::Display for Encoding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Weights(weight_type) => weight_type.fmt(f),
            Self::Other(name) => f.pad(name),
        }
    }
}

/// The tensors of one file, with their names. [`Tensor::file`] is not yet set.
pub(crate) type FileTensors = Vec<(String, Tensor)>;

/// The unit in which a type is stored: a quantization block, or one value.
#[derive(Clone, Copy)]
pub(crate) struct BlockSize {
    weights: usize,
    bytes: usize,
}

impl BlockSize {
    pub const fn new(weights: usize, bytes: usize) -> Self {
        Self { weights, bytes }
    }

    pub fn of(ty: WeightType) -> Self {
        Self::new(ty.block_weights(), ty.block_bytes())
    }
}

/// The bytes of a tensor, whose rows must be whole blocks.
pub(crate) fn stored_bytes(
    name: &str,
    shape: &[u64],
    BlockSize { weights: block_weights, bytes: block_bytes }: BlockSize,
) -> Result<u64, FormatError> {
    let (&columns, outer) = shape.split_last().unwrap_or((&1, &[]));
    if !columns.is_multiple_of(block_weights as u64) {
        return Err(FormatError::Header(format!(
            "tensor {name} has rows of {columns}, which blocks of {block_weights} do not fill"
        )));
    }
    let row_bytes = (columns / block_weights as u64).checked_mul(block_bytes as u64);
    row_bytes
        .and_then(|row| outer.iter().try_fold(row, |bytes, &size| bytes.checked_mul(size)))
        .ok_or_else(|| {
            FormatError::Header(format!("tensor {name} has the impossible shape {shape:?}"))
        })
}

/// Checks that the tensors lie apart from each other and inside a file of `file_bytes`.
pub(crate) fn check_extents(tensors: &mut FileTensors, file_bytes: u64) -> Result<(), FormatError> {
    tensors.sort_unstable_by_key(|(_, tensor)| (tensor.offset, tensor.bytes));
    let mut end = 0;
    for (name, tensor) in tensors.iter().filter(|(_, tensor)| tensor.bytes > 0) {
        if tensor.offset < end {
            return Err(FormatError::Header(format!("tensor {name} overlaps another")));
        }
        end = tensor.offset.saturating_add(tensor.bytes);
    }
    if end > file_bytes {
        return Err(FormatError::Truncated { expected: end, found: file_bytes });
    }
    Ok(())
}

/// The tensors of all the files read so far.
#[derive(Debug, Default)]
pub(crate) struct TensorTable {
    pub files: Vec<WeightFile>,
    pub tensors: BTreeMap<String, Tensor>,
}

impl TensorTable {
    pub fn add(&mut self, file: WeightFile, tensors: FileTensors) -> Result<(), CheckpointError> {
        let total = self.tensors.len() + tensors.len();
        limits::TENSORS.check(total as u64).map_err(|reason| reason.at(&file.path))?;
        for (name, tensor) in tensors {
            if self.tensors.contains_key(&name) {
                return Err(
                    FormatError::Header(format!("tensor {name} appears twice")).at(&file.path)
                );
            }
            self.tensors.insert(name, Tensor { file: self.files.len(), ..tensor });
        }
        self.files.push(file);
        Ok(())
    }
}
