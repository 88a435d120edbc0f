//! The codebooks of the low-bit types, with a byte for each level, as `decode.glsl` reads them.
//!
//! They are read back through the firmware's decoder, so that there is one copy of them.

use forebay_firmware::kernels::WeightTile;
use forebay_firmware::matrix_engine::WeightRun;
use forebay_shared::weight::WeightType;

struct Codebook {
    ty: WeightType,
    entries: u16,
    levels: usize,
    /// The byte of a block with the top bits of its first index. The low ones are in byte 2.
    top_byte: usize,
}

/// In the shader's order. IQ1's levels come out moved up by one.
const CODEBOOKS: [Codebook; 6] = [
    Codebook { ty: WeightType::Iq1S, entries: 2048, levels: 8, top_byte: 34 },
    Codebook { ty: WeightType::Iq2Xxs, entries: 256, levels: 8, top_byte: 3 },
    Codebook { ty: WeightType::Iq2Xs, entries: 512, levels: 8, top_byte: 3 },
    Codebook { ty: WeightType::Iq2S, entries: 1024, levels: 8, top_byte: 66 },
    Codebook { ty: WeightType::Iq3Xxs, entries: 256, levels: 4, top_byte: 3 },
    Codebook { ty: WeightType::Iq3S, entries: 512, levels: 4, top_byte: 66 },
];

pub fn table() -> Vec<u8> {
    let mut table = Vec::new();
    for Codebook { ty, entries, levels, top_byte } in CODEBOOKS {
        let mut block = vec![0; ty.block_bytes()];
        for index in 0..entries {
            [block[2], block[top_byte]] = index.to_le_bytes();
            let tile = WeightTile { ty, rows: 1, columns: 256, data: &block, scales: &[] };
            table.extend_from_slice(bytemuck::cast_slice(
                &WeightRun::unpack(tile, 0).levels[..levels],
            ));
        }
    }
    table
}
