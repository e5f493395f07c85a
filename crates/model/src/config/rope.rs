//! Rotary position embeddings: from the config's fields to one frequency for each pair.
//!
//! The frequencies are computed in f32 in the order that `transformers` uses. At position 32,768
//! one unit in the last place of a frequency already turns an angle by 0.002.

use std::f64::consts::TAU;

use serde_json::{Map, json};

use super::Fields;
use crate::Result;

/// The rotation that a model applies to its queries and keys.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Rope {
    /// Radians per position. Pair `i` is dimensions `i` and `i + frequencies.len()` of a head.
    pub(crate) frequencies: Vec<f32>,
    /// Multiplies the sines and cosines.
    pub(crate) magnitude: f32,
    /// The longest context that the model, with its scaling, is meant for.
    pub(crate) max_positions: usize,
}

impl Rope {
    /// Reads `rope_parameters`, or its older spelling `rope_scaling` beside `rope_theta`.
    /// `partial` is the default share of a head that rotates, if the architecture has one.
    pub(crate) fn read(
        config: &mut Fields,
        head_dim: usize,
        max_positions: usize,
        partial: Option<f64>,
    ) -> Result<Self> {
        let (old, new) = (config.object("rope_scaling")?, config.object("rope_parameters")?);
        let outer_theta = config.optional_positive("rope_theta")?;
        if old.as_ref().is_some_and(|old| !old.contains("rope_theta"))
            && new.is_some()
            && outer_theta.is_none()
        {
            // transformers would drop the second and, with it, the model's theta.
            let problem = "and `rope_parameters` are both set; move the first into the second";
            return Err(config.invalid("rope_scaling", problem));
        }
        let mut rope = old.or(new).unwrap_or_else(|| Fields::new(Map::new()));
        let theta = rope.optional_positive("rope_theta")?.or(outer_theta).unwrap_or(10_000.0);
        let dim = rotated_dimensions(config, &mut rope, head_dim, partial)?;
        let frequencies = (0..dim / 2)
            .map(|pair| 1.0 / theta.powf(f64::from((2 * pair) as f32 / dim as f32)) as f32)
            .collect();
        let mut this = Self { frequencies, magnitude: 1.0, max_positions };

        let original = "original_max_position_embeddings";
        let original = config.optional_size(original)?.or(rope.optional_size(original)?);
        let original = original.unwrap_or(max_positions) as f64;
        let old_kind = rope.optional::<String>("type")?;
        match rope.optional("rope_type")?.or(old_kind).as_deref().unwrap_or("default") {
            "default" => rope.only("factor", &[json!(1)])?,
            "linear" => this.scale_linearly(rope.positive("factor")?),
            "llama3" => this.scale_as_llama3(&mut rope, original)?,
            "yarn" => this.scale_as_yarn(&mut rope, original, theta)?,
            other => {
                let supported = "default, linear, llama3, yarn";
                return Err(rope.unsupported("rope_type", &json!(other), supported));
            }
        }
        rope.refuse_unread()?;
        Ok(this)
    }

    fn scale_linearly(&mut self, factor: f64) {
        self.frequencies.iter_mut().for_each(|frequency| *frequency /= factor as f32);
        self.extend_to(self.max_positions as f64 * factor);
    }

    fn scale_as_llama3(&mut self, rope: &mut Fields, original: f64) -> Result<()> {
        let factor = rope.positive("factor")?;
        let (low, high) = (rope.positive("low_freq_factor")?, rope.positive("high_freq_factor")?);
        if high < low {
            return Err(rope.invalid("high_freq_factor", "is below `low_freq_factor`"));
        }
        self.interpolate(factor, |_, frequency| {
            let turns = original * frequency / TAU;
            (high - turns) / (high - low)
        });
        Ok(())
    }

    fn scale_as_yarn(&mut self, rope: &mut Fields, original: f64, theta: f64) -> Result<()> {
        let factor = rope.optional_positive("factor")?;
        let factor = factor.unwrap_or(self.max_positions as f64 / original);
        let magnitude = |weight: f64| 1.0 + 0.1 * weight * factor.max(1.0).ln();
        let derived = match (rope.or("mscale", 0.0)?, rope.or("mscale_all_dim", 0.0)?) {
            (0.0, _) | (_, 0.0) => magnitude(1.0),
            (rotated, all) => magnitude(rotated) / magnitude(all),
        };
        self.magnitude = rope.optional_positive("attention_factor")?.unwrap_or(derived) as f32;

        let pairs = self.frequencies.len() as f64;
        let pair_turning = |turns: f64| pairs * (original / (turns * TAU)).ln() / theta.ln();
        let mut low = pair_turning(rope.optional_positive("beta_fast")?.unwrap_or(32.0));
        let mut high = pair_turning(rope.optional_positive("beta_slow")?.unwrap_or(1.0));
        if rope.or("truncate", true)? {
            (low, high) = (low.floor(), high.ceil());
        }
        (low, high) = (low.max(0.0), high.min(2.0 * pairs - 1.0));
        let span = if low == high { 0.001 } else { high - low };
        self.interpolate(factor, |pair, _| (pair as f64 - low) / span);
        self.extend_to(original * factor);
        rope.ignore(&["finetuned"]);
        Ok(())
    }

    /// Moves each frequency towards `frequency / factor`, by the share that `slowed` gives it.
    fn interpolate(&mut self, factor: f64, slowed: impl Fn(usize, f64) -> f64) {
        for (pair, frequency) in self.frequencies.iter_mut().enumerate() {
            let slowed = slowed(pair, f64::from(*frequency)).clamp(0.0, 1.0) as f32;
            *frequency = slowed * *frequency / factor as f32 + (1.0 - slowed) * *frequency;
        }
    }

    fn extend_to(&mut self, positions: f64) {
        self.max_positions = self.max_positions.max(positions as usize);
    }
}

fn rotated_dimensions(
    config: &mut Fields,
    rope: &mut Fields,
    head_dim: usize,
    partial: Option<f64>,
) -> Result<usize> {
    let name = "partial_rotary_factor";
    let Some(default) = partial else {
        config.only(name, &[json!(1)])?;
        rope.only(name, &[json!(1)])?;
        return match head_dim % 2 {
            0 => Ok(head_dim),
            _ => Err(config.invalid("head_dim", "must be even")),
        };
    };
    // Text has the same position on every axis, so the multimodal sections rotate alike.
    rope.ignore(&["mrope_section", "mrope_interleaved"]);
    let share = rope.optional_positive(name)?.or(config.optional_positive(name)?);
    match (head_dim as f64 * share.unwrap_or(default)) as usize {
        dim if (2..=head_dim).contains(&dim) && dim % 2 == 0 => Ok(dim),
        _ => Err(config.invalid(name, "must select an even number of a head's dimensions")),
    }
}
