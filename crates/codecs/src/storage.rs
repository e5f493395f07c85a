//! Brings keys and values to bf16 rows, which is what the blocks code, and back.

use half::{bf16, f16};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Element {
    Bf16,
    F16,
    F32,
}

impl Element {
    pub fn bytes(self) -> usize {
        if self == Self::F32 { 4 } else { 2 }
    }

    pub fn round_to_bf16(self, raw: &[u8]) -> Vec<[u8; 2]> {
        let round = |value| bf16::from_f32(value).to_le_bytes();
        match self {
            Self::Bf16 => raw.as_chunks().0.to_vec(),
            Self::F16 => {
                raw.as_chunks().0.iter().map(|&it| round(f16::from_le_bytes(it).into())).collect()
            }
            Self::F32 => {
                raw.as_chunks().0.iter().map(|&it| round(f32::from_le_bytes(it))).collect()
            }
        }
    }

    pub fn widen(self, raw: &[u8], out: &mut [f32]) {
        let halves = out.iter_mut().zip(raw.as_chunks().0);
        match self {
            Self::Bf16 => halves.for_each(|(out, &it)| {
                *out = f32::from_bits(u32::from(u16::from_le_bytes(it)) << 16)
            }),
            Self::F16 => halves.for_each(|(out, &it)| *out = f16::from_le_bytes(it).into()),
            Self::F32 => bytemuck::cast_slice_mut(out).copy_from_slice(raw),
        }
    }

    pub fn narrow(self, values: &[f32], raw: &mut [u8]) {
        let halves = raw.as_chunks_mut().0.iter_mut().zip(values);
        match self {
            Self::Bf16 => halves.for_each(|(out, &it)| *out = bf16::from_f32(it).to_le_bytes()),
            Self::F16 => halves.for_each(|(out, &it)| *out = to_finite_f16(it).to_le_bytes()),
            Self::F32 => raw.copy_from_slice(bytemuck::cast_slice(values)),
        }
    }

    pub fn fill_from_bf16(self, values: &[[u8; 2]], raw: &mut [u8]) {
        let wide = values.iter().map(|&it| bf16::from_le_bytes(it).to_f32());
        match self {
            Self::Bf16 => raw.copy_from_slice(values.as_flattened()),
            Self::F16 => raw.as_chunks_mut().0.iter_mut().zip(wide).for_each(|(out, value)| {
                *out = to_finite_f16(value).to_le_bytes();
            }),
            Self::F32 => raw.as_chunks_mut().0.iter_mut().zip(wide).for_each(|(out, value)| {
                *out = value.to_le_bytes();
            }),
        }
    }
}

/// Rounding must not turn the largest values into infinities.
fn to_finite_f16(value: f32) -> f16 {
    let limit = if value.is_finite() { f16::MAX.to_f32() } else { f32::INFINITY };
    f16::from_f32(value.clamp(-limit, limit))
}

/// One head's page: each channel of the keys for all tokens, and then each token's value.
#[derive(Debug, Clone, Copy)]
pub(crate) struct KeyColumns {
    pub tokens: usize,
    pub channels: usize,
}

impl KeyColumns {
    fn len(self) -> usize {
        2 * self.tokens * self.channels
    }

    /// Each value's place in the page, and its place where every token has its key and its value.
    fn for_each_place(self, values: usize, mut visit: impl FnMut(usize, usize)) {
        let Self { tokens, channels } = self;
        for page in (0..values).step_by(self.len()) {
            for token in 0..tokens {
                let row = page + 2 * token * channels;
                for channel in 0..channels {
                    visit(page + channel * tokens + token, row + channel);
                    visit(page + (tokens + token) * channels + channel, row + channels + channel);
                }
            }
        }
    }

    pub fn to_rows(self, pages: &[[u8; 2]]) -> Vec<[u8; 2]> {
        let mut rows = vec![[0; 2]; pages.len()];
        self.for_each_place(pages.len(), |page, row| rows[row] = pages[page]);
        rows
    }

    pub fn to_pages(self, rows: &[[u8; 2]]) -> Vec<[u8; 2]> {
        let mut pages = vec![[0; 2]; rows.len()];
        self.for_each_place(rows.len(), |page, row| pages[page] = rows[row]);
        pages
    }

    /// Fills the slots from `written` on with copies of the token before, which widen no range.
    pub fn repeat_last_token(self, written: usize, element_bytes: usize, raw: &mut [u8]) {
        let repeat = |slots: &mut [u8], size: usize| {
            for slot in written..self.tokens {
                slots.copy_within((written - 1) * size..written * size, slot * size);
            }
        };
        for page in raw.chunks_exact_mut(self.len() * element_bytes) {
            let (keys, values) = page.split_at_mut(page.len() / 2);
            for column in keys.chunks_exact_mut(self.tokens * element_bytes) {
                repeat(column, element_bytes);
            }
            repeat(values, self.channels * element_bytes);
        }
    }
}
