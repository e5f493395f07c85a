//! AVX2 and AVX-512.

use std::arch::asm;
use std::arch::x86_64::*;

use super::Simd;

/// Proof of AVX2 and FMA.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Avx2(());

/// Proof of AVX-512 F, BW, DQ and VL, and of VNNI if `VNNI`.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Avx512<const VNNI: bool>(());

impl Avx2 {
    pub(super) fn detect() -> Option<Self> {
        (is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma")).then_some(Self(()))
    }
}

impl<const VNNI: bool> Avx512<VNNI> {
    pub(super) fn detect() -> Option<Self> {
        let found = is_x86_feature_detected!("avx512f")
            && is_x86_feature_detected!("avx512bw")
            && is_x86_feature_detected!("avx512dq")
            && is_x86_feature_detected!("avx512vl")
            && (!VNNI || is_x86_feature_detected!("avx512vnni"));
        found.then_some(Self(()))
    }
}

/// Defines the methods of [`Simd`] that are the same but for the names of their intrinsics.
macro_rules! methods {
    (
        features $features:literal, load $load:ident, store $store:ident;
        $($name:ident($($arg:ident),*) => $body:expr;)*
    ) => {
        #[inline(always)]
        fn enter<R>(self, kernel: impl FnOnce() -> R) -> R {
            #[target_feature(enable = $features)]
            #[inline(never)]
            fn enabled<R>(kernel: impl FnOnce() -> R) -> R {
                kernel()
            }
            // SAFETY: `self` exists only if `detect` found these features.
            unsafe { enabled(kernel) }
        }
        #[inline(always)]
        fn load(self, from: &[f32]) -> Self::V {
            // SAFETY: `self` proves the instruction, and the slice is checked to hold a vector.
            unsafe { $load(from[..Self::LANES].as_ptr()) }
        }
        #[inline(always)]
        fn store(self, to: &mut [f32], v: Self::V) {
            // SAFETY: `self` proves the instruction, and the slice is checked to hold a vector.
            unsafe { $store(to[..Self::LANES].as_mut_ptr(), v) }
        }
        #[inline(always)]
        fn prefetch(self, at: *const f32) {
            // SAFETY: a prefetch never faults, and SSE is part of x86-64.
            unsafe { _mm_prefetch::<_MM_HINT_T1>(at.cast()) }
        }
        $(
            #[inline(always)]
            fn $name(self, $($arg: Self::V),*) -> Self::V {
                // SAFETY: `self` proves the instructions, which touch only registers.
                unsafe { $body }
            }
        )*
    };
}

impl Simd for Avx2 {
    type V = __m256;
    const LANES: usize = 8;
    const VECTORS: usize = 2;

    #[inline(always)]
    fn splat(self, x: f32) -> __m256 {
        // SAFETY: `self` proves AVX.
        unsafe { _mm256_set1_ps(x) }
    }

    #[inline(always)]
    fn interleave(self, a: __m256, b: __m256) -> [__m256; 2] {
        // SAFETY: `self` proves AVX.
        unsafe {
            let (low, high) = (_mm256_unpacklo_ps(a, b), _mm256_unpackhi_ps(a, b));
            [_mm256_permute2f128_ps::<0x20>(low, high), _mm256_permute2f128_ps::<0x31>(low, high)]
        }
    }

    methods! {
        features "avx2,fma", load _mm256_loadu_ps, store _mm256_storeu_ps;
        add(a, b) => _mm256_add_ps(a, b);
        sub(a, b) => _mm256_sub_ps(a, b);
        mul(a, b) => _mm256_mul_ps(a, b);
        div(a, b) => _mm256_div_ps(a, b);
        mul_add(a, b, c) => _mm256_fmadd_ps(a, b, c);
        max(a, b) => _mm256_max_ps(a, b);
        min(a, b) => _mm256_min_ps(a, b);
        select(test, yes, no) => _mm256_blendv_ps(yes, no, test);
        low_bits_to_exponent(v) => _mm256_castsi256_ps(_mm256_slli_epi32::<23>(_mm256_castps_si256(v)));
        int_to_float(v) => _mm256_cvtepi32_ps(_mm256_castps_si256(v));
        join_halves(low, high) => {
            let high = _mm256_slli_epi32::<16>(_mm256_castps_si256(high));
            _mm256_castsi256_ps(_mm256_blend_epi16::<0xaa>(_mm256_castps_si256(low), high))
        };
        dot_pairs(a, b, sum) => dot_pairs_avx2(a, b, sum);
    }
}

impl<const VNNI: bool> Simd for Avx512<VNNI> {
    type V = __m512;
    const LANES: usize = 16;
    const VECTORS: usize = 4;

    #[inline(always)]
    fn splat(self, x: f32) -> __m512 {
        // SAFETY: `self` proves AVX-512 F.
        unsafe { _mm512_set1_ps(x) }
    }

    #[inline(always)]
    fn interleave(self, a: __m512, b: __m512) -> [__m512; 2] {
        // SAFETY: `self` proves AVX-512 F.
        unsafe {
            let low = _mm512_setr_epi32(0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
            let high = _mm512_add_epi32(low, _mm512_set1_epi32(8));
            [_mm512_permutex2var_ps(a, low, b), _mm512_permutex2var_ps(a, high, b)]
        }
    }

    methods! {
        features "avx512f,avx512bw,avx512dq,avx512vl", load _mm512_loadu_ps, store _mm512_storeu_ps;
        add(a, b) => _mm512_add_ps(a, b);
        sub(a, b) => _mm512_sub_ps(a, b);
        mul(a, b) => _mm512_mul_ps(a, b);
        div(a, b) => _mm512_div_ps(a, b);
        mul_add(a, b, c) => _mm512_fmadd_ps(a, b, c);
        max(a, b) => _mm512_max_ps(a, b);
        min(a, b) => _mm512_min_ps(a, b);
        select(test, yes, no) => {
            _mm512_mask_blend_ps(_mm512_movepi32_mask(_mm512_castps_si512(test)), yes, no)
        };
        low_bits_to_exponent(v) => _mm512_castsi512_ps(_mm512_slli_epi32::<23>(_mm512_castps_si512(v)));
        int_to_float(v) => _mm512_cvtepi32_ps(_mm512_castps_si512(v));
        join_halves(low, high) => {
            let high = _mm512_slli_epi32::<16>(_mm512_castps_si512(high));
            _mm512_castsi512_ps(_mm512_mask_blend_epi16(0xaaaa_aaaa, _mm512_castps_si512(low), high))
        };
        dot_pairs(a, b, sum) => dot_pairs_avx512::<VNNI>(a, b, sum);
    }
}

// The integer dot products are assembly because LLVM splits `vpdpwssd` in two, and moves the
// multiplications so far ahead of their additions that the tile spills from its registers.

#[target_feature(enable = "avx2")]
#[inline]
fn dot_pairs_avx2(a: __m256, b: __m256, mut sum: __m256) -> __m256 {
    // SAFETY: both instructions are AVX2, and touch only the named registers.
    unsafe {
        asm!(
            "vpmaddwd {pair}, {a}, {b}",
            "vpaddd {sum}, {sum}, {pair}",
            a = in(ymm_reg) a, b = in(ymm_reg) b, sum = inout(ymm_reg) sum, pair = out(ymm_reg) _,
            options(pure, nomem, nostack, preserves_flags),
        );
    }
    sum
}

/// # Safety
/// The CPU has AVX-512 BW, and VNNI if `VNNI`.
#[target_feature(enable = "avx512f,avx512bw")]
#[inline]
unsafe fn dot_pairs_avx512<const VNNI: bool>(a: __m512, b: __m512, mut sum: __m512) -> __m512 {
    // SAFETY: the caller vouches for the instructions, which touch only the named registers.
    unsafe {
        if VNNI {
            asm!(
                "vpdpwssd {sum}, {a}, {b}",
                a = in(zmm_reg) a, b = in(zmm_reg) b, sum = inout(zmm_reg) sum,
                options(pure, nomem, nostack, preserves_flags),
            );
        } else {
            // Typed, because the compiler picks no valid register for an untyped `zmm_reg`.
            let _pair: __m512;
            asm!(
                "vpmaddwd {pair}, {a}, {b}",
                "vpaddd {sum}, {sum}, {pair}",
                a = in(zmm_reg) a, b = in(zmm_reg) b, sum = inout(zmm_reg) sum, pair = out(zmm_reg) _pair,
                options(pure, nomem, nostack, preserves_flags),
            );
        }
    }
    sum
}
