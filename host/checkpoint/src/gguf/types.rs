//! GGUF's tensor type codes, from `ggml_type` in ggml's `ggml.h`, with the sizes of the blocks in
//! its `ggml-common.h`.

use forebay_shared::weight::WeightType;

use crate::error::FormatError;
use crate::tensor::{BlockSize, Encoding};

const SUPPORTED: [(u32, WeightType); 24] = [
    (0, WeightType::F32),
    (1, WeightType::F16),
    (30, WeightType::Bf16),
    (8, WeightType::Q8_0),
    (2, WeightType::Q4_0),
    (3, WeightType::Q4_1),
    (6, WeightType::Q5_0),
    (7, WeightType::Q5_1),
    (10, WeightType::Q2K),
    (11, WeightType::Q3K),
    (12, WeightType::Q4K),
    (13, WeightType::Q5K),
    (14, WeightType::Q6K),
    (20, WeightType::Iq4Nl),
    (23, WeightType::Iq4Xs),
    (39, WeightType::Mxfp4),
    (40, WeightType::Nvfp4),
    (19, WeightType::Iq1S),
    (29, WeightType::Iq1M),
    (16, WeightType::Iq2Xxs),
    (17, WeightType::Iq2Xs),
    (22, WeightType::Iq2S),
    (18, WeightType::Iq3Xxs),
    (21, WeightType::Iq3S),
];

/// Types that we can list but not run: code, name, and the weights and bytes of a block.
const LISTED: [(u32, &str, BlockSize); 12] = [
    (9, "Q8_1", BlockSize::new(32, 36)),
    (15, "Q8_K", BlockSize::new(256, 292)),
    (24, "I8", BlockSize::new(1, 1)),
    (25, "I16", BlockSize::new(1, 2)),
    (26, "I32", BlockSize::new(1, 4)),
    (27, "I64", BlockSize::new(1, 8)),
    (28, "F64", BlockSize::new(1, 8)),
    (34, "TQ1_0", BlockSize::new(256, 54)),
    (35, "TQ2_0", BlockSize::new(256, 66)),
    (41, "Q1_0", BlockSize::new(128, 18)),
    (42, "Q2_0", BlockSize::new(64, 18)),
    // Not the safetensors type of that name, which goes with a tensor of scales.
    (43, "GGUF F8_E4M3", BlockSize::new(1, 1)),
];

/// The encoding that `code` stands for, with the size of its block.
pub(super) fn by_code(code: u32) -> Option<(Encoding, BlockSize)> {
    if let Some(&(_, known)) = SUPPORTED.iter().find(|entry| entry.0 == code) {
        return Some((Encoding::Weights(known), BlockSize::of(known)));
    }
    let &(_, name, block) = LISTED.iter().find(|entry| entry.0 == code)?;
    Some((Encoding::Other(name.into()), block))
}

pub(crate) fn unsupported(tensor: &str, found: &str) -> FormatError {
    let supported = SUPPORTED.map(|(_, known)| known.name()).join(", ");
    FormatError::UnsupportedType { tensor: tensor.to_owned(), found: found.to_owned(), supported }
}
