//! Refuses a plan that needs an operation or a weight type which its board's image lacks, and names
//! each with the first layer or tensor that needs it.

use forebay_planner::graph::PageSetKind;
use forebay_planner::{ModelShard, Planned};
use forebay_shared::description::ImageContents;
use forebay_shared::device::WeightTypes;
use forebay_shared::plan::ProgramId;
use forebay_shared::program::{Op, OpKinds};

use super::profile::Labels;
use crate::device::DeviceError;

/// Checks that `image`, which is that of `board`, holds all that the plan uses.
pub fn check_image(
    board: &str,
    image: &ImageContents,
    planned: &Planned,
) -> Result<(), DeviceError> {
    let board = board.to_owned();
    let needed = ImageContents::of(&planned.plan);
    let missing = needed.operations.without(image.operations);
    let has_operations = missing == OpKinds::NONE;
    if has_operations && image.weight_types.union(needed.weight_types) == image.weight_types {
        return Ok(());
    }
    let lacks_only_training = OpKinds::DEFAULT.without(image.operations) == OpKinds::TRAINING;
    if lacks_only_training && !has_operations && !missing.intersects(OpKinds::OPTIONAL) {
        return Err(DeviceError::NoTraining { board });
    }
    Err(DeviceError::Lacks { board, what: lacking(*image, planned) })
}

fn lacking(mut seen: ImageContents, planned: &Planned) -> String {
    let mut types = Vec::new();
    let mut operations = Vec::new();
    for (chip, shards) in planned.plan.chips.iter().zip(&planned.shards) {
        let labels = Labels::new(chip, shards);
        // The phases of a training graph are all of its one model.
        let mut models = ProgramId::all(shards.len()).map(ProgramId::model);
        for (number, program) in chip.programs().enumerate() {
            let shard = &shards[models.next().unwrap_or(0)];
            for (index, op) in program.ops().enumerate() {
                for kind in op.kinds(&program).without(seen.operations).iter() {
                    seen.operations = seen.operations.union(OpKinds::of(&[kind]));
                    operations.push(format!(
                        "{} (in {})",
                        kind.name(),
                        labels.of_op(number, index).layer
                    ));
                }
                for (ty, page) in op.weight_types(&program) {
                    if !seen.weight_types.contains(ty) {
                        seen.weight_types = seen.weight_types.union(WeightTypes::of(&[ty]));
                        let tensor = embedding_table(&op, shard).unwrap_or(labels.of_page(page));
                        types.push(format!("{ty} (for {tensor})"));
                    }
                }
            }
        }
    }
    let listed = |(noun, names): (&str, Vec<String>)| match names.len() {
        0 => None,
        1 => Some(format!("the {noun} {}", names[0])),
        _ => Some(format!("the {noun}s {}", names.join(", "))),
    };
    let lists = [("weight type", types), ("operation", operations)];
    lists.into_iter().filter_map(listed).collect::<Vec<_>>().join(" and ")
}

/// The name of the table that the operation looks rows up in.
fn embedding_table<'a>(op: &Op, shard: &'a ModelShard) -> Option<&'a str> {
    let Op::Lookup(lookup) = op else { return None };
    match shard.sets[lookup.rows.index()] {
        PageSetKind::Lookup { table, .. } => Some(&shard.names.weights[table.index()]),
        PageSetKind::Ngram { table, .. } => Some(&shard.ngram_tables[table as usize].name),
        _ => None,
    }
}
