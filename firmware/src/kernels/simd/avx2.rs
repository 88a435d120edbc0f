//! AVX2 with FMA and F16C: 8 lanes.

use core::arch::asm;
use core::arch::x86_64::*;

use super::cpuid::Features;
use super::{ByteDot, MAX_LANES, Simd, Words, intrinsics};

/// Proof that the CPU has AVX2, FMA and F16C.
#[derive(Clone, Copy, Debug)]
pub struct Avx2 {
    is_amd: bool,
}

impl Avx2 {
    /// The token, if this CPU has the instructions.
    pub fn detect() -> Option<Self> {
        let Features { avx2, is_amd, .. } = Features::detect();
        avx2.then_some(Self { is_amd })
    }
}

impl Simd for Avx2 {
    const LANES: usize = 8;
    const REGISTERS: usize = 16;
    type F = __m256;

    #[inline(always)]
    fn enter<R>(self, body: impl FnOnce() -> R) -> R {
        #[target_feature(enable = "avx2,fma,f16c")]
        fn enabled<R>(body: impl FnOnce() -> R) -> R {
            body()
        }
        // SAFETY: the token proves that the CPU has the instructions.
        unsafe { enabled(body) }
    }

    #[inline(always)]
    fn streams_into_first_level(self) -> bool {
        self.is_amd
    }

    #[inline(always)]
    unsafe fn read(self, from: *const f32) -> __m256 {
        // SAFETY: the token proves the instructions, and the caller vouches for the memory.
        unsafe { _mm256_loadu_ps(from) }
    }

    #[inline(always)]
    unsafe fn read_f16(self, from: *const u16) -> __m256 {
        // SAFETY: the token proves the instructions, and the caller vouches for the memory.
        unsafe { _mm256_cvtph_ps(_mm_loadu_si128(from.cast())) }
    }

    #[inline(always)]
    unsafe fn read_bf16(self, from: *const u16) -> __m256 {
        // SAFETY: the token proves the instructions, and the caller vouches for the memory.
        unsafe {
            self.as_floats(self.shift_left(_mm256_cvtepu16_epi32(_mm_loadu_si128(from.cast())), 16))
        }
    }

    #[inline(always)]
    unsafe fn read_i8(self, from: *const i8) -> __m256 {
        // SAFETY: the token proves the instructions, and the caller vouches for the memory.
        unsafe { _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_loadl_epi64(from.cast()))) }
    }

    #[inline(always)]
    unsafe fn write(self, to: *mut f32, v: __m256) {
        // SAFETY: the token proves the instructions, and the caller vouches for the memory.
        unsafe { _mm256_storeu_ps(to, v) }
    }

    intrinsics! {
        fn splat(x: f32) -> __m256 { _mm256_set1_ps(x) }
        fn add(a: __m256, b: __m256) -> __m256 { _mm256_add_ps(a, b) }
        fn mul(a: __m256, b: __m256) -> __m256 { _mm256_mul_ps(a, b) }
        fn div(a: __m256, b: __m256) -> __m256 { _mm256_div_ps(a, b) }
        fn mul_add(a: __m256, b: __m256, c: __m256) -> __m256 { _mm256_fmadd_ps(a, b, c) }
        fn max(a: __m256, b: __m256) -> __m256 { _mm256_max_ps(a, b) }
        fn min(a: __m256, b: __m256) -> __m256 { _mm256_min_ps(a, b) }
        fn shift_into_exponent(v: __m256) -> __m256 {
            _mm256_castsi256_ps(_mm256_slli_epi32::<23>(_mm256_castps_si256(v)))
        }
        fn sum(v: __m256) -> f32 {
            let v = _mm_add_ps(_mm256_castps256_ps128(v), _mm256_extractf128_ps::<1>(v));
            let v = _mm_add_ps(v, _mm_movehl_ps(v, v));
            _mm_cvtss_f32(_mm_add_ss(v, _mm_movehdup_ps(v)))
        }
        fn largest(v: __m256) -> f32 {
            let v = _mm_max_ps(_mm256_castps256_ps128(v), _mm256_extractf128_ps::<1>(v));
            let v = _mm_max_ps(v, _mm_movehl_ps(v, v));
            _mm_cvtss_f32(_mm_max_ss(v, _mm_movehdup_ps(v)))
        }
        fn prefetch(at: *const u8) -> () { _mm_prefetch::<_MM_HINT_T1>(at.cast()) }
        fn prefetch_close(at: *const u8) -> () { _mm_prefetch::<_MM_HINT_T0>(at.cast()) }
        fn settle(v: __m256) -> __m256 { settle(v) }
        fn to_f16(v: __m256) -> [u16; 16] {
            bytemuck::cast([_mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(v), _mm_setzero_si128()])
        }
    }
}

impl Words for Avx2 {
    type I = __m256i;

    const GATHERS: bool = true;

    #[inline(always)]
    unsafe fn read_across(self, from: *const u8, stride: usize) -> [__m256i; 4] {
        // SAFETY: the token proves the instructions, and the caller vouches for the memory.
        unsafe {
            // Inserting from memory crosses the 128-bit lanes without using the shuffle port.
            let mut rows = [_mm256_setzero_si256(); 4];
            for (r, row) in rows.iter_mut().enumerate() {
                let low = from.add(r * stride);
                *row = _mm256_loadu2_m128i(low.add(4 * stride).cast(), low.cast());
            }
            let [a, b, c, d] = rows;
            let early = [_mm256_unpacklo_epi32(a, b), _mm256_unpacklo_epi32(c, d)];
            let late = [_mm256_unpackhi_epi32(a, b), _mm256_unpackhi_epi32(c, d)];
            [
                _mm256_unpacklo_epi64(early[0], early[1]),
                _mm256_unpackhi_epi64(early[0], early[1]),
                _mm256_unpacklo_epi64(late[0], late[1]),
                _mm256_unpackhi_epi64(late[0], late[1]),
            ]
        }
    }

    intrinsics! {
        fn word(x: u32) -> __m256i { _mm256_set1_epi32(x as i32) }
        fn add_words(a: __m256i, b: __m256i) -> __m256i { _mm256_add_epi32(a, b) }
        fn and(a: __m256i, b: __m256i) -> __m256i { _mm256_and_si256(a, b) }
        fn or(a: __m256i, b: __m256i) -> __m256i { _mm256_or_si256(a, b) }
        fn xor(a: __m256i, b: __m256i) -> __m256i { _mm256_xor_si256(a, b) }
        fn shift_left(v: __m256i, by: usize) -> __m256i {
            _mm256_sllv_epi32(v, _mm256_set1_epi32(by as i32))
        }
        fn shift_right(v: __m256i, by: usize) -> __m256i {
            _mm256_srlv_epi32(v, _mm256_set1_epi32(by as i32))
        }
        fn repeat(bytes: [u8; 16]) -> __m256i { _mm256_broadcastsi128_si256(bytemuck::cast(bytes)) }
        fn look_up(table: __m256i, indices: __m256i) -> __m256i {
            _mm256_shuffle_epi8(table, indices)
        }
        fn add_sixteen_where(v: __m256i, bits: __m256i, nibble: usize) -> __m256i {
            let mask = _mm256_set1_epi32(0x0804_0201 << (4 * nibble));
            let sixteen = _mm256_set1_epi8(16);
            let bits = _mm256_and_si256(bits, mask);
            // Either turns a set bit into 16, the first unless it is a sign bit, and the second
            // unless it is below 16.
            let raised = if nibble == 0 { _mm256_sign_epi8(sixteen, bits) } else { _mm256_min_epu8(sixteen, bits) };
            _mm256_or_si256(v, raised)
        }
        fn select_bytes(bits: __m256i, mask: __m256i, set: __m256i, clear: __m256i) -> __m256i {
            _mm256_blendv_epi8(clear, set, _mm256_cmpeq_epi8(_mm256_and_si256(bits, mask), mask))
        }
        fn negate_where(v: __m256i, bits: __m256i, mask: __m256i) -> __m256i {
            // 127 is positive, and with any one bit added it is negative.
            let signs = _mm256_add_epi8(_mm256_and_si256(bits, mask), _mm256_set1_epi8(127));
            _mm256_sign_epi8(v, signs)
        }
        fn gather_eights(entries: [&[i8; 8]; MAX_LANES]) -> [__m256i; 2] {
            // As doubles, two entries take a load and a merging load. Settling them keeps the
            // compiler from folding the shuffles into the loads.
            let mut fours = [_mm256_setzero_ps(); 2];
            for (i, four) in fours.iter_mut().enumerate() {
                let at = |lane: usize| entries[2 * i + lane].as_ptr().cast::<f64>().read_unaligned();
                let low = _mm_setr_pd(at(0), at(1));
                let high = _mm_setr_pd(at(4), at(5));
                *four = settle(_mm256_castpd_ps(_mm256_setr_m128d(low, high)));
            }
            let [a, b] = fours;
            let first = _mm256_shuffle_ps::<0b10_00_10_00>(a, b);
            let second = _mm256_shuffle_ps::<0b11_01_11_01>(a, b);
            [_mm256_castps_si256(first), _mm256_castps_si256(second)]
        }
        fn interleave_bytes(a: __m256i, b: __m256i) -> [__m256i; 2] {
            [_mm256_unpacklo_epi8(a, b), _mm256_unpackhi_epi8(a, b)]
        }
        fn as_floats(v: __m256i) -> __m256 { _mm256_castsi256_ps(v) }
        fn to_floats(v: __m256i) -> __m256 { _mm256_cvtepi32_ps(v) }
        fn low_f16(v: __m256i) -> __m256 {
            let v = _mm256_and_si256(v, _mm256_set1_epi32(0xffff));
            let low = _mm256_castsi256_si128(v);
            let high = _mm256_extracti128_si256::<1>(v);
            _mm256_cvtph_ps(_mm_packus_epi32(low, high))
        }
        fn opaque(v: __m256i) -> __m256i { opaque(v) }
        fn as_words(v: __m256) -> __m256i { _mm256_castps_si256(v) }
    }
}

impl ByteDot for Avx2 {
    const WIDE_OFFSET: u8 = 0;

    intrinsics! {
        // Four products of at most 63 * 127 fit in 16 bits.
        fn dot_narrow(sum: __m256i, w: [__m256i; 2], x: [__m256i; 2]) -> __m256i {
            let pairs = [_mm256_maddubs_epi16(w[0], x[0]), _mm256_maddubs_epi16(w[1], x[1])];
            let fours = _mm256_add_epi16(pairs[0], pairs[1]);
            _mm256_add_epi32(sum, _mm256_madd_epi16(fours, _mm256_set1_epi16(1)))
        }
        // So do eight of at most 31 * 127.
        fn dot_small(sum: __m256i, w: [__m256i; 4], x: [__m256i; 4]) -> __m256i {
            let mut eights = _mm256_maddubs_epi16(w[0], x[0]);
            for i in 1..4 {
                eights = _mm256_add_epi16(eights, _mm256_maddubs_epi16(w[i], x[i]));
            }
            _mm256_add_epi32(sum, _mm256_madd_epi16(eights, _mm256_set1_epi16(1)))
        }
        // One operand must be unsigned, so the weight's sign moves to the activation.
        fn dot_wide(sum: __m256i, w: [__m256i; 2], x: [__m256i; 2]) -> __m256i {
            let mut sum = sum;
            for (w, x) in w.into_iter().zip(x) {
                let pairs = _mm256_maddubs_epi16(_mm256_abs_epi8(w), _mm256_sign_epi8(x, w));
                sum = _mm256_add_epi32(sum, _mm256_madd_epi16(pairs, _mm256_set1_epi16(1)));
            }
            sum
        }
    }
}

#[inline]
#[target_feature(enable = "avx2")]
fn settle(mut v: __m256) -> __m256 {
    // SAFETY: there is no instruction.
    unsafe { asm!("/* {} */", inout(ymm_reg) v, options(nostack, preserves_flags)) };
    v
}

#[inline]
#[target_feature(enable = "avx2")]
fn opaque(mut v: __m256i) -> __m256i {
    // SAFETY: there is no instruction.
    unsafe { asm!("/* {} */", inout(ymm_reg) v, options(pure, nomem, nostack, preserves_flags)) };
    v
}
