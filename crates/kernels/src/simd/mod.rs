//! One vector interface over every instruction set.
//!
//! Kernels are written once, generic over [`Simd`] and `#[inline(always)]`. [`dispatch!`] inlines
//! them into a function compiled for the chosen instructions. A closure inside a kernel is a
//! function of its own, without those instructions, so it must be `#[inline(always)]` too.

mod portable;
mod vector;
#[cfg(target_arch = "x86_64")]
mod x86;

pub(crate) use vector::{MAX_LANES, MAX_VECTORS, Simd};

use portable::Portable;
#[cfg(target_arch = "x86_64")]
use x86::{Avx2, Avx512};

/// An instruction set that this CPU has.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Isa {
    Portable(Portable),
    #[cfg(target_arch = "x86_64")]
    Avx2(Avx2),
    #[cfg(target_arch = "x86_64")]
    Avx512(Avx512<false>),
    #[cfg(target_arch = "x86_64")]
    Avx512Vnni(Avx512<true>),
}

impl Isa {
    /// Fastest first.
    pub(crate) fn detect() -> Vec<Self> {
        let candidates = [
            #[cfg(target_arch = "x86_64")]
            Avx512::detect().map(Self::Avx512Vnni),
            #[cfg(target_arch = "x86_64")]
            Avx512::detect().map(Self::Avx512),
            #[cfg(target_arch = "x86_64")]
            Avx2::detect().map(Self::Avx2),
            Some(Self::Portable(Portable)),
        ];
        candidates.into_iter().flatten().collect()
    }

    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Portable(_) => "portable",
            #[cfg(target_arch = "x86_64")]
            Self::Avx2(_) => "avx2",
            #[cfg(target_arch = "x86_64")]
            Self::Avx512(_) => "avx512-novnni",
            #[cfg(target_arch = "x86_64")]
            Self::Avx512Vnni(_) => "avx512",
        }
    }
}
