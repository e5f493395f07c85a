//! The type in which a checkpoint asks for its keys and values to be stored.

use std::fmt;
use std::str::FromStr;

use serde_json::Value;

use crate::Result;
use crate::config::Fields;

/// How keys and values are stored.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum CacheDtype {
    /// As the checkpoint asks, and in bf16 if it does not.
    #[default]
    Auto,
    /// Two bytes a number.
    Bf16,
    /// One byte a number, in E4M3. A sparse model's latent also has scales, and its RoPE part in bf16.
    Fp8,
    /// One byte a number, in E5M2.
    Fp8E5m2,
    /// E4M3 with nothing added to a sparse model's latent, as vLLM keeps it for FlashInfer on a B200.
    Fp8Plain,
}

impl FromStr for CacheDtype {
    type Err = &'static str;

    fn from_str(name: &str) -> std::result::Result<Self, Self::Err> {
        match name.to_lowercase().as_str() {
            "auto" => Ok(Self::Auto),
            "bf16" | "bfloat16" => Ok(Self::Bf16),
            "fp8" | "fp8_e4m3" | "fp8_ds_mla" => Ok(Self::Fp8),
            "fp8_e5m2" => Ok(Self::Fp8E5m2),
            "fp8_plain" => Ok(Self::Fp8Plain),
            _ => Err("expected auto, bf16, fp8, fp8_e5m2 or fp8_plain"),
        }
    }
}

impl fmt::Display for CacheDtype {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(match self {
            Self::Auto => "auto",
            Self::Bf16 => "bf16",
            Self::Fp8 => "fp8",
            Self::Fp8E5m2 => "fp8_e5m2",
            Self::Fp8Plain => "fp8_plain",
        })
    }
}

impl CacheDtype {
    pub(super) fn bytes(self) -> f64 {
        if matches!(self, Self::Auto | Self::Bf16) { 2.0 } else { 1.0 }
    }

    /// Where the GPU decides how vLLM keeps a sparse model's latent, if this type became `stored`.
    pub(super) fn other_layout(self, stored: Self, text: &Fields) -> Option<&'static str> {
        let is_sparse = text.contains("index_topk") && text.contains("kv_lora_rank");
        let is_glm = text.get("model_type").as_str().is_some_and(|it| it.starts_with("glm"));
        is_sparse.then_some(())?;
        match (self, stored) {
            (Self::Auto, Self::Bf16) if is_glm => Some(
                "On a B200 or B300, vLLM keeps this model's cache in fp8 unless told otherwise, at \
                 about half the size. For those, give --cache-dtype fp8_plain.",
            ),
            (_, Self::Fp8) => Some(
                "On a B200 or B300, vLLM by default keeps this fp8 latent without scales. For \
                 those, give --cache-dtype fp8_plain.",
            ),
            _ => None,
        }
    }

    pub(super) fn resolve(self, text: &mut Fields, outer: Option<&mut Fields>) -> Result<Self> {
        text.ignore(&["compression_config"]);
        if self != Self::Auto {
            return Ok(self);
        }
        // vLLM keeps DeepSeek-V4's cache in fp8 whatever the weights are.
        if text.contains("compress_ratios") || text.contains("compress_rates") {
            return Ok(Self::Fp8);
        }
        for fields in outer.into_iter().chain([text]) {
            for name in ["quantization_config", "compression_config"] {
                let Some(mut scheme) = fields.object(name)? else { continue };
                let mut inner = scheme.object("quantization")?;
                for scheme in inner.iter_mut().chain([&mut scheme]) {
                    if asks_for_fp8(scheme)? {
                        return Ok(Self::Fp8);
                    }
                }
            }
        }
        Ok(Self::Bf16)
    }
}

fn asks_for_fp8(scheme: &mut Fields) -> Result<bool> {
    for name in ["kv_cache_scheme", "kv_cache_quant_algo"] {
        let Some(value) = scheme.optional::<Value>(name)? else { continue };
        return match value.as_str().map(str::to_lowercase).as_deref() {
            Some("fp8") => Ok(true),
            Some("none") => Ok(false),
            None if value["num_bits"] == 8 && value["type"] == "float" => Ok(true),
            _ => Err(scheme.unsupported(name, &value, "fp8; or choose with --cache-dtype")),
        };
    }
    Ok(false)
}
