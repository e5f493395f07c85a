//! Chooses one option.

use kvferry_results::plan::{NO_TRANSFER, Recommendation, TrafficOption, WithoutTransfer};

/// Without a budget, a busier link is not advised: its tail grows by half with 5% more traffic.
const HIGHEST_ADVISED_LOAD: f64 = 0.85;

/// The option that loses least among those that will do; of equals, the first, which is the
/// simplest. No transfer, if that gives the first token sooner than they do. If none will do, the
/// one that needs the smallest link and loses nothing, or else the least. `options` come with the
/// rank of their loss.
pub(super) fn recommend(
    options: &[(usize, TrafficOption)],
    without: &WithoutTransfer,
    link_gbit: f64,
) -> Option<Recommendation> {
    let advise = |it: &TrafficOption, link_gbit| Recommendation {
        codec: it.codec.clone(),
        streamed: it.streamed,
        link_gbit,
    };
    let is_beaten = |it: &TrafficOption| {
        without.ttft_p99_s.is_some_and(|own| it.ttft_p99_s.is_none_or(|theirs| own < theirs))
    };
    let will_do = |it: &TrafficOption| it.meets_budget.unwrap_or(it.load <= HIGHEST_ADVISED_LOAD);
    let best = options.iter().filter(|it| will_do(&it.1)).min_by_key(|it| (it.0, is_beaten(&it.1)));
    let mut exact = options.iter().filter(|it| it.0 == 0);
    if best.map_or_else(|| exact.all(|it| is_beaten(&it.1)), |it| is_beaten(&it.1)) {
        return Some(Recommendation {
            codec: NO_TRANSFER.into(),
            streamed: false,
            link_gbit: None,
        });
    }
    if let Some((_, best)) = best {
        return Some(advise(best, None));
    }
    let needed = |it: &TrafficOption| match it.meets_budget {
        Some(_) => it.smallest_link_gbit,
        None => (it.codec_load.highest() <= HIGHEST_ADVISED_LOAD)
            .then(|| link_gbit * it.link_load.highest() / HIGHEST_ADVISED_LOAD),
    };
    let possible = options.iter().filter_map(|(loss, it)| Some((*loss, needed(it)?, it)));
    let best = possible.min_by(|a, b| a.0.cmp(&b.0).then(a.1.total_cmp(&b.1)));
    best.map(|(_, link_gbit, it)| advise(it, Some(link_gbit)))
}
