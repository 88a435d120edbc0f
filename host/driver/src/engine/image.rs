//! Refuses a plan that needs an operation or a weight type which its board's image lacks, and names
//! each with a tensor that needs it.

use std::cell::LazyCell;

use forebay_planner::Planned;
use forebay_shared::description::ImageContents;
use forebay_shared::device::WeightTypes;
use forebay_shared::program::OpKinds;

use super::profile::Labels;
use crate::device::DeviceError;

/// Checks that `image`, which is that of `board`, holds all that the plan uses.
pub fn check_image(
    board: &str,
    image: &ImageContents,
    planned: &Planned,
) -> Result<(), DeviceError> {
    let board = board.to_owned();
    let mut held = *image;
    let mut lacking = Vec::new();
    for (chip, shards) in planned.plan.chips.iter().zip(&planned.shards) {
        let labels = LazyCell::new(|| Labels::new(chip, shards));
        for (number, program) in chip.programs().enumerate() {
            for (index, op) in program.ops().enumerate() {
                if !held.operations.contains(op.kind()) {
                    held.operations = held.operations.union(OpKinds::of(&[op.kind()]));
                    let tensor = &labels.of_op(number, index).tensor;
                    lacking.push(format!("the operation {} (for {tensor})", op.name()));
                }
                for (ty, page) in op.weight_types(&program) {
                    if !held.weight_types.contains(ty) {
                        held.weight_types = held.weight_types.union(WeightTypes::of(&[ty]));
                        lacking
                            .push(format!("the weight type {ty} (for {})", labels.of_page(page)));
                    }
                }
            }
        }
    }
    let lacks_only_training = image.operations == OpKinds::ALL.without(OpKinds::TRAINING);
    if lacks_only_training && held.operations != image.operations {
        return Err(DeviceError::NoTraining { board });
    }
    if lacking.is_empty() {
        Ok(())
    } else {
        Err(DeviceError::Lacks { board, what: lacking.join(", ") })
    }
}
