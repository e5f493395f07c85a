//! A profile in plain sentences: how concentrated attention is, where, and what that allows.
//!
//! A rule whose figures the file lacks says nothing.

use kvferry_results::profile::{AttentionProfile, HeadClass, Scope};

use super::further;
use super::metrics::{mass_by_place, mean};
use crate::view::Finding;
use crate::view::units::{count, counted, share};

/// The words for a mean `f99` below each bound. What matters to a transfer is the whole tail, so
/// the verdict follows 99% of the mass and not 90%.
const VERDICTS: [(f64, &str); 3] =
    [(0.1, "highly concentrated"), (0.3, "fairly concentrated"), (0.7, "only mildly concentrated")];

/// A KV head that needs at least this share of its pages leaves little to skip.
const LITTLE_TO_SKIP: f64 = 0.75;

pub(super) fn of(profile: &AttentionProfile) -> Vec<Finding> {
    let rules = [
        concentration,
        place,
        layers,
        extreme_heads,
        heads,
        texts,
        further::scaling_finding,
        further::generated_finding,
        allowance,
    ];
    rules.iter().filter_map(|rule| rule(profile)).collect()
}

fn known<const N: usize>(figures: [f64; N]) -> Option<[f64; N]> {
    figures.iter().all(|figure| figure.is_finite()).then_some(figures)
}

fn concentration(profile: &AttentionProfile) -> Option<Finding> {
    let [f90, f99] = known(["f90", "f99"].map(|metric| mean(&profile.overall, metric)))?;
    let verdict =
        VERDICTS.iter().find(|(bound, _)| f99 < *bound).map_or("diffuse", |found| found.1);
    let text = format!(
        "Attention is {verdict}: on average a head needs {} of the keys for 90% of its mass, and \
         {} for 99%.",
        share(f90),
        share(f99)
    );
    Some(Finding::new("concentration", text))
}

fn place(profile: &AttentionProfile) -> Option<Finding> {
    let [sink, local, distant] = known(mass_by_place(&profile.overall))?.map(share);
    let mut text = format!(
        "The first 4 keys take {sink} of the mass, the last 64 take {local}, and {distant} lies \
         between them."
    );
    let f90 =
        |third| profile.by_pos_tercile.get(third).map_or(f64::NAN, |table| mean(table, "f90"));
    if let Some([early, late]) = known([f90("early"), f90("late")]).map(|pair| pair.map(share)) {
        text += &format!(
            " For 90% of the mass, early queries need {early} of their keys and late ones {late}."
        );
    }
    Some(Finding::new("position", text))
}

fn layers(profile: &AttentionProfile) -> Option<Finding> {
    let layers = profile.by_layer.iter().map(|(layer, table)| (layer, mean(table, "f90")));
    let layers = layers.filter(|(_, f90)| f90.is_finite());
    let sharpest = layers.clone().min_by(|a, b| a.1.total_cmp(&b.1))?;
    let broadest = layers.max_by(|a, b| a.1.total_cmp(&b.1)).filter(|found| *found != sharpest)?;
    let text = format!(
        "Layer {} is the most concentrated, needing {} of the keys for 90% of the mass; layer {} \
         is the least, needing {}.",
        sharpest.0,
        share(sharpest.1),
        broadest.0,
        share(broadest.1)
    );
    Some(Finding::new("layers", text))
}

fn extreme_heads(profile: &AttentionProfile) -> Option<Finding> {
    let heads = || profile.by_head.iter().filter(|head| head.f90.is_finite());
    let sharpest = heads().min_by(|a, b| a.f90.total_cmp(&b.f90))?;
    let broadest = heads().max_by(|a, b| a.f90.total_cmp(&b.f90)).filter(|it| *it != sharpest)?;
    let text = format!(
        "The most concentrated head is head {} of layer {}, needing {} of the keys for 90% of the \
         mass; the least is head {} of layer {}, needing {}.",
        sharpest.qhead,
        sharpest.layer,
        share(sharpest.f90),
        broadest.qhead,
        broadest.layer,
        share(broadest.f90),
    );
    Some(Finding::new("extreme_heads", text))
}

fn heads(profile: &AttentionProfile) -> Option<Finding> {
    let heads = Some(&profile.by_head).filter(|heads| !heads.is_empty())?;
    let of_class = |class| count(heads.iter().filter(|head| head.class == class).count());
    let text = format!(
        "Of {}: {} sink (resting on the first keys), {} local (on the latest) and {} retrieval \
         (reading from anywhere in the prompt).",
        counted(heads.len(), "head"),
        of_class(HeadClass::Sink),
        of_class(HeadClass::Local),
        of_class(HeadClass::Retrieval),
    );
    Some(Finding::new("heads", text))
}

fn texts(profile: &AttentionProfile) -> Option<Finding> {
    let interval = profile.overall_mean_ci95.get("f90")?;
    let [low, high] = known([interval.low, interval.high])?.map(|end| share(end.clamp(0.0, 1.0)));
    let text = format!(
        "Over {}, the mean share of keys for 90% of the mass lies between {low} and {high}, with \
         95% confidence.",
        counted(profile.by_text.len(), "text")
    );
    Some(Finding::new("texts", text))
}

fn allowance(profile: &AttentionProfile) -> Option<Finding> {
    let measured = profile.pages.as_ref().and_then(|pages| {
        let [needed] = known([mean(pages.needed.get(&Scope::KvHeadAllQueries)?, "pages99")])?;
        Some((pages, needed))
    });
    let text = if let Some((pages, needed)) = measured {
        let advice = if needed >= LITTLE_TO_SKIP {
            "Dropping pages saves little; send fewer bits instead."
        } else {
            "Later queries may need others, so measure the output before dropping any."
        };
        format!(
            "Keeping 99% of the mass for the last {} queries takes {} of a KV head's {}-token \
             pages, so a transfer could skip {}. {advice}",
            pages.last_queries,
            share(needed),
            pages.page_tokens,
            share(1.0 - needed),
        )
    } else {
        let [f99] = known([mean(&profile.overall, "f99")])?;
        let sharing = match profile.gqa_ratio {
            0 | 1 => String::new(),
            heads => format!("{heads} query heads share each KV head, "),
        };
        format!(
            "A transfer that keeps 99% of the mass could skip at most {} of the keys, and in \
             practice fewer: {sharing}keys travel in pages, and each query needs different ones. \
             Sending fewer bits is safer than dropping keys.",
            share(1.0 - f99)
        )
    };
    Some(Finding::new("what_to_skip", text))
}
