//! Tells one checkpoint from another, wherever it lies and without reading it whole.

use std::fs::File;
use std::os::unix::fs::FileExt;

use crc::{CRC_64_XZ, Crc};
use forebay_shared::plan::Fingerprint;

use crate::checkpoint::Checkpoint;
use crate::error::{CheckpointError, FormatError};

static CHECKSUM: Crc<u64> = Crc::<u64>::new(&CRC_64_XZ);
const SAMPLED_TENSORS: usize = 32;
const SAMPLE_BYTES: u64 = 64;

impl Checkpoint {
    /// A checksum of the tensor table and, if the files hold their weights, one of samples of
    /// those.
    pub fn fingerprint(&self, has_weights: bool) -> Result<Fingerprint, CheckpointError> {
        let mut headers = CHECKSUM.digest();
        for (name, tensor) in self.tensors() {
            headers.update(format!("{name}\0{}\0", tensor.encoding).as_bytes());
            let extent = [tensor.file as u64, tensor.offset, tensor.bytes];
            tensor
                .shape
                .iter()
                .chain(&extent)
                .for_each(|number| headers.update(&number.to_le_bytes()));
        }
        let weights = has_weights.then(|| self.sample_weights()).transpose()?;
        Ok(Fingerprint { headers: headers.finalize(), weights })
    }

    fn sample_weights(&self) -> Result<u64, CheckpointError> {
        let mut samples = CHECKSUM.digest();
        let stride = self.tensors().count().div_ceil(SAMPLED_TENSORS);
        for (_, tensor) in self.tensors().step_by(stride.max(1)) {
            let path = &self.files()[tensor.file].path;
            let mut sample = vec![0; tensor.bytes.min(SAMPLE_BYTES) as usize];
            let read =
                File::open(path).and_then(|file| file.read_exact_at(&mut sample, tensor.offset));
            read.map_err(|error| FormatError::from(error).at(path))?;
            samples.update(&sample);
        }
        Ok(samples.finalize())
    }
}
