//! The plots of a profile.

use std::collections::BTreeSet;

use kvferry_results::profile::{AttentionProfile, HeadClass, HeadProfile, PageProfile};

use super::metrics::{mass_by_place, mean};
use crate::view::{Axis, Chart, Mark, Plot, Trace, Unit};

pub(crate) const CURVE_TITLE: &str = "Mass kept against pages kept";
/// The two metrics of how many keys a row needs, with their names in a legend.
pub(crate) const KEYS_NEEDED: [(&str, &str); 2] =
    [("f90", "90% of the mass"), ("f99", "99% of the mass")];

pub(super) fn all(profile: &AttentionProfile) -> Vec<Chart> {
    let mut charts = vec![keys_by_layer(profile), mass_by_layer(profile)];
    charts.extend(head_map(profile, "Every head").map(|map| Chart { wide: true, ..map }));
    if let Some(pages) = &profile.pages {
        charts.extend([curves(pages), pages_by_layer(pages)]);
    }
    if !profile.by_text.is_empty() {
        charts.push(Chart { wide: true, ..by_text(profile) });
    }
    charts
}

fn layer_axis(profile: &AttentionProfile) -> Axis {
    Axis::categories("layer", profile.by_layer.keys())
}

fn keys_by_layer(profile: &AttentionProfile) -> Chart {
    let mut traces = Vec::new();
    for (colour, (metric, name)) in KEYS_NEEDED.into_iter().enumerate() {
        let layers = profile.by_layer.values().enumerate();
        let summaries = layers.filter_map(|(x, table)| Some((x as f64, table.get(metric)?)));
        traces.push(Trace::new(
            name,
            Mark::Line,
            colour,
            summaries.clone().map(|(x, s)| [x, s.mean]),
        ));
        traces.push(Trace::new(
            name,
            Mark::Band,
            colour,
            summaries.map(|(x, s)| [x, s.p10, s.p90]),
        ));
    }
    Chart::new(
        "Keys needed, by layer",
        "The mean over heads and queries; shaded from the 10th to the 90th percentile.",
        Plot::Traces {
            x: layer_axis(profile),
            y: Axis::linear("share of keys", Unit::Share),
            traces,
        },
    )
}

fn mass_by_layer(profile: &AttentionProfile) -> Chart {
    let places = [("first 4 keys", 1), ("last 64 keys", 2), ("in between", 0)];
    let traces = places.into_iter().enumerate().map(|(place, (name, colour))| {
        let layers = profile.by_layer.values().enumerate();
        Trace::new(
            name,
            Mark::Bars,
            colour,
            layers.map(|(x, table)| [x as f64, mass_by_place(table)[place]]),
        )
    });
    let y = Axis::linear("share of mass", Unit::Share);
    Chart::new(
        "Where the mass lies",
        "The mean over heads and queries.",
        Plot::Traces { x: layer_axis(profile), y, traces: traces.collect() },
    )
}

/// The layer-by-head map, if the profile has results for single heads.
pub(crate) fn head_map(profile: &AttentionProfile, title: &str) -> Option<Chart> {
    let heads = Some(&profile.by_head).filter(|heads| !heads.is_empty())?;
    let distinct = |index: fn(&HeadProfile) -> usize| -> Vec<_> {
        heads.iter().map(index).collect::<BTreeSet<_>>().into_iter().collect()
    };
    let (layers, qheads) = (distinct(|head| head.layer), distinct(|head| head.qhead));
    let place = |all: &[usize], index| all.partition_point(|&other| other < index) as f64;
    let map = |name: &str, value: Axis, figure: fn(&HeadProfile) -> f64| {
        let cell = |head: &HeadProfile| {
            [place(&layers, head.layer), place(&qheads, head.qhead), figure(head)]
        };
        let (x, y) = (Axis::categories("layer", &layers), Axis::categories("query head", &qheads));
        (name.to_owned(), Plot::Map { x, y, value, cells: heads.iter().map(cell).collect() })
    };
    let share = |title| Axis::linear(title, Unit::Share);
    // In the order of the palette, so that each class has the colour of its place in the bars.
    const CLASSES: [HeadClass; 3] = [HeadClass::Retrieval, HeadClass::Sink, HeadClass::Local];
    let class = |head: &HeadProfile| {
        CLASSES.iter().take_while(|&&class| class != head.class).count() as f64
    };
    let plots = vec![
        map("keys for 99%", share("keys for 99% of the mass"), |head| head.f99),
        map("keys for 90%", share("keys for 90% of the mass"), |head| head.f90),
        map("class", Axis::categories("class", CLASSES.map(HeadClass::name)), class),
        map("first 4", share("mass of the first 4 keys"), |head| head.first4_sink_mass),
        map("last 64", share("mass of the last 64 keys"), |head| head.last64_local_mass),
        map("entropy", Axis::linear("entropy in bits", Unit::Number), |head| head.entropy_bits),
    ];
    Some(Chart::switched(title, "One cell for each query head: the mean over its queries.", plots))
}

/// Mass kept against share of pages kept; each trace's points come from [`curve_points`].
pub(crate) fn curve_plot(traces: Vec<Trace>) -> Plot {
    let (x, y) = (Axis::log("pages kept", Unit::Share), Axis::linear("mass kept", Unit::Share));
    Plot::Traces { x, y, traces }
}

pub(crate) fn curve_points(pages: &PageProfile, masses: &[f64]) -> Vec<[f64; 2]> {
    pages.curves.pages_kept.iter().zip(masses).map(|(&kept, &mass)| [kept, mass]).collect()
}

fn curves(pages: &PageProfile) -> Chart {
    let traces = pages.curves.mass_kept.iter().map(|(&scope, masses)| {
        Trace::new(scope.label(), Mark::Line, scope as usize, curve_points(pages, masses))
    });
    let caption = "The heaviest pages first, with one choice for each group.";
    Chart::new(CURVE_TITLE, caption, curve_plot(traces.collect()))
}

fn pages_by_layer(pages: &PageProfile) -> Chart {
    let traces = pages.needed.keys().map(|&scope| {
        let layers = pages.pages99_by_layer.values().enumerate();
        let points = layers.filter_map(|(x, scopes)| Some([x as f64, *scopes.get(&scope)?]));
        Trace::new(scope.label(), Mark::Line, scope as usize, points)
    });
    let x = Axis::categories("layer", pages.pages99_by_layer.keys());
    Chart::new(
        "Pages needed, by layer",
        "For every head and query of the group to keep 99% of its mass.",
        Plot::Traces {
            x,
            y: Axis::linear("share of pages", Unit::Share),
            traces: traces.collect(),
        },
    )
}

fn by_text(profile: &AttentionProfile) -> Chart {
    let texts = || profile.by_text.iter().enumerate().map(|(x, text)| (x as f64, text));
    let mut traces = Vec::new();
    for (colour, (metric, name)) in KEYS_NEEDED.into_iter().enumerate() {
        let own = texts().filter_map(|(x, text)| Some([x, *text.mean.get(metric)?]));
        traces.push(Trace::new(name, Mark::Dots, colour, own));
        let pooled = mean(&profile.overall, metric);
        traces.push(Trace::new(
            format!("{name}, all texts"),
            Mark::Dashed,
            colour,
            texts().map(|(x, _)| [x, pooled]),
        ));
        if let Some(ci) = profile.overall_mean_ci95.get(metric) {
            let band = texts().map(|(x, _)| [x, ci.low.max(0.0), ci.high.min(1.0)]);
            traces.push(Trace::new(format!("{name}, all texts"), Mark::Band, colour, band));
        }
    }
    let x = Axis::categories("text", texts().map(|(_, text)| &text.name));
    Chart::new(
        "Keys needed, by text",
        "Each text's mean, and the mean of all with its 95% confidence interval.",
        Plot::Traces { x, y: Axis::linear("share of keys", Unit::Share), traces },
    )
}
