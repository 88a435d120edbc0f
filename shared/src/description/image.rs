//! The `[image]` table: the operations and weight types that a board's firmware is built with.

use alloc::string::String;
use alloc::vec::Vec;
use core::fmt;
use std::format;

use serde::de::Error;
use serde::{Deserialize, Deserializer};

use crate::device::WeightTypes;
use crate::image::{OPERATIONS_VARIABLE, WEIGHT_TYPES_VARIABLE};
use crate::plan::{Chip, Plan};
use crate::program::{OpKind, OpKinds};
use crate::weight::WeightType;

/// What an image holds. A list that is left out stands for all but the optional entries.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct ImageContents {
    /// The types that its kernels decode and multiply.
    #[serde(deserialize_with = "weight_types")]
    pub weight_types: WeightTypes,
    /// The operations that it checks and runs.
    #[serde(deserialize_with = "operations")]
    pub operations: OpKinds,
}

impl Default for ImageContents {
    fn default() -> Self {
        Self::new(WeightTypes::DEFAULT, OpKinds::DEFAULT)
    }
}

impl ImageContents {
    /// An image with these, and no others.
    pub fn new(weight_types: WeightTypes, operations: OpKinds) -> Self {
        Self { weight_types, operations }
    }

    /// The smallest image that runs `plan`.
    pub fn of(plan: &Plan) -> Self {
        let mut types = Vec::new();
        let mut kinds = Vec::new();
        for program in plan.chips.iter().flat_map(Chip::programs) {
            for op in program.ops() {
                kinds.extend(op.kinds(&program).iter());
                types.extend(op.weight_types(&program).map(|(ty, _)| ty));
            }
        }
        Self::new(types.into_iter().collect(), kinds.into_iter().collect())
    }

    /// The environment variables with which the compiler builds it.
    pub fn environment(&self) -> [(&'static str, String); 2] {
        [
            (WEIGHT_TYPES_VARIABLE, self.weight_type_names().join(",")),
            (OPERATIONS_VARIABLE, self.operation_names().join(",")),
        ]
    }

    /// The entries of `weight_types`.
    pub fn weight_type_names(&self) -> Vec<&'static str> {
        self.weight_types.iter().map(WeightType::name).collect()
    }

    /// The entries of `operations`.
    pub fn operation_names(&self) -> Vec<&'static str> {
        self.operations.iter().map(OpKind::name).collect()
    }
}

/// The table, as a description file has it.
impl fmt::Display for ImageContents {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "[image]")?;
        writeln!(f, "weight_types = {:?}", self.weight_type_names())?;
        write!(f, "operations = {:?}", self.operation_names())
    }
}

fn weight_types<'de, D: Deserializer<'de>>(list: D) -> Result<WeightTypes, D::Error> {
    named(list, "weight type", WeightType::ALL, WeightType::name)
}

fn operations<'de, D: Deserializer<'de>>(list: D) -> Result<OpKinds, D::Error> {
    named(list, "operation", OpKind::ALL, OpKind::name)
}

/// Those of `all` that the list names.
fn named<'de, D: Deserializer<'de>, T: Copy, Set: FromIterator<T>>(
    list: D,
    noun: &str,
    all: &[T],
    name_of: fn(T) -> &'static str,
) -> Result<Set, D::Error> {
    let names = Vec::<String>::deserialize(list)?;
    if names.is_empty() {
        let cause =
            format!("an image with no {noun} runs nothing; leave the key out for the default ones");
        return Err(D::Error::custom(cause));
    }
    let find = |name: &String| {
        all.iter().copied().find(|&it| name_of(it) == name).ok_or_else(|| {
            let known: Vec<_> = all.iter().copied().map(name_of).collect();
            D::Error::custom(format!(
                "no {noun} is named `{name}`\nuse any of: {}",
                known.join(", ")
            ))
        })
    };
    names.iter().map(find).collect()
}

#[cfg(test)]
mod tests {
    use alloc::string::ToString;

    use super::*;

    fn parse(keys: &str) -> Result<ImageContents, String> {
        toml::from_str(keys).map_err(|error| error.to_string())
    }

    /// By the codes of what descriptions without lists have always been built with, so a new entry
    /// fails this until it is optional.
    #[test]
    fn no_entry_joins_an_image_that_does_not_list_it() {
        let image = parse("").unwrap();
        assert!(image.weight_types.iter().map(|ty| ty as u32).eq(0..=25));
        let mut kinds: Vec<_> = image.operations.iter().map(|kind| kind as u32).collect();
        kinds.sort_unstable();
        assert!(
            kinds.into_iter().eq((1..=13).chain([20]).chain(30..=33).chain(62..=77).chain([80]))
        );

        let image = parse("weight_types = ['NVFP4']\noperations = ['ExpertScale']").unwrap();
        assert_eq!(image.environment().map(|(_, list)| list), ["NVFP4", "ExpertScale"]);
    }

    #[test]
    fn a_list_that_is_left_out_stands_for_the_default() {
        let image = parse(r#"weight_types = ["Q8_0", "F32"]"#).unwrap();
        assert_eq!(image.weight_types, WeightTypes::of(&[WeightType::F32, WeightType::Q8_0]));
        assert_eq!(image.operations, OpKinds::DEFAULT);
        assert_eq!(image.environment()[0].1, "F32,Q8_0");
    }

    #[test]
    fn a_misspelt_name_is_refused_with_the_valid_ones() {
        let error = parse(r#"operations = ["Lookup", "Matmul"]"#).unwrap_err();
        assert!(error.contains("no operation is named `Matmul`"), "{error}");
        assert!(error.contains("Pack, MatMul, "), "{error}");
        let error = parse(r#"weight_types = ["Q4_K_M"]"#).unwrap_err();
        assert!(error.contains("`Q4_K_M`") && error.contains("Q3_K, Q4_K, "), "{error}");
        assert!(parse("operations = []").unwrap_err().contains("runs nothing"));
    }

    #[test]
    fn the_printed_table_reads_back() {
        let some = ImageContents::new(WeightTypes::of(&[WeightType::Fp8Bf16]), OpKinds::TRAINING);
        for image in [some, ImageContents::default()] {
            assert_eq!(parse(image.to_string().strip_prefix("[image]").unwrap()), Ok(image));
        }
    }
}
