//! Every decoder against the `gguf` or `compressed-tensors` Python package or PyTorch, by way
//! of `scripts/make_block_fixture.py`.

use forebay_firmware::kernels::WeightTile;
use forebay_shared::weight::WeightType;

use crate::inputs::{bits, every_isa};

/// For each type: its name in 20 bytes, blocks of [`WEIGHTS`] weights, their separate scales, and
/// the weights as `f32`.
const FIXTURE: &[u8] = include_bytes!("blocks.bin");
const WEIGHTS: usize = 512;

#[test]
fn every_type_decodes_as_its_reference_does() {
    let mut rest = FIXTURE;
    let mut checked = Vec::new();
    while !rest.is_empty() {
        let mut take = |bytes: usize| rest.split_off(..bytes).unwrap();
        let name = str::from_utf8(take(20)).unwrap().trim_end();
        let ty = *WeightType::ALL.iter().find(|ty| ty.name() == name).expect(name);
        let data = take(ty.row_bytes(WEIGHTS));
        let scales = take(ty.row_scale_bytes(WEIGHTS));
        let expected = take(4 * WEIGHTS).as_chunks().0.iter().map(|&it| f32::from_le_bytes(it));
        let expected: Vec<f32> = expected.collect();
        for kernels in every_isa() {
            let mut found = [f32::NAN; WEIGHTS];
            kernels.decode(WeightTile { ty, rows: 1, columns: WEIGHTS, data, scales }, &mut found);
            assert_eq!(bits(&found), bits(&expected), "{ty} on {:?}", kernels.isa());
        }
        checked.push(ty);
    }
    assert_eq!(checked, WeightType::ALL, "add the new type to scripts/make_block_fixture.py");
}
