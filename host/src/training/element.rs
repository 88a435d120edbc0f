//! The types that arrays can have. A board holds activations in F32, so they are widened on their
//! way there, and rounded once on their way back.

use forebay_shared::weight::WeightType;
use half::{bf16, f16};

/// `f32`, [`f16`](struct@f16) or [`bf16`].
pub trait Element: Stored {}

/// Keeps [`Element`] closed, since it cannot be named from outside.
pub trait Stored: bytemuck::Pod {
    const TYPE: WeightType;

    fn widen(self) -> f32;
    fn narrow(value: f32) -> Self;
}

macro_rules! elements {
    ($($element:ty: $ty:ident, $narrow:expr;)*) => {$(
        impl Element for $element {}

        impl Stored for $element {
            const TYPE: WeightType = WeightType::$ty;

            #[inline]
            fn widen(self) -> f32 {
                self.into()
            }

            #[inline]
            fn narrow(value: f32) -> Self {
                $narrow(value)
            }
        }
    )*};
}

elements! {
    f32: F32, std::convert::identity;
    f16: F16, f16::from_f32;
    bf16: Bf16, bf16::from_f32;
}
