//! Explains an attention profile.

pub(crate) mod charts;
mod findings;
mod further;
pub(crate) mod metrics;
mod tables;

use std::collections::BTreeMap;

use kvferry_results::profile::{AttentionProfile, Scope};
use serde_json::json;

use crate::analysis::{Analysis, JsonObject, joined};
use crate::render::csv::Figures;
use crate::view::units::{bytes, count, counted, seconds, share};
use crate::view::{Headline, Section};
use metrics::mean;

pub(crate) struct ProfileAnalysis<'a>(pub &'a AttentionProfile);

impl ProfileAnalysis<'_> {
    fn facts(&self) -> Vec<String> {
        let profile = self.0;
        let mut facts = vec![
            counted(profile.ctx, "token"),
            profile.corpus.clone(),
            format!(
                "{} with a KV cache, {} query and {} KV heads",
                counted(profile.by_layer.len(), "layer"),
                count(profile.n_qheads),
                count(profile.n_kvheads),
            ),
            profile.machine.clone(),
        ];
        if profile.prefill_s.is_finite() && profile.peak_reserved_mib.is_finite() {
            let peak = bytes(profile.peak_reserved_mib * f64::from(1 << 20));
            facts.push(format!("prefill {}, peak memory {peak}", seconds(profile.prefill_s)));
        }
        facts.retain(|fact| !fact.is_empty());
        facts
    }

    fn headlines(&self) -> Vec<Headline> {
        let overall = |label, metric, detail: &str| Headline {
            label,
            value: share(mean(&self.0.overall, metric)),
            detail: detail.into(),
        };
        let pages = self.0.pages.as_ref().and_then(|pages| {
            Some(Headline {
                label: "Pages for 99% of the mass",
                value: share(mean(pages.needed.get(&Scope::KvHeadAllQueries)?, "pages99")),
                detail: format!("a KV head, {} queries", pages.last_queries),
            })
        });
        vec![
            overall("Keys for 90% of the mass", "f90", "a query head, one query"),
            overall("Keys for 99% of the mass", "f99", "a query head, one query"),
            pages.unwrap_or_else(|| {
                overall("Mass on the last 64 keys", "last64_local_mass", "local attention")
            }),
            overall("Mass on the first 4 keys", "first4_sink_mass", "the attention sink"),
        ]
    }
}

impl Analysis for ProfileAnalysis<'_> {
    fn section(&self) -> Section {
        Section {
            kind: "Attention profile",
            subject: self.0.model.clone(),
            facts: self.facts(),
            headlines: self.headlines(),
            findings: findings::of(self.0),
            charts: charts::all(self.0).into_iter().chain(further::chart(self.0)).collect(),
            tables: tables::all(self.0).into_iter().chain(further::tables(self.0)).collect(),
            ..Section::default()
        }
    }

    fn json(&self) -> JsonObject<'_> {
        Box::new(joined(self.0, json!({ "kind": "profile", "findings": findings::of(self.0) })))
    }

    fn figures(&self, out: &mut Figures) {
        let profile = self.0;
        let run = json!({
            "model": profile.model,
            "ctx": profile.ctx,
            "prefill_s": profile.prefill_s,
            "peak_alloc_MiB": profile.peak_alloc_mib,
            "peak_reserved_MiB": profile.peak_reserved_mib,
        });
        out.add("", "run", "", run);
        out.add("", "overall", "", &profile.overall);
        out.add("", "entropy_bits", "", profile.entropy_bits);
        out.add("", "overall_mean_ci95", "", &profile.overall_mean_ci95);
        profile.by_layer.iter().for_each(|(layer, table)| out.add("", "by_layer", layer, table));
        for (third, table) in &profile.by_pos_tercile {
            out.add("", "by_pos_tercile", third, table);
        }
        for head in &profile.by_head {
            out.add("", "by_head", format_args!("{}/{}", head.layer, head.qhead), head);
        }
        profile.by_text.iter().for_each(|text| out.add("", "by_text", &text.name, &text.mean));
        if let Some(scaling) = &profile.scaling {
            scaling.by_length.iter().for_each(|it| out.add("", "by_length", it.ctx, &it.overall));
            out.add("", "exponent", "", &scaling.exponent);
        }
        out.add("", "generated", "", &profile.generated);
        let Some(pages) = &profile.pages else { return };
        out.add("", "pages_needed", "", &pages.needed);
        for (layer, scopes) in &pages.pages99_by_layer {
            out.add("", "pages99_by_layer", layer, scopes);
        }
        for (index, kept) in pages.curves.pages_kept.iter().enumerate() {
            let masses =
                pages.curves.mass_kept.iter().map(|(scope, curve)| (scope, curve.get(index)));
            out.add("", "mass_kept", kept, masses.collect::<BTreeMap<_, _>>());
        }
    }
}
