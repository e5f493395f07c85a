//! Which instructions and which arithmetic the kernels use.

use crate::simd::Isa;

const ISA_VARIABLE: &str = "KVFERRY_ISA";

/// The arithmetic asked for in matrix products and attention.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Precision {
    /// 16 bits where this CPU has tuned 16-bit kernels, else `f32`.
    Auto,
    /// `f32` throughout.
    F32,
    /// 16-bit operands on every CPU. They are scaled integers, which round less than bf16.
    Bf16,
}

/// `KVFERRY_ISA` names an instruction set that is unknown, or that this CPU lacks.
#[derive(Debug, thiserror::Error)]
#[error("{ISA_VARIABLE}={asked:?} is not available on this CPU: unset it, or use {available}")]
pub struct IsaError {
    asked: String,
    available: String,
}

/// An instruction set that this CPU has, and the arithmetic to use with it.
#[derive(Clone, Copy, Debug)]
pub struct Context {
    pub(crate) isa: Isa,
    pub(crate) int16: bool,
}

impl Context {
    /// Picks the best instruction set, or the one named by `KVFERRY_ISA`.
    pub fn new(precision: Precision) -> Result<Self, IsaError> {
        let asked = std::env::var_os(ISA_VARIABLE).unwrap_or_default();
        Self::named(asked.to_string_lossy().trim(), precision)
    }

    fn named(asked: &str, precision: Precision) -> Result<Self, IsaError> {
        let all = Self::available(precision);
        let wanted = |ctx: &&Self| asked.is_empty() || asked.eq_ignore_ascii_case(ctx.isa_name());
        all.iter().find(wanted).copied().ok_or_else(|| {
            let names: Vec<_> = all.iter().map(|ctx| ctx.isa_name()).collect();
            IsaError { asked: asked.to_owned(), available: names.join(" or ") }
        })
    }

    /// One context for each instruction set of this CPU, fastest first.
    pub fn available(precision: Precision) -> Vec<Self> {
        let context = |isa| {
            let int16 = match precision {
                Precision::Auto => !matches!(isa, Isa::Portable(_)),
                Precision::F32 => false,
                Precision::Bf16 => true,
            };
            Self { isa, int16 }
        };
        Isa::detect().into_iter().map(context).collect()
    }

    /// The same instructions in `f32`, for small layers where rounding flips a decision.
    #[must_use]
    pub fn with_f32(self) -> Self {
        Self { int16: false, ..self }
    }

    /// `avx512`, `avx512-novnni`, `avx2` or `portable`.
    pub fn isa_name(self) -> &'static str {
        self.isa.name()
    }

    /// What the precision resolved to: `f32` or `int16`.
    pub fn arithmetic_name(self) -> &'static str {
        if self.int16 { "int16" } else { "f32" }
    }

    /// Bytes that one packed weight, or one element of a [`crate::KvStore`], takes.
    pub fn element_bytes(self) -> usize {
        if self.int16 { 2 } else { 4 }
    }

    /// The 32-bit words that `values` encoded values take.
    pub(crate) fn words(self, values: usize) -> usize {
        (values * self.element_bytes()).div_ceil(size_of::<f32>())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_instruction_set_is_chosen_by_name_in_any_case() {
        let ctx = Context::named("Portable", Precision::Auto).unwrap();
        assert_eq!((ctx.isa_name(), ctx.arithmetic_name()), ("portable", "f32"));
        assert_eq!(Context::named("portable", Precision::Bf16).unwrap().arithmetic_name(), "int16");
    }

    #[test]
    fn an_unknown_instruction_set_is_refused_with_the_choices() {
        let message = Context::named("sse9", Precision::F32).unwrap_err().to_string();
        assert!(message.contains("sse9") && message.contains("portable"), "{message}");
    }
}
