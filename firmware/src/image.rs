//! What this image holds: what its board's description lists, as far as the crate's features allow.

pub use forebay_shared::image::WEIGHT_TYPES;
use forebay_shared::program::{OpKind, OpKinds};
use forebay_shared::weight::WeightType;

/// The operations that it runs.
pub const OPERATIONS: OpKinds = match cfg!(feature = "training") {
    true => forebay_shared::image::OPERATIONS,
    false => forebay_shared::image::OPERATIONS.without(OpKinds::TRAINING),
};

/// Whether it has any of these operations.
pub const fn has_any(kinds: &[OpKind]) -> bool {
    OPERATIONS.intersects(OpKinds::of(kinds))
}

/// Whether the float kernels take `ty`. Some operations use them on values that are not weights.
pub const fn has_float_kernels(ty: WeightType) -> bool {
    let is_used_within = match ty {
        WeightType::F32 => {
            has_any(&[OpKind::MatMulHeads]) || OPERATIONS.intersects(OpKinds::TRAINING)
        }
        WeightType::F16 => {
            has_any(&[OpKind::LatentAttention, OpKind::IndexTopK, OpKind::SparseAttention])
        }
        WeightType::Bf16 => OPERATIONS.intersects(OpKinds::TRAINING),
        _ => false,
    };
    is_used_within || ty.is_in_image()
}

/// Stands in a kernel's `match` for the types that it does not take, or was built without.
#[track_caller]
pub fn not_in_image() -> ! {
    panic!("this kernel does not take that weight type")
}

/// A `match` on a `WeightType` that compiles only the arms of the image's types. All other types
/// give the last argument.
macro_rules! only_listed_types {
    (match $ty:ident { $($(WeightType::$name:ident)|+ => $arm:expr $(,)?)* }, $other:expr $(,)?) => {
        match $ty {
            $($(WeightType::$name)|+ if const { $(WeightType::$name.is_in_image())||+ } => $arm,)*
            _ => $other,
        }
    };
}
pub(crate) use only_listed_types;
