//! The types that arrays can have. A board holds activations in F32, so they are widened on their
//! way there, and rounded once on their way back.

use forebay_shared::weight::WeightType;
use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};

/// `f32`, [`f16`](struct@f16) or [`bf16`].
pub trait Element: Stored {}

impl Element for f32 {}
impl Element for f16 {}
impl Element for bf16 {}

/// Keeps [`Element`] closed, since it cannot be named from outside.
pub trait Stored: bytemuck::Pod {
    const TYPE: WeightType;

    fn widen(values: &[Self], out: &mut [f32]);
    fn narrow(values: &[f32], out: &mut [Self]);
}

impl Stored for f32 {
    const TYPE: WeightType = WeightType::F32;

    fn widen(values: &[Self], out: &mut [f32]) {
        out.copy_from_slice(values);
    }

    fn narrow(values: &[f32], out: &mut [Self]) {
        out.copy_from_slice(values);
    }
}

impl Stored for f16 {
    const TYPE: WeightType = WeightType::F16;

    fn widen(values: &[Self], out: &mut [f32]) {
        values.convert_to_f32_slice(out);
    }

    fn narrow(values: &[f32], out: &mut [Self]) {
        out.convert_from_f32_slice(values);
    }
}

/// `half`'s own conversions branch, and would take as long as a small GEMM.
impl Stored for bf16 {
    const TYPE: WeightType = WeightType::Bf16;

    fn widen(values: &[Self], out: &mut [f32]) {
        for (out, value) in out.iter_mut().zip(values) {
            *out = f32::from_bits(u32::from(value.to_bits()) << 16);
        }
    }

    fn narrow(values: &[f32], out: &mut [Self]) {
        for (out, &value) in out.iter_mut().zip(values) {
            *out = Self::from_bits(forebay_firmware::kernels::round_to_bf16(value));
        }
    }
}
