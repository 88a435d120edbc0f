//! AVX-512: 16 lanes, with VNNI and BF16 as extras.

use core::arch::asm;
use core::arch::x86_64::*;

use super::cpuid::Features;
use super::{ByteDot, PairDot, Simd, Words, intrinsics};

/// Proof that the CPU has AVX-512 F, BW, DQ and VL, and VNNI if the parameter says so.
#[derive(Clone, Copy, Debug)]
pub struct Avx512<const VNNI: bool> {
    is_amd: bool,
}

impl<const VNNI: bool> Avx512<VNNI> {
    /// The token, if this CPU has the instructions.
    pub fn detect() -> Option<Self> {
        let Features { avx512, vnni, is_amd, .. } = Features::detect();
        (if VNNI { vnni } else { avx512 }).then_some(Self { is_amd })
    }
}

impl<const VNNI: bool> Simd for Avx512<VNNI> {
    const LANES: usize = 16;
    const REGISTERS: usize = 32;
    type F = __m512;

    #[inline(always)]
    fn enter<R>(self, body: impl FnOnce() -> R) -> R {
        #[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl")]
        fn plain<R>(body: impl FnOnce() -> R) -> R {
            body()
        }
        #[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl,avx512vnni")]
        fn with_vnni<R>(body: impl FnOnce() -> R) -> R {
            body()
        }
        // SAFETY: the token proves that the CPU has the instructions.
        unsafe { if VNNI { with_vnni(body) } else { plain(body) } }
    }

    #[inline(always)]
    fn streams_into_first_level(self) -> bool {
        self.is_amd
    }

    #[inline(always)]
    unsafe fn read(self, from: *const f32) -> __m512 {
        // SAFETY: the token proves the instructions, and the caller vouches for the memory.
        unsafe { _mm512_loadu_ps(from) }
    }

    #[inline(always)]
    unsafe fn read_f16(self, from: *const u16) -> __m512 {
        // SAFETY: the token proves the instructions, and the caller vouches for the memory.
        unsafe { _mm512_cvtph_ps(_mm256_loadu_si256(from.cast())) }
    }

    #[inline(always)]
    unsafe fn read_bf16(self, from: *const u16) -> __m512 {
        // SAFETY: the token proves the instructions, and the caller vouches for the memory.
        unsafe {
            self.as_floats(
                self.shift_left(_mm512_cvtepu16_epi32(_mm256_loadu_si256(from.cast())), 16),
            )
        }
    }

    #[inline(always)]
    unsafe fn read_i8(self, from: *const i8) -> __m512 {
        // SAFETY: the token proves the instructions, and the caller vouches for the memory.
        unsafe { _mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(_mm_loadu_si128(from.cast()))) }
    }

    #[inline(always)]
    unsafe fn write(self, to: *mut f32, v: __m512) {
        // SAFETY: the token proves the instructions, and the caller vouches for the memory.
        unsafe { _mm512_storeu_ps(to, v) }
    }

    intrinsics! {
        fn splat(x: f32) -> __m512 { _mm512_set1_ps(x) }
        fn add(a: __m512, b: __m512) -> __m512 { _mm512_add_ps(a, b) }
        fn mul(a: __m512, b: __m512) -> __m512 { _mm512_mul_ps(a, b) }
        fn div(a: __m512, b: __m512) -> __m512 { _mm512_div_ps(a, b) }
        fn mul_add(a: __m512, b: __m512, c: __m512) -> __m512 { _mm512_fmadd_ps(a, b, c) }
        fn max(a: __m512, b: __m512) -> __m512 { _mm512_max_ps(a, b) }
        fn min(a: __m512, b: __m512) -> __m512 { _mm512_min_ps(a, b) }
        fn shift_into_exponent(v: __m512) -> __m512 {
            _mm512_castsi512_ps(_mm512_slli_epi32::<23>(_mm512_castps_si512(v)))
        }
        fn sum(v: __m512) -> f32 { _mm512_reduce_add_ps(v) }
        fn largest(v: __m512) -> f32 { _mm512_reduce_max_ps(v) }
        fn prefetch(at: *const u8) -> () { _mm_prefetch::<_MM_HINT_T1>(at.cast()) }
        fn prefetch_close(at: *const u8) -> () { _mm_prefetch::<_MM_HINT_T0>(at.cast()) }
        fn settle(v: __m512) -> __m512 { settle(v) }
        fn to_f16(v: __m512) -> [u16; 16] {
            bytemuck::cast(_mm512_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(v))
        }

        // The mask keeps these two within the slice.
        fn load_some(from: &[f32]) -> __m512 {
            if from.len() >= 16 {
                return _mm512_loadu_ps(from.as_ptr());
            }
            _mm512_maskz_loadu_ps((1 << from.len()) - 1, from.as_ptr())
        }
        fn store_some(to: &mut [f32], v: __m512) -> () {
            if to.len() >= 16 {
                return _mm512_storeu_ps(to.as_mut_ptr(), v);
            }
            _mm512_mask_storeu_ps(to.as_mut_ptr(), (1 << to.len()) - 1, v)
        }
    }
}

impl<const VNNI: bool> Words for Avx512<VNNI> {
    type I = __m512i;

    #[inline(always)]
    unsafe fn read_across(self, from: *const u8, stride: usize) -> [__m512i; 4] {
        // SAFETY: the token proves the instructions, and the caller vouches for the memory.
        unsafe {
            // Inserting from memory crosses the 128-bit lanes without using the shuffle port.
            let mut rows = [_mm512_setzero_si512(); 4];
            for (r, row) in rows.iter_mut().enumerate() {
                let at = |quarter: usize| from.add((r + 4 * quarter) * stride).cast();
                *row = _mm512_castsi128_si512(_mm_loadu_si128(at(0)));
                *row = _mm512_inserti32x4::<1>(*row, _mm_loadu_si128(at(1)));
                *row = _mm512_inserti32x4::<2>(*row, _mm_loadu_si128(at(2)));
                *row = _mm512_inserti32x4::<3>(*row, _mm_loadu_si128(at(3)));
            }
            transpose_quarters(rows)
        }
    }

    #[inline(always)]
    unsafe fn read_eight_across(self, from: *const u8, stride: usize) -> [__m512i; 8] {
        // SAFETY: the token proves the instructions, and the caller vouches for the memory.
        unsafe {
            let [mut early, mut late] = [[_mm512_setzero_si512(); 4]; 2];
            for r in 0..4 {
                let at = |quarter: usize| from.add((r + 4 * quarter) * stride).cast();
                let low = _mm512_castsi256_si512(_mm256_loadu_si256(at(0)));
                let low = _mm512_inserti64x4::<1>(low, _mm256_loadu_si256(at(1)));
                let high = _mm512_castsi256_si512(_mm256_loadu_si256(at(2)));
                let high = _mm512_inserti64x4::<1>(high, _mm256_loadu_si256(at(3)));
                early[r] = _mm512_shuffle_i64x2::<0b10_00_10_00>(low, high);
                late[r] = _mm512_shuffle_i64x2::<0b11_01_11_01>(low, high);
            }
            let [a, b, c, d] = transpose_quarters(early);
            let [e, f, g, h] = transpose_quarters(late);
            [a, b, c, d, e, f, g, h]
        }
    }

    intrinsics! {
        fn word(x: u32) -> __m512i { _mm512_set1_epi32(x as i32) }
        fn add_words(a: __m512i, b: __m512i) -> __m512i { _mm512_add_epi32(a, b) }
        fn and(a: __m512i, b: __m512i) -> __m512i { _mm512_and_si512(a, b) }
        fn or(a: __m512i, b: __m512i) -> __m512i { _mm512_or_si512(a, b) }
        fn xor(a: __m512i, b: __m512i) -> __m512i { _mm512_xor_si512(a, b) }
        fn shift_left(v: __m512i, by: usize) -> __m512i {
            _mm512_sllv_epi32(v, _mm512_set1_epi32(by as i32))
        }
        fn shift_right(v: __m512i, by: usize) -> __m512i {
            _mm512_srlv_epi32(v, _mm512_set1_epi32(by as i32))
        }
        fn repeat(bytes: [u8; 16]) -> __m512i { _mm512_broadcast_i32x4(bytemuck::cast(bytes)) }
        fn look_up(table: __m512i, indices: __m512i) -> __m512i {
            _mm512_shuffle_epi8(table, indices)
        }
        fn add_sixteen_where(v: __m512i, bits: __m512i, nibble: usize) -> __m512i {
            let mask = _mm512_set1_epi32(0x0804_0201 << (4 * nibble));
            // The compiler would turn a masked addition into two instructions.
            let raised = _mm512_set4_epi32(0x1f1e_1d1c, 0x1b1a_1918, 0x1716_1514, 0x1312_1110);
            _mm512_mask_shuffle_epi8(v, _mm512_test_epi8_mask(bits, mask), raised, v)
        }
        fn select_bytes(bits: __m512i, mask: __m512i, set: __m512i, clear: __m512i) -> __m512i {
            _mm512_mask_blend_epi8(_mm512_test_epi8_mask(bits, mask), clear, set)
        }
        fn interleave_bytes(a: __m512i, b: __m512i) -> [__m512i; 2] {
            [_mm512_unpacklo_epi8(a, b), _mm512_unpackhi_epi8(a, b)]
        }
        fn as_floats(v: __m512i) -> __m512 { _mm512_castsi512_ps(v) }
        fn to_floats(v: __m512i) -> __m512 { _mm512_cvtepi32_ps(v) }
        fn low_f16(v: __m512i) -> __m512 { _mm512_cvtph_ps(_mm512_cvtepi32_epi16(v)) }
        fn as_words(v: __m512) -> __m512i { _mm512_castps_si512(v) }
    }

    /// One permutation searches 64 entries, and each further bit of the index halves the results.
    /// Even for 2,048 entries that is faster than two gathers.
    #[inline(always)]
    fn look_up_halves<const N: usize>(self, table: &[u16; N], indices: __m512i) -> __m512i {
        // SAFETY: the token proves the instructions, and each load takes half of 64 entries.
        unsafe {
            let mut found = [indices; 32];
            for (found, part) in found.iter_mut().zip(table.as_chunks::<64>().0) {
                let low = _mm512_loadu_si512(part.as_ptr().cast());
                let high = _mm512_loadu_si512(part[32..].as_ptr().cast());
                *found = _mm512_permutex2var_epi16(low, indices, high);
            }
            for bit in 6..N.ilog2() {
                let upper = _mm512_test_epi16_mask(indices, _mm512_set1_epi16(1 << bit));
                for i in 0..N >> (bit + 1) {
                    found[i] = _mm512_mask_blend_epi16(upper, found[2 * i], found[2 * i + 1]);
                }
            }
            found[0]
        }
    }
}

/// Transposes the four by four words in each quarter of the vectors.
#[inline]
#[target_feature(enable = "avx512f")]
fn transpose_quarters([a, b, c, d]: [__m512i; 4]) -> [__m512i; 4] {
    let early = [_mm512_unpacklo_epi32(a, b), _mm512_unpacklo_epi32(c, d)];
    let late = [_mm512_unpackhi_epi32(a, b), _mm512_unpackhi_epi32(c, d)];
    [
        _mm512_unpacklo_epi64(early[0], early[1]),
        _mm512_unpackhi_epi64(early[0], early[1]),
        _mm512_unpacklo_epi64(late[0], late[1]),
        _mm512_unpackhi_epi64(late[0], late[1]),
    ]
}

impl ByteDot for Avx512<true> {
    const WIDE_OFFSET: u8 = 128;

    intrinsics! {
        fn dot_narrow(sum: __m512i, w: [__m512i; 2], x: [__m512i; 2]) -> __m512i {
            _mm512_dpbusd_epi32(_mm512_dpbusd_epi32(sum, w[0], x[0]), w[1], x[1])
        }
    }

    #[inline(always)]
    fn dot_wide(self, sum: __m512i, w: [__m512i; 2], x: [__m512i; 2]) -> __m512i {
        self.dot_narrow(sum, w, x)
    }
}

/// Proof that the CPU has AVX-512 BF16.
#[derive(Clone, Copy, Debug)]
pub struct Avx512Bf16(());

impl Avx512Bf16 {
    /// The token, if this CPU has the instructions.
    pub fn detect() -> Option<Self> {
        Features::detect().bf16.then_some(Self(()))
    }
}

impl PairDot<Avx512<false>> for Avx512Bf16 {
    intrinsics! {
        fn dot_pairs(a: __m512, b: __m512, sum: __m512) -> __m512 { vdpbf16ps(a, b, sum) }
    }
}

/// Unlike the intrinsic, this inlines into code that is compiled for plain AVX-512.
///
/// # Safety
/// The CPU must have AVX-512 BF16.
#[inline]
#[target_feature(enable = "avx512f")]
unsafe fn vdpbf16ps(a: __m512, b: __m512, mut sum: __m512) -> __m512 {
    // SAFETY: the caller vouches for the instruction, which touches only these registers.
    unsafe {
        asm!(
            "vdpbf16ps {}, {}, {}", inout(zmm_reg) sum, in(zmm_reg) a, in(zmm_reg) b,
            options(pure, nomem, nostack, preserves_flags),
        );
    }
    sum
}

#[inline]
#[target_feature(enable = "avx512f")]
fn settle(mut v: __m512) -> __m512 {
    // SAFETY: there is no instruction.
    unsafe { asm!("/* {} */", inout(zmm_reg) v, options(nostack, preserves_flags)) };
    v
}
