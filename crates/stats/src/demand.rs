//! The keys and pages that a row, or a group of rows, needs.

use serde::{Deserialize, Serialize};

use crate::row::{NotFinite, Row};
use crate::select::{self, Cut, Goal};
use crate::sum;
use crate::{Analyzer, MASS_GOALS};

/// Tokens in a page of the cache: vLLM's default block size.
pub const PAGE_TOKENS: usize = 16;

/// The names of [`Concentration::needed`].
pub const NEEDED: [&str; 4] = ["keys90", "keys99", "pages90", "pages99"];

/// The shares of pages at which [`Concentration::mass_kept`] is taken.
pub const PAGES_KEPT: [f64; 17] =
    [0.0, 0.01, 0.02, 0.03, 0.05, 0.075, 0.1, 0.15, 0.2, 0.25, 0.3, 0.4, 0.5, 0.6, 0.75, 0.9, 1.0];

/// What some rows ask of the cache. The default is the demand of no row.
#[derive(Clone, Debug, Default)]
pub struct Demand {
    /// For each key, bit 0 if a row needs it for 90% of its mass, and bit 1 for 99%.
    keys: Vec<u8>,
    /// The same for each page, with pages ranked by their own mass.
    pages: Vec<u8>,
    /// The sum of the rows' masses on each page.
    page_mass: Vec<f32>,
}

/// How much of the cache a [`Demand`] covers.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Concentration {
    /// The shares that [`NEEDED`] names, out of the keys and pages up to the latest query.
    pub needed: [f64; NEEDED.len()],
    /// The mean mass of the rows on their heaviest pages, for each of [`PAGES_KEPT`]. A share
    /// that ends inside a page takes that part of its mass.
    pub mass_kept: [f64; PAGES_KEPT.len()],
}

impl Demand {
    /// Adds the rows of `other`.
    pub fn merge(&mut self, other: &Self) {
        combine(&mut self.keys, &other.keys, |a, b| a | b);
        combine(&mut self.pages, &other.pages, |a, b| a | b);
        combine(&mut self.page_mass, &other.page_mass, |a, b| a + b);
    }

    fn concentration(&self, ranked_pages: &[f32]) -> Concentration {
        let ([keys90, keys99], [pages90, pages99]) = (shares(&self.keys), shares(&self.pages));
        let total = sum::total(ranked_pages);
        let (mut taken, mut mass) = (0, 0.0);
        let mass_kept = PAGES_KEPT.map(|share| {
            let pages = share * ranked_pages.len() as f64;
            let whole = pages as usize;
            mass += ranked_pages[taken..whole].iter().copied().map(f64::from).sum::<f64>();
            taken = whole;
            let next = ranked_pages.get(whole).copied().map_or(0.0, f64::from);
            ((mass + (pages - whole as f64) * next) / total).min(1.0)
        });
        Concentration { needed: [keys90, keys99, pages90, pages99], mass_kept }
    }
}

impl Analyzer {
    /// Replaces `demand` with that of one row, and returns its concentration.
    pub fn demand(
        &mut self,
        row: Row<'_>,
        demand: &mut Demand,
    ) -> Result<Concentration, NotFinite> {
        let (_, total) = self.exponentiate(row.scores)?;
        let goals = MASS_GOALS.map(|goal| Goal::Mass(goal * total));
        let cuts = self.selector.select(&self.weights, goals);
        mark(&mut demand.keys, row.first_key, &self.weights, cuts);

        page_masses(&mut demand.page_mass, row.first_key, &self.weights, total);
        self.rank_pages(demand);
        let total = sum::total(&self.ranked_pages);
        let cuts = MASS_GOALS
            .map(|goal| Cut::default().extend_to(Goal::Mass(goal * total), &self.ranked_pages));
        mark(&mut demand.pages, 0, &demand.page_mass, cuts);
        Ok(demand.concentration(&self.ranked_pages))
    }

    /// The concentration of a merged demand, which holds at least one row.
    pub fn concentration(&mut self, demand: &Demand) -> Concentration {
        self.rank_pages(demand);
        demand.concentration(&self.ranked_pages)
    }

    fn rank_pages(&mut self, demand: &Demand) {
        self.ranked_pages.clone_from(&demand.page_mass);
        select::rank(&mut self.ranked_pages);
    }
}

fn combine<T: Copy + Default>(into: &mut Vec<T>, from: &[T], join: impl Fn(T, T) -> T) {
    into.resize(into.len().max(from.len()), T::default());
    for (into, &from) in into.iter_mut().zip(from) {
        *into = join(*into, from);
    }
}

/// Sets bit `i` for the members of `cuts[i]`, after `hidden` unmarked entries.
fn mark(marks: &mut Vec<u8>, hidden: usize, weights: &[f32], cuts: [Cut; 2]) {
    let [low, high] = cuts.map(|cut| cut.lightest);
    marks.clear();
    marks.resize(hidden, 0);
    marks.extend(weights.iter().map(|&w| u8::from(w >= low) | u8::from(w >= high) << 1));
    // Of several weights equal to a cut's lightest, the latest stay.
    let marks = &mut marks[hidden..];
    for (bit, cut) in cuts.iter().enumerate() {
        let surplus = count(marks, bit) - cut.count;
        let ties = marks.iter_mut().zip(weights).filter(|(_, weight)| **weight == cut.lightest);
        ties.take(surplus).for_each(|(mark, _)| *mark &= !(1 << bit));
    }
}

fn count(marks: &[u8], bit: usize) -> usize {
    // Chunks short enough to count in bytes, which vectorises best.
    let in_chunk =
        |chunk: &[u8]| chunk.iter().map(|mark| mark >> bit & 1).fold(0, u8::wrapping_add);
    marks.chunks(224).map(|chunk| usize::from(in_chunk(chunk))).sum()
}

fn shares(marks: &[u8]) -> [f64; 2] {
    [0, 1].map(|bit| count(marks, bit) as f64 / marks.len() as f64)
}

/// The share of `total` on each page, counted from the prompt's first key.
fn page_masses(masses: &mut Vec<f32>, first_key: usize, weights: &[f32], total: f64) {
    let scale = total.recip() as f32;
    let to_boundary = first_key.next_multiple_of(PAGE_TOKENS) - first_key;
    let (head, aligned) = weights.split_at(to_boundary.min(weights.len()));
    let (pages, tail) = aligned.as_chunks::<PAGE_TOKENS>();
    let partial = |keys: &[f32]| (!keys.is_empty()).then(|| scale * keys.iter().sum::<f32>());
    masses.clear();
    masses.resize(first_key / PAGE_TOKENS, 0.0);
    masses.extend(partial(head));
    masses.extend(pages.iter().map(|page| {
        let add = |a: [f32; 4], b: &[f32; 4]| [a[0] + b[0], a[1] + b[1], a[2] + b[2], a[3] + b[3]];
        let lanes = page.as_chunks().0.iter().fold([0.0; 4], add);
        scale * lanes.iter().sum::<f32>()
    }));
    masses.extend(partial(tail));
}
