//! What two layouts have in common.

use std::{collections::HashSet, ops::Range, sync::Arc};

use super::{Geometry, Layout, Span};
use crate::{Error, Result};

/// The heads to move for each pair of a [`Route`]. An empty list means all that they share.
pub(crate) type Selection = Vec<Range<u32>>;

/// The regions that a source and a target share, for one direction of a link.
#[derive(Debug)]
pub(crate) struct Route {
    pub source: Arc<Layout>,
    pub target: Arc<Layout>,
    /// In the layouts' order, so both peers number them alike.
    pub pairs: Vec<Pair>,
}

#[derive(Debug)]
pub(crate) struct Pair {
    pub source: usize,
    pub target: usize,
    /// The heads that both hold; possibly none.
    pub heads: Range<u32>,
}

impl Route {
    /// The routes to and from a peer, or the first field in which its cache differs from ours.
    pub fn between(ours: &Arc<Layout>, theirs: &Arc<Layout>) -> Result<(Self, Self)> {
        check_compatible(ours, theirs)?;
        Ok((Self::new(ours, theirs), Self::new(theirs, ours)))
    }

    fn new(source: &Arc<Layout>, target: &Arc<Layout>) -> Self {
        let pair = |(index, to): (usize, &Geometry)| {
            let found = source.regions.binary_search_by(|r| r.key().cmp(&to.key())).ok()?;
            let from = &source.regions[found].heads;
            let heads = from.start.max(to.heads.start)..from.end.min(to.heads.end);
            Some(Pair { source: found, target: index, heads })
        };
        let pairs = target.regions.iter().enumerate().filter_map(pair).collect();
        Self { source: source.clone(), target: target.clone(), pairs }
    }
}

fn check_compatible(ours: &Layout, theirs: &Layout) -> Result<()> {
    for (field, a, b) in
        [("model", &ours.model, &theirs.model), ("dtype", &ours.dtype, &theirs.dtype)]
    {
        if a != b {
            return Err(Error::mismatch(field, lines_only_in(a, b), lines_only_in(b, a)));
        }
    }
    for layer in ours.regions.chunk_by(|a, b| a.layer == b.layer) {
        let number = layer[0].layer;
        let rest = &theirs.regions[theirs.regions.partition_point(|r| r.layer < number)..];
        let other = &rest[..rest.partition_point(|r| r.layer == number)];
        if other.is_empty() {
            continue; // The layer lives on another pipeline stage.
        }
        let names = |side: &[Geometry]| side.iter().map(|r| r.name.clone()).collect::<Vec<_>>();
        if names(layer) != names(other) {
            let field = format!("the regions of layer {number}");
            return Err(Error::mismatch(&field, names(layer).join(", "), names(other).join(", ")));
        }
        for (a, b) in layer.iter().zip(other) {
            let fields = [
                ("cell_bytes", a.cell_bytes, b.cell_bytes),
                ("total_heads", a.total_heads.into(), b.total_heads.into()),
                ("group", a.group.into(), b.group.into()),
            ];
            if let Some((field, here, there)) = fields.into_iter().find(|f| f.1 != f.2) {
                return Err(Error::mismatch(&format!("{field} of {a}"), here, there));
            }
            if a.content != b.content {
                let [here, there] = [a, b].map(|region| format!("{:?}", region.content));
                return Err(Error::mismatch(&format!("the content of {a}"), here, there));
            }
        }
    }
    Ok(())
}

/// Of a description in several lines, the first few that the other lacks.
fn lines_only_in(text: &str, other: &str) -> String {
    let shared: HashSet<_> = other.lines().collect();
    let own: Vec<_> = text.lines().filter(|line| !shared.contains(line)).take(8).collect();
    if own.is_empty() { "nothing more".into() } else { own.join(", ") }
}

/// Assigns each head that the target needs for `spans` to exactly one of the routes.
pub(crate) fn assign_heads(
    target: &Layout,
    routes: &[&Route],
    spans: &[Span],
) -> Result<Vec<Selection>> {
    let mut selections: Vec<Selection> = routes.iter().map(|r| vec![0..0; r.pairs.len()]).collect();
    for (index, region) in target.regions.iter().enumerate() {
        if spans.binary_search_by_key(&region.group, |span| span.group).is_err() {
            continue;
        }
        let mut head = region.heads.start;
        while head < region.heads.end {
            let holders = routes.iter().enumerate().filter_map(|(source, route)| {
                let pair = route.pairs.binary_search_by_key(&index, |pair| pair.target).ok()?;
                let heads = &route.pairs[pair].heads;
                heads.contains(&head).then_some((source, pair, heads.end))
            });
            let Some((source, pair, end)) = holders.max_by_key(|holder| holder.2) else {
                return Err(Error::Invalid(format!(
                    "no source holds head {head} of {region}; \
                     gather from all peers that hold a part of this cache"
                )));
            };
            selections[source][pair] = head..end;
            head = end;
        }
    }
    for (selection, route) in selections.iter_mut().zip(routes) {
        if selection.iter().eq(route.pairs.iter().map(|pair| &pair.heads)) {
            selection.clear();
        }
    }
    Ok(selections)
}
