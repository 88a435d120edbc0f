//! The operations and weight types that this build holds. A bare-metal image has those that the
//! `[image]` table of its board's description lists, and without a list all but the optional ones.
//!
//! xtask hands the lists to the compiler in two environment variables, so they are constants here.
//! [`Op::check`](crate::program::Op::check) refuses what is not listed, so no plan reaches the code
//! that was left out.

use crate::device::WeightTypes;
use crate::program::{OpKind, OpKinds};
use crate::weight::WeightType;

/// The variable that lists the operations by name, with commas between them.
pub const OPERATIONS_VARIABLE: &str = "FOREBAY_IMAGE_OPERATIONS";
/// The same for the weight types.
pub const WEIGHT_TYPES_VARIABLE: &str = "FOREBAY_IMAGE_WEIGHT_TYPES";

/// The host plans for every board, so it holds everything.
const IS_HOST: bool = cfg!(feature = "std");

/// The set of those in `$item::ALL` that `$list` names.
macro_rules! listed {
    ($list:expr, $item:ident, $set:ident) => {
        match $list {
            Some(list) if !IS_HOST => {
                let mut set = $set::NONE;
                let mut index = 0;
                while index < $item::ALL.len() {
                    if names(list, $item::ALL[index].name()) {
                        set = set.union($set::of(&[$item::ALL[index]]));
                    }
                    index += 1;
                }
                set
            }
            _ if cfg!(target_os = "none") => $set::DEFAULT,
            _ => $set::ALL,
        }
    };
}

/// The operations of this build.
pub const OPERATIONS: OpKinds = listed!(option_env!("FOREBAY_IMAGE_OPERATIONS"), OpKind, OpKinds);

/// The weight types of this build.
pub const WEIGHT_TYPES: WeightTypes =
    listed!(option_env!("FOREBAY_IMAGE_WEIGHT_TYPES"), WeightType, WeightTypes);

/// Whether this build decodes records of `kind`. It knows any kind of a default image, to say that it
/// lacks that one, and spends no code on an optional kind that it lacks.
pub(crate) const fn decodes(kind: OpKind) -> bool {
    OPERATIONS.union(OpKinds::DEFAULT).contains(kind)
}

/// An exhaustive `match` on an `Op` that compiles only the arms of the kinds in a constant set. The
/// other kinds give the last argument.
#[doc(hidden)]
#[macro_export]
macro_rules! only_kinds_in {
    ($set:expr, match $op:ident { $(Op::$kind:ident($fields:pat) => $arm:expr $(,)?)* }, $absent:expr $(,)?) => {
        match $op {
            $($crate::program::Op::$kind($fields) => {
                if const { $set.contains($crate::program::OpKind::$kind) } { $arm } else { $absent }
            })*
        }
    };
}

/// Whether `name` is one of the comma-separated entries of `list`.
const fn names(list: &str, name: &str) -> bool {
    let list = list.as_bytes();
    let name = name.as_bytes();
    let mut start = 0;
    while start < list.len() {
        let mut length = 0;
        let mut is_prefix = true;
        while start + length < list.len() && list[start + length] != b',' {
            is_prefix &= length < name.len() && list[start + length] == name[length];
            length += 1;
        }
        if is_prefix && length == name.len() {
            return true;
        }
        start += length + 1;
    }
    false
}

#[cfg(test)]
mod tests {
    use super::names;

    #[test]
    fn a_list_names_only_its_whole_entries() {
        let list = "RopeTable,MatMul,FP8 (BF16 scales)";
        for name in ["RopeTable", "MatMul", "FP8 (BF16 scales)"] {
            assert!(names(list, name), "{name}");
        }
        for name in ["Rope", "Table", "MatMulHeads", "FP8", "BF16"] {
            assert!(!names(list, name), "{name}");
        }
        assert!(!names("", "Rope"));
    }
}
