//! From a context's choices at run time to code that is compiled for them.

/// Evaluates `$body` with `$s` bound to the context's [`crate::simd::Simd`] and its instructions enabled.
/// The second form also binds the type `$format` to the context's [`crate::format::Format`].
macro_rules! dispatch {
    ($ctx:expr, |$s:ident| $body:expr) => {
        match $ctx.isa {
            $crate::simd::Isa::Portable($s) => $crate::dispatch::dispatch!(@enter $s, $body),
            #[cfg(target_arch = "x86_64")]
            $crate::simd::Isa::Avx2($s) => $crate::dispatch::dispatch!(@enter $s, $body),
            #[cfg(target_arch = "x86_64")]
            $crate::simd::Isa::Avx512($s) => $crate::dispatch::dispatch!(@enter $s, $body),
            #[cfg(target_arch = "x86_64")]
            $crate::simd::Isa::Avx512Vnni($s) => $crate::dispatch::dispatch!(@enter $s, $body),
        }
    };
    ($ctx:expr, |$s:ident, $format:ident| $body:expr) => {
        if $ctx.int16 {
            type $format = $crate::format::Int16;
            $crate::dispatch::dispatch!($ctx, |$s| $body)
        } else {
            type $format = $crate::format::Float32;
            $crate::dispatch::dispatch!($ctx, |$s| $body)
        }
    };
    (@enter $s:ident, $body:expr) => {
        $crate::simd::Simd::enter($s, #[inline(always)] || $body)
    };
}
pub(crate) use dispatch;
