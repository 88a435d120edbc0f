//! GEMM and GEMV with weights stored `[N, K]`: how activations are packed, and which kernel runs.

use forebay_shared::weight::{ActivationFormat, WeightType};

use super::compact::COMPACT;
use super::float::{self, Activations, MAX_PANELS, Order, with_element};
use super::isa::{Integers, with_floats, with_vectors};
use super::{Isa, Kernels, WeightTile, quant};
use crate::sram::Stack;

/// The fewest rows of activations that repay packing floating-point weights into panels.
const PANEL_ROWS: usize = 16;

/// How rows of activations are packed. Row `r` lies at `r * row_bytes()`, and any run of rows is an
/// operand of [`Kernels::matmul`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Packing {
    format: ActivationFormat,
    columns: usize,
    rows: usize,
    /// How many panels of floating-point weights a tile should have; 0 if they are not packed.
    panels: usize,
}

impl Packing {
    /// The format of the rows.
    pub fn format(&self) -> ActivationFormat {
        self.format
    }

    /// Activations in a row.
    pub fn columns(&self) -> usize {
        self.columns
    }

    /// Bytes of a packed row.
    pub fn row_bytes(&self) -> usize {
        self.format.packed_row_bytes(self.columns)
    }

    fn is_float(&self) -> bool {
        matches!(self.format, ActivationFormat::F32 | ActivationFormat::Bf16)
    }

    fn order(&self) -> Order {
        if self.panels == 0 { Order::ByVector } else { Order::ByAccumulator }
    }
}

/// How a weight matrix is best cut into tiles. Any other cut gives the same bits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TileRows {
    /// Tiles should have a multiple of this many rows.
    pub multiple: usize,
    /// Tiles gain nothing from more rows than this.
    pub most: usize,
}

impl Kernels {
    /// The best packing for `rows` rows on cores that have `scratch_bytes` for a tile's outputs and
    /// for [`matmul`](Self::matmul).
    pub fn packing(
        &self,
        format: ActivationFormat,
        columns: usize,
        rows: usize,
        scratch_bytes: usize,
    ) -> Packing {
        let mut packing = Packing { format, columns, rows, panels: 0 };
        if packing.is_float() && rows >= PANEL_ROWS && !COMPACT {
            packing.panels = with_vectors!(self, |s| {
                let elements = if self.rounds(format) { columns.div_ceil(2) } else { columns };
                let panel = float::panel_bytes(s, elements);
                let outputs = rows.saturating_mul(4 * float::panel_rows(s));
                // A single panel is still worth it if its outputs must be taken in parts.
                let min = usize::from(scratch_bytes >= 2 * panel);
                (scratch_bytes / panel.saturating_add(outputs)).clamp(min, MAX_PANELS)
            }, else 0);
        }
        packing
    }

    /// Packs one row into the first `packing.row_bytes()` of `out`.
    pub fn pack(&self, packing: Packing, row: &[f32], out: &mut [u8]) {
        assert_eq!(row.len(), packing.columns);
        let out = &mut out[..packing.row_bytes()];
        if !packing.is_float() {
            return with_floats!(self, |s| quant::pack(s, row, out));
        }
        #[cfg(all(target_arch = "aarch64", target_feature = "neon"))]
        if let (ActivationFormat::Bf16, Some(unit)) = (packing.format, self.bfmmla) {
            return unit.pack(row, out);
        }
        let out = bytemuck::cast_slice_mut(out);
        let pairs = self.rounds(packing.format);
        with_vectors!(
            self,
            |s| float::pack(s, packing.order(), pairs, row, out),
            else out[..row.len()].copy_from_slice(row)
        );
    }

    /// Whether activations of this format are rounded to BF16, two to an element.
    fn rounds(&self, format: ActivationFormat) -> bool {
        format == ActivationFormat::Bf16 && self.isa() == Isa::Avx512Bf16
    }

    /// How to cut weights of type `ty` that are multiplied with rows packed by `packing`.
    pub fn tile_rows(&self, ty: WeightType, packing: Packing) -> TileRows {
        if packing.panels > 0 {
            let multiple = with_vectors!(self, |s| float::panel_rows(s), else 1);
            return TileRows { multiple, most: multiple * packing.panels };
        }
        if packing.rows >= PANEL_ROWS {
            return TileRows { multiple: 32, most: 128 };
        }
        // Few rows are bound by memory, which is fastest in long streams.
        let rows = (1 << 20) / ty.row_bytes(packing.columns).max(1);
        TileRows { multiple: 32, most: rows.clamp(32, 2048).next_multiple_of(32) }
    }

    /// `out[m * w.rows + n]` becomes the dot product of packed row `m` and weight row `n`. Any
    /// amount of `scratch` will do; too little only costs time.
    pub fn matmul(
        &self,
        w: WeightTile,
        packing: Packing,
        packed: &[u8],
        out: &mut [f32],
        scratch: &mut Stack,
    ) {
        let w = w.checked();
        let row_bytes = packing.row_bytes();
        assert!(w.ty.activation_format() == packing.format && w.columns == packing.columns);
        assert!(packed.len().is_multiple_of(row_bytes));
        assert_eq!(out.len(), packed.len() / row_bytes * w.rows);
        if out.is_empty() {
            return;
        }
        if packing.is_float() {
            let elements = bytemuck::cast_slice(packed);
            let order = packing.order();
            let x =
                Activations { elements, rows: out.len() / w.rows, stride: row_bytes / 4, order };
            return self.multiply_floats(w, x, out, scratch);
        }
        #[cfg(all(target_arch = "aarch64", target_feature = "neon"))]
        if COMPACT {
            return match self.integers {
                Integers::Scalar => quant::reference(w, packed, row_bytes, out, quant::dot_bytes),
                _ => quant::reference(w, packed, row_bytes, out, super::simd::neon_dot_bytes),
            };
        }
        match self.integers {
            #[cfg(all(target_arch = "riscv64", target_os = "none"))]
            Integers::Scalar if let Some(rvv) = self.rvv => {
                quant::reference(w, packed, row_bytes, out, |a, b| rvv.dot_bytes(a, b));
            }
            #[cfg(all(target_arch = "arm", feature = "bare"))]
            Integers::Scalar if let Some(helium) = self.helium => {
                helium.multiply_quantized(w, packed, row_bytes, out);
            }
            Integers::Scalar => quant::reference(w, packed, row_bytes, out, quant::dot_bytes),
            #[cfg(target_arch = "x86_64")]
            Integers::Avx2(s) => quant::multiply(s, w, packed, row_bytes, out, scratch),
            #[cfg(target_arch = "x86_64")]
            Integers::Vnni(s) => quant::multiply(s, w, packed, row_bytes, out, scratch),
            #[cfg(all(target_arch = "aarch64", target_feature = "neon"))]
            Integers::Neon(s) => quant::multiply(s, w, packed, row_bytes, out, scratch),
            #[cfg(all(target_arch = "aarch64", target_feature = "neon"))]
            Integers::NeonDot(s) => quant::multiply(s, w, packed, row_bytes, out, scratch),
        }
    }

    fn multiply_floats(&self, w: WeightTile, x: Activations, out: &mut [f32], scratch: &mut Stack) {
        #[cfg(target_arch = "x86_64")]
        if let (WeightType::Bf16, super::isa::Floats::Avx512(s), Some(dot)) =
            (w.ty, self.floats, self.bf16)
        {
            return float::multiply(s, float::Pairs(dot), w, x, out, scratch);
        }
        #[cfg(all(target_arch = "aarch64", target_feature = "neon"))]
        if let (ActivationFormat::Bf16, Some(unit)) = (w.ty.activation_format(), self.bfmmla) {
            return unit.multiply(w, bytemuck::cast_slice(x.elements), 4 * x.stride, out);
        }
        #[cfg(all(target_arch = "riscv64", target_os = "none"))]
        if let (WeightType::F32 | WeightType::F16 | WeightType::Bf16, Some(rvv)) = (w.ty, self.rvv)
        {
            return rvv.multiply(w, x.elements, x.stride, out);
        }
        #[cfg(all(target_arch = "arm", feature = "bare"))]
        if let Some(helium) = self.helium.filter(|_| w.ty.is_float()) {
            return helium.multiply(w, x.elements, x.stride, out);
        }
        with_element!(w.ty, |E| with_vectors!(
            self,
            |s| if const { COMPACT && <E as float::Element>::SCALED } {
                float::reference::<E>(w, x, out)
            } else {
                float::multiply(s, E::default(), w, x, out, scratch)
            },
            else float::reference::<E>(w, x, out)
        ));
    }

    /// Dequantizes: writes the exact value of every weight of `w` to `out`.
    pub fn decode(&self, w: WeightTile, out: &mut [f32]) {
        // A row of an embedding table in this type may end in part of a block.
        let is_ragged = const { WeightType::Fp8PerTensor.is_in_image() }
            && w.ty == WeightType::Fp8PerTensor
            && w.data.len() >= w.rows * w.columns;
        let w = if is_ragged { w } else { w.checked() };
        assert_eq!(out.len(), w.rows * w.columns);
        if w.ty.activation_format() == ActivationFormat::Block32 {
            return quant::decode(w, out);
        }
        if w.ty == WeightType::F32 {
            return bytemuck::cast_slice_mut(out)
                .copy_from_slice(&w.data[..4 * w.rows * w.columns]);
        }
        with_floats!(self, |s| with_element!(w.ty, |E| float::decode::<_, E>(s, w, out)));
    }
}
