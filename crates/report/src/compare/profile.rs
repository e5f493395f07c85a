//! Two profiles: their `overall` means, and their plots side by side.

use kvferry_results::profile::{AttentionProfile, Scope};

use super::{Change, Pairing};
use crate::profile::charts::{CURVE_TITLE, KEYS_NEEDED, curve_plot, curve_points, head_map};
use crate::profile::metrics::{SHOWN, cell, mean};
use crate::view::units::count;
use crate::view::{Axis, Chart, Mark, Plot, Trace, Unit};

type Both<'a> = [&'a AttentionProfile; 2];

pub(super) fn pair(names: [&str; 2], both: Both) -> Pairing {
    let changes = SHOWN.iter().filter_map(|&(metric, meaning)| {
        let means = both.map(|profile| mean(&profile.overall, metric));
        let (name, show) = (format!("{metric}, the {meaning}"), |value| cell(metric, value));
        means[0].is_finite().then(|| Change::new(["", metric], "overall_mean", name, means, show))
    });
    let by_depth = |(metric, name): (&str, &str)| {
        let caption = "Each layer's mean, placed by its share of the model's depth.";
        Chart::new(&format!("Keys for {name}"), caption, by_depth(names, both, metric))
    };
    let mut charts = Vec::from(KEYS_NEEDED.map(by_depth));
    if let [Some(old), Some(new)] = [0, 1].map(|side| head_map(both[side], names[side])) {
        charts.extend([old, new].map(|map| Chart { file: Some(map.title.clone()), ..map }));
    }
    charts.extend(curves(names, both));
    Pairing {
        kind: "profile",
        title: "Profile comparison",
        noun: "metric",
        caption: "Means over all rows. A change is relative to the baseline.",
        either_way: true,
        changes: changes.collect(),
        caveats: caveats(both),
        charts,
    }
}

fn caveats([old, new]: Both) -> Vec<String> {
    let mut caveats = Vec::new();
    if old.model != new.model {
        caveats.push(format!("The models differ: {} against {}.", new.model, old.model));
    }
    let hashes = old.token_ids_sha256_u32le.as_ref().zip(new.token_ids_sha256_u32le.as_ref());
    if old.ctx != new.ctx {
        caveats.push(format!(
            "The lengths differ, {} tokens against {}, and every metric depends on length.",
            count(new.ctx),
            count(old.ctx)
        ));
    } else if hashes.is_some_and(|(old, new)| old != new) {
        caveats.push("The token ids differ, so the texts or the tokenizers do.".into());
    }
    caveats
}

fn by_depth(names: [&str; 2], both: Both, metric: &str) -> Plot {
    let traces = [0, 1].map(|side| {
        let layers = &both[side].by_layer;
        let last = layers.keys().last().map_or(1.0, |&layer| layer.max(1) as f64);
        let points =
            layers.iter().map(|(&layer, table)| [layer as f64 / last, mean(table, metric)]);
        Trace::new(names[side], Mark::Line, side, points)
    });
    let (x, y) = (Axis::linear("depth", Unit::Share), Axis::linear("share of keys", Unit::Share));
    Plot::Traces { x, y, traces: traces.into() }
}

fn curves(names: [&str; 2], both: Both) -> Option<Chart> {
    let pages = [both[0].pages.as_ref()?, both[1].pages.as_ref()?];
    let plots = Scope::ALL.map(|scope| {
        let traces = [0, 1].map(|side| {
            let masses = pages[side].curves.mass_kept.get(&scope).map_or(&[][..], Vec::as_slice);
            Trace::new(names[side], Mark::Line, side, curve_points(pages[side], masses))
        });
        (scope.label().to_owned(), curve_plot(traces.into()))
    });
    Some(Chart {
        wide: true,
        ..Chart::switched(CURVE_TITLE, "The heaviest pages first.", plots.into())
    })
}
