//! The choice of codec, and what it may be applied to.

use std::{fmt, ops::Range, str::FromStr};

use borsh::{BorshDeserialize, BorshSerialize};

use crate::{
    Guide,
    block::{MAX_WIDTH, UNIT_BYTES},
    guide::BitTable,
    storage::Element,
};

/// In a block of the calibrated codec. In a longer one more tokens find a similar token, and the
/// products fill a GPU; but no block leaves before prefill has reached its last token.
const BLOCK_TOKENS: u32 = 1024;
/// With fewer tokens in a piece, its scales would take much of what a codec saves.
const LEAST_PIECE_TOKENS: u32 = 16;

/// How pages travel. The default is exact.
#[derive(Debug, Clone, Default, PartialEq)]
#[non_exhaustive]
pub enum Codec {
    /// As they are.
    #[default]
    Raw,
    /// Exact, in 12 bits a value of bf16, and about 7 of fp8.
    Lossless,
    /// E4M3 floats, with a scale for each head of a page.
    Fp8,
    /// 8-bit integers: keys scaled by channel, values by token.
    Int8,
    /// Likewise in 4 bits.
    Int4,
    /// No more bytes than `Int4`, spent where an attention profile says that they matter.
    Guided(Guide),
    /// About a tenth of the bytes, through a [`Codebook`](crate::Codebook) that both engines hold.
    Calibrated,
}

impl Codec {
    /// The codecs that need no profile and no codebook.
    pub const UNIFORM: [Self; 5] = [Self::Raw, Self::Lossless, Self::Fp8, Self::Int8, Self::Int4];

    /// Whether every bit arrives as it was.
    pub fn is_exact(&self) -> bool {
        matches!(self, Self::Raw | Self::Lossless)
    }

    /// Its place when codecs are ordered by the KL that they cause. Exact ones have 0.
    #[doc(hidden)]
    pub fn loss_rank(&self) -> usize {
        self.merits().0
    }

    /// Bytes of bf16 a second on one core, in the slower direction. For the calibrated codec, that
    /// of its entropy coder alone.
    #[doc(hidden)]
    pub fn bytes_per_second(&self) -> f64 {
        self.merits().1
    }

    /// From `docs/benchmarks.md`. Timing a codec on the spot would make advice depend on what else
    /// the machine is doing.
    fn merits(&self) -> (usize, f64) {
        match self {
            Self::Raw => (0, f64::INFINITY),
            Self::Lossless => (0, 4.8e9),
            Self::Int8 => (1, 4.2e9),
            Self::Fp8 => (2, 4.0e9),
            Self::Guided(_) => (3, 4.4e9),
            Self::Calibrated => (4, 0.73e9),
            Self::Int4 => (5, 4.4e9),
        }
    }

    /// The names of all codecs, and what each needs, for a help text.
    #[doc(hidden)]
    pub fn choices(profile: Option<&str>, codebook: &str) -> String {
        let mut choices = Vec::from_iter(Self::UNIFORM.iter().map(Self::to_string));
        choices.extend(profile.map(|profile| format!("guided with {profile}")));
        format!("{}, or calibrated with {codebook}", choices.join(", "))
    }

    /// The coding of a request for these tokens; `None` if its pages travel as they are.
    #[doc(hidden)]
    pub fn coding(&self, tokens: Range<u32>) -> Option<Coding> {
        Some(match self {
            Self::Raw => return None,
            Self::Lossless => Coding::Lossless,
            Self::Fp8 => Coding::Fp8,
            Self::Int8 => Coding::Integers(BitTable::uniform(8)),
            Self::Int4 => Coding::Integers(BitTable::uniform(4)),
            Self::Guided(guide) => Coding::Integers(guide.allot(tokens)),
            Self::Calibrated => Coding::Calibrated { prompt_tokens: tokens.end, written: u32::MAX },
        })
    }
}

impl fmt::Display for Codec {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Raw => "raw",
            Self::Lossless => "lossless",
            Self::Fp8 => "fp8",
            Self::Int8 => "int8",
            Self::Int4 => "int4",
            Self::Guided(_) => "guided",
            Self::Calibrated => "calibrated",
        })
    }
}

/// A name that is not a codec's.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{:?} is not a codec; use {}", .0, Codec::choices(Some("a profile"), "a codebook"))]
pub struct UnknownCodec(String);

impl FromStr for Codec {
    type Err = UnknownCodec;

    fn from_str(name: &str) -> Result<Self, UnknownCodec> {
        let named = |codec: &Self| name.trim().eq_ignore_ascii_case(&codec.to_string());
        Self::UNIFORM
            .into_iter()
            .chain([Self::Calibrated])
            .find(named)
            .ok_or_else(|| UnknownCodec(name.into()))
    }
}

/// What a region's cells hold, which decides what a codec does with them.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, BorshSerialize, BorshDeserialize)]
#[non_exhaustive]
pub enum Content {
    /// Not said. Every codec is refused.
    #[default]
    Unknown,
    /// Recurrent state, or anything else that must not change. It passes through every codec exactly.
    Exact,
    /// bf16 in an order of the back end's own. Lossy codecs are refused.
    Packed,
    /// One token's key, in bf16.
    Keys,
    /// One token's value, in bf16.
    Values,
    /// One token's key and then its value, in bf16 and equally long.
    KeysAndValues,
    /// Like `Keys`, in f16. Only lossy codecs act on f16 and f32.
    KeysF16,
    /// Like `Values`, in f16.
    ValuesF16,
    /// Like `KeysAndValues`, in f16.
    KeysAndValuesF16,
    /// Like `Keys`, in f32.
    KeysF32,
    /// Like `Values`, in f32.
    ValuesF32,
    /// Like `KeysAndValues`, in f32.
    KeysAndValuesF32,
    /// Whole pages in bf16, where each head has its keys by channel and then its values by token.
    KeyColumns,
    /// Like `KeyColumns`, in f16.
    KeyColumnsF16,
    /// Like `KeyColumns`, in f32.
    KeyColumnsF32,
    /// A cache in E4M3 or E5M2. `lossless` shrinks it, and it passes through other codecs exactly.
    Fp8,
}

impl Content {
    /// Whether no codec may change it.
    #[doc(hidden)]
    pub fn stays_exact(self) -> bool {
        matches!(self, Self::Exact | Self::Fp8)
    }

    /// The same arrangement in bf16, and the type that it really has.
    pub(crate) fn split(self) -> (Self, Element) {
        match self {
            Self::KeysF16 => (Self::Keys, Element::F16),
            Self::ValuesF16 => (Self::Values, Element::F16),
            Self::KeysAndValuesF16 => (Self::KeysAndValues, Element::F16),
            Self::KeyColumnsF16 => (Self::KeyColumns, Element::F16),
            Self::KeysF32 => (Self::Keys, Element::F32),
            Self::ValuesF32 => (Self::Values, Element::F32),
            Self::KeysAndValuesF32 => (Self::KeysAndValues, Element::F32),
            Self::KeyColumnsF32 => (Self::KeyColumns, Element::F32),
            _ => (self, Element::Bf16),
        }
    }

    /// Whether its cells hold keys, and whether they hold values.
    #[doc(hidden)]
    pub fn halves(self) -> [bool; 2] {
        match self.split().0 {
            Self::Keys => [true, false],
            Self::Values => [false, true],
            Self::KeysAndValues | Self::KeyColumns => [true, true],
            _ => [false, false],
        }
    }

    /// The channels of one head's key or value, in a cell of this size.
    #[doc(hidden)]
    pub fn head_dim(self, cell_bytes: usize) -> usize {
        let parts = if self.halves() == [true, true] { 2 } else { 1 };
        cell_bytes / self.split().1.bytes() / parts
    }

    /// The type of its numbers, as torch calls it, and their size.
    #[doc(hidden)]
    pub fn element(self) -> (&'static str, u64) {
        match self.split().1 {
            Element::Bf16 => ("bfloat16", 2),
            Element::F16 => ("float16", 2),
            Element::F32 => ("float32", 4),
        }
    }

    /// Whether its pages hold their keys by channel.
    #[doc(hidden)]
    pub fn has_key_columns(self) -> bool {
        self.split().0 == Self::KeyColumns
    }
}

/// What the sender of one request does to its pieces.
#[derive(Debug, Clone, PartialEq, Eq, BorshSerialize, BorshDeserialize)]
#[allow(missing_docs)]
pub enum Coding {
    Lossless,
    Fp8,
    Integers(BitTable),
    Calibrated { prompt_tokens: u32, written: u32 },
}

impl Coding {
    /// Whether every bit arrives as it was.
    pub fn is_exact(&self) -> bool {
        *self == Self::Lossless
    }

    /// Whether both engines must hold the same codebook. It then takes a layer's keys and values
    /// together.
    pub fn needs_codebook(&self) -> bool {
        matches!(self, Self::Calibrated { .. })
    }

    /// How many tokens are coded together, where pages have `page_tokens`. Pieces break at its
    /// multiples.
    pub fn piece_tokens(&self, page_tokens: u32) -> u32 {
        let least = if self.needs_codebook() { BLOCK_TOKENS } else { LEAST_PIECE_TOKENS };
        least.next_multiple_of(page_tokens)
    }

    /// False if such cells travel as they are.
    pub fn acts_on(&self, content: Content, cell_bytes: u64) -> bool {
        let fits_blocks =
            cell_bytes.is_multiple_of(UNIT_BYTES as u64) && cell_bytes <= 2 * MAX_WIDTH as u64;
        !content.stays_exact()
            || (content == Content::Fp8 && *self == Self::Lossless && fits_blocks)
    }

    /// Why this cannot act on such cells, if it cannot.
    pub fn unsupported_reason(&self, content: Content, cell_bytes: u64) -> Option<&'static str> {
        let (content, element) = content.split();
        let parts = 1 + u64::from(matches!(content, Content::KeysAndValues | Content::KeyColumns));
        let channel_bytes = parts * element.bytes() as u64;
        let fits = cell_bytes.is_multiple_of(channel_bytes * UNIT_BYTES as u64 / 2)
            && cell_bytes <= channel_bytes * MAX_WIDTH as u64;
        match content {
            Content::Exact | Content::Fp8 => None,
            Content::Unknown => Some("it is not declared to hold bf16, f16 or f32 keys or values"),
            _ if *self == Self::Lossless && element != Element::Bf16 => {
                Some("it is not in bf16; use raw or a lossy codec")
            }
            Content::Packed if *self != Self::Lossless => {
                Some("its pages are packed in their back end's own order; use raw or lossless")
            }
            _ if !fits => Some("its head size is not a multiple of 16 up to 1,024"),
            _ => None,
        }
    }
}
