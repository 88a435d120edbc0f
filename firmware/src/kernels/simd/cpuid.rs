//! What an x86-64 CPU can run, asked of the CPU itself (Intel SDM, volume 1, 14.3 and 15.2).

use core::arch::x86_64::{__cpuid, __cpuid_count, _xgetbv};

/// Each instruction set implies those before it.
#[derive(Default)]
pub struct Features {
    /// With FMA and F16C.
    pub avx2: bool,
    /// F, DQ, BW and VL.
    pub avx512: bool,
    pub vnni: bool,
    pub bf16: bool,
    pub is_amd: bool,
}

impl Features {
    pub fn detect() -> Self {
        let has = |register: u32, bits: &[u32]| bits.iter().all(|bit| register >> bit & 1 == 1);
        // FMA, OSXSAVE, AVX and F16C.
        if __cpuid(0).eax < 7 || !has(__cpuid(1).ecx, &[12, 27, 28, 29]) {
            return Self::default();
        }
        // SAFETY: OSXSAVE says that the instruction is enabled.
        let saved_state = unsafe { _xgetbv(0) } as u32;
        let leaf = __cpuid_count(7, 0);
        let avx2 = has(saved_state, &[1, 2]) && has(leaf.ebx, &[5]);
        let avx512 = avx2 && has(saved_state, &[5, 6, 7]) && has(leaf.ebx, &[16, 17, 30, 31]);
        let vnni = avx512 && has(leaf.ecx, &[11]);
        let bf16 = vnni && leaf.eax >= 1 && has(__cpuid_count(7, 1).eax, &[5]);
        Self { avx2, avx512, vnni, bf16, is_amd: __cpuid(0).ebx.to_le_bytes() == *b"Auth" }
    }
}
