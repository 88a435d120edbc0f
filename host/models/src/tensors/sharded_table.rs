//! An embedding table that may be saved in shards, and the integers that say which rows to read.

use forebay_checkpoint::{Encoding, Tensor};
use forebay_planner::graph::TableShard;
use forebay_shared::weight::WeightType;

use super::Tensors;
use super::scaled::{FP8, is, wrong_type};
use crate::error::ModelError;

pub(crate) struct ShardedTable {
    pub ty: WeightType,
    pub shards: Vec<TableShard>,
    /// Multiplies every row.
    pub scale: f32,
}

impl Tensors<'_> {
    /// The table `module`, of at least `rows` rows: its `weight`, or else `shard_0.weight` and those
    /// that follow.
    pub fn sharded_table(
        &mut self,
        module: &str,
        rows: u64,
        columns: u32,
    ) -> Result<ShardedTable, ModelError> {
        let whole = format!("{module}.weight");
        let is_whole = self.is_gguf() || self.has(&whole);
        let name_of = |index: usize| match is_whole {
            true => whole.clone(),
            false => format!("{module}.shard_{index}.weight"),
        };
        let ty = self.row_type(&name_of(0), columns)?;
        let mut shards = Vec::new();
        let mut first = 0;
        loop {
            let name = name_of(shards.len());
            let tensor = self.claims.find(&name)?;
            if self.row_type(&name, columns)? != ty {
                return Err(wrong_type(&self.claims, &name, tensor, "the first shard's type"));
            }
            let stated = tensor.shape.first().copied().unwrap_or(1);
            let count = if is_whole { stated.max(rows) } else { stated };
            let shape = [count.try_into().unwrap_or(u32::MAX), columns];
            let data = self.claims.claim(&name, tensor, &shape, true)?;
            shards.push(TableShard { rows: first..first + count, data });
            first += count;
            if is_whole || (first >= rows && !self.has(&name_of(shards.len()))) {
                break;
            }
        }
        // A table in FP8 has one scale for all its shards, which only GGUF may leave out.
        let scale = format!("{module}.{}", if self.is_gguf() { "scale" } else { "weight_scale" });
        let is_scaled = self.has(&scale) || (ty == WeightType::Fp8PerTensor && !self.is_gguf());
        let scale = if is_scaled { self.scalar(&scale)? } else { 1.0 };
        Ok(ShardedTable { ty, shards, scale })
    }

    /// The `count` values of an I64 tensor, none below `min`. `None` if it is missing or all zeros.
    pub fn integers(
        &mut self,
        name: &str,
        count: u32,
        min: u64,
    ) -> Result<Option<Vec<u64>>, ModelError> {
        let Some(tensor) = self.claims.checkpoint.tensor(name) else { return Ok(None) };
        if !is(tensor, "I64") {
            return Err(wrong_type(&self.claims, name, tensor, "I64"));
        }
        self.claims.claim(name, tensor, &[count], false)?;
        let values = self.claims.checkpoint.read_integers(tensor)?;
        if values.iter().all(|&value| value == 0) {
            return Ok(None);
        }
        let checked = values.into_iter().map(|value| {
            let valid = u64::try_from(value).ok().filter(|&value| value >= min);
            valid.ok_or_else(|| self.wrong_value(name, tensor, value, "positive numbers"))
        });
        checked.collect::<Result<_, _>>().map(Some)
    }

    fn row_type(&self, name: &str, columns: u32) -> Result<WeightType, ModelError> {
        let tensor = self.claims.find(name)?;
        match tensor.encoding {
            _ if is(tensor, FP8) || is(tensor, "GGUF F8_E4M3") => Ok(WeightType::Fp8PerTensor),
            Encoding::Weights(ty) if ty.lookup_row_bytes(columns as usize).is_some() => Ok(ty),
            _ => {
                let expected = "BF16, F16, F32, FP8 or a type of GGUF, since it is read by row";
                Err(wrong_type(&self.claims, name, tensor, expected))
            }
        }
    }

    fn scalar(&mut self, name: &str) -> Result<f32, ModelError> {
        let tensor = self.claims.find(name)?;
        if !matches!(tensor.encoding, Encoding::Weights(ty) if ty.is_float()) {
            return Err(wrong_type(&self.claims, name, tensor, "F32, F16 or BF16"));
        }
        self.claims.claim(name, tensor, &[1], false)?;
        match self.claims.checkpoint.read_floats([tensor])?[0] {
            value if value.is_finite() => Ok(value),
            value => Err(self.wrong_value(name, tensor, value, "a finite number")),
        }
    }

    fn wrong_value(
        &self,
        name: &str,
        tensor: &Tensor,
        found: impl ToString,
        expected: &'static str,
    ) -> ModelError {
        let path = self.claims.path_of(tensor);
        ModelError::WrongType { path, tensor: name.to_owned(), found: found.to_string(), expected }
    }
}
