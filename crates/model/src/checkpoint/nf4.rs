//! NF4, the 4-bit format of bitsandbytes: each block of weights is its largest magnitude times
//! one of 16 levels for each weight.

use std::collections::BTreeMap;

use rayon::prelude::*;
use safetensors::Dtype;
use serde::Deserialize;

use super::shard::Stored;
use crate::{Error, Result};

/// Weights that share one scale, counted through the whole matrix and not by row.
pub(super) const BLOCK: usize = 64;

/// Ends the name of the tensor that describes a quantised weight.
pub(super) const STATE_SUFFIX: &str = ".quant_state.bitsandbytes__nf4";

/// Quantiles of the normal distribution (Dettmers et al. 2023, "QLoRA").
#[rustfmt::skip]
const LEVELS: [f32; 16] = [
    -1.0, -0.696_192_8, -0.525_073_05, -0.394_917_5, -0.284_441_38, -0.184_773_43, -0.091_050_036,
    0.0, 0.079_580_3, 0.160_930_2, 0.246_112_3, 0.337_915_24, 0.440_709_83, 0.562_617,
    0.722_956_84, 1.0,
];

/// Replaces each weight by what it is after quantising and dequantising.
pub(super) fn round_trip(weights: &mut [f32]) {
    for block in weights.chunks_mut(BLOCK) {
        let largest = block.iter().fold(0.0_f32, |largest, weight| largest.max(weight.abs()));
        let inverse = 1.0 / largest.max(1e-38);
        let mut codes = [0_u32; BLOCK];
        for pair in LEVELS.windows(2) {
            let boundary = (pair[0] + pair[1]) / 2.0;
            for (code, weight) in codes.iter_mut().zip(&*block) {
                *code += u32::from(weight * inverse > boundary);
            }
        }
        for (weight, code) in block.iter_mut().zip(codes) {
            *weight = LEVELS[code as usize % 16] * largest;
        }
    }
}

#[derive(Debug, Deserialize)]
struct State {
    shape: [usize; 2],
    blocksize: usize,
    nested_blocksize: Option<usize>,
    #[serde(default)]
    nested_offset: f32,
}

/// A weight matrix that the checkpoint stores in NF4.
#[derive(Debug)]
pub(super) struct Quantised {
    state: State,
    codes: Stored,
    levels: Stored,
    scales: Stored,
    /// With double quantisation the scales are 8-bit codes, with these levels and scales.
    nested: Option<(Stored, Stored, usize)>,
}

impl Quantised {
    /// Removes the parts of the weight `name` from `tensors` and checks that they fit together.
    pub(super) fn take(name: &str, tensors: &mut BTreeMap<String, Stored>) -> Result<Self> {
        let malformed = |problem: String| {
            Error::Malformed(format!("the checkpoint's NF4 weight {name:?} {problem}"))
        };
        let mut take = |suffix: &str, fits: &dyn Fn(&Stored) -> bool| match tensors
            .remove(&format!("{name}{suffix}"))
        {
            Some(part) if fits(&part) => Ok(part),
            Some(_) => Err(malformed(format!("has a wrong size or type in `weight{suffix}`"))),
            None => Err(malformed(format!("lacks its tensor `weight{suffix}`"))),
        };
        let floats = |count| move |part: &Stored| part.is_float() && part.elements() == count;

        let state = take(STATE_SUFFIX, &|part| part.byte_len() <= 4096)?.bytes()?;
        let state: State = serde_json::from_slice(&state)
            .map_err(|cause| malformed(format!("has an invalid description: {cause}")))?;
        if state.blocksize == 0 || state.blocksize % 2 == 1 || state.nested_blocksize == Some(0) {
            return Err(malformed("has an invalid block size".to_owned()));
        }
        let elements = state.shape[0].saturating_mul(state.shape[1]);
        let blocks = elements.div_ceil(state.blocksize);
        let codes = take("", &|part| part.byte_len() == elements.div_ceil(2))?;
        let levels = take(".quant_map", &floats(16))?;
        let (scales, nested) = match state.nested_blocksize {
            None => (take(".absmax", &floats(blocks))?, None),
            Some(block) => (
                take(".absmax", &|part| part.dtype == Dtype::U8 && part.elements() == blocks)?,
                Some((
                    take(".nested_quant_map", &floats(256))?,
                    take(".nested_absmax", &floats(blocks.div_ceil(block)))?,
                    block,
                )),
            ),
        };
        Ok(Self { state, codes, levels, scales, nested })
    }

    pub(super) fn shape(&self) -> &[usize] {
        &self.state.shape
    }

    pub(super) fn read(&self, into: &mut [f32]) -> Result<()> {
        let (codes, levels, block) =
            (self.codes.bytes()?, self.levels.floats()?, self.state.blocksize);
        let blocks = into.par_chunks_mut(block).zip(codes.par_chunks(block / 2));
        blocks.zip(self.block_scales()?).for_each(|((weights, codes), scale)| {
            for (pair, byte) in weights.chunks_mut(2).zip(codes) {
                for (weight, code) in pair.iter_mut().zip([byte >> 4, byte & 15]) {
                    *weight = levels[usize::from(code)] * scale;
                }
            }
        });
        Ok(())
    }

    fn block_scales(&self) -> Result<Vec<f32>> {
        let Some((levels, scales, block)) = &self.nested else { return self.scales.floats() };
        let (levels, scales) = (levels.floats()?, scales.floats()?);
        let scale = |(index, code): (usize, u8)| {
            levels[usize::from(code)] * scales[index / block] + self.state.nested_offset
        };
        Ok(self.scales.bytes()?.into_iter().enumerate().map(scale).collect())
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(4), ..Default::default() })]

        #[test]
        fn each_weight_goes_to_its_blocks_nearest_level(
            weights in prop::collection::vec(-3.0_f32..3.0, 1..200),
        ) {
            let mut rounded = weights.clone();
            round_trip(&mut rounded);
            for (before, after) in weights.chunks(BLOCK).zip(rounded.chunks(BLOCK)) {
                let largest = before.iter().map(|weight| weight.abs()).fold(0.0, f32::max);
                let levels = LEVELS.map(|level| level * largest);
                for (before, after) in before.iter().zip(after) {
                    prop_assert!(levels.contains(after));
                    let error = (after - before).abs();
                    prop_assert!(levels.iter().all(|level| error <= (level - before).abs() + 1e-6));
                }
            }
        }
    }

    #[test]
    fn a_block_of_zeros_stays_zero() {
        let mut weights = [0.0; BLOCK];
        round_trip(&mut weights);
        assert_eq!(weights, [0.0; BLOCK]);
    }
}
