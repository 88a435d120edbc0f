//! What this image holds: what its board's description lists, as far as the crate's features allow.

pub use forebay_shared::image::WEIGHT_TYPES;
use forebay_shared::program::OpKinds;

/// The operations that it runs.
pub const OPERATIONS: OpKinds = match cfg!(feature = "training") {
    true => forebay_shared::image::OPERATIONS,
    false => forebay_shared::image::OPERATIONS.without(OpKinds::TRAINING),
};
