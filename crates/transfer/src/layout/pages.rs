//! A request's page lists.

use std::{collections::BTreeMap, ops::Range, sync::Arc};

use borsh::{BorshDeserialize, BorshSerialize};

use super::Layout;
use crate::{Error, Result, error::require, sync::RwLock};

const MAX_PAGES: usize = 1 << 19;
pub(crate) const MAX_RUNS: usize = 1 << 16;

/// Pages that hold consecutive tokens of a request, in every region of one group.
///
/// An offer or a pull takes several of these: one for each group, and more to leave gaps. The two
/// sides are matched by token position, so their page sizes may differ.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Pages {
    /// Shared, so that a request is not copied before its size is checked.
    ids: Arc<[u32]>,
    group: u32,
    tokens: Option<Range<u32>>,
    written: u32,
}

impl Pages {
    /// The most pages that a request may have, in all its lists together.
    pub const MAX: usize = MAX_PAGES;

    /// Full pages of group 0, from the request's first token on.
    pub fn new(ids: impl IntoIterator<Item = u32>) -> Self {
        let ids = ids.into_iter().take(MAX_PAGES + 1).collect();
        Self { ids, group: 0, tokens: None, written: u32::MAX }
    }

    /// Applies the list to the regions of another group.
    pub fn group(mut self, group: u32) -> Self {
        self.group = group;
        self
    }

    /// Says which of the request's tokens these pages hold; the first page holds `tokens.start`.
    ///
    /// Start late to skip a cached prefix, and end early for a last page that is partly filled.
    pub fn tokens(mut self, tokens: Range<u32>) -> Self {
        self.tokens = Some(tokens);
        self
    }

    /// For pages that must move whole: the request has only this many tokens.
    ///
    /// A lossy codec then disregards what the last page's other slots hold. The calibrated codec
    /// takes this from the pull, and the others from the offer or from a stream's latest pages.
    pub fn written(mut self, tokens: u32) -> Self {
        self.written = tokens;
        self
    }
}

/// Consecutive tokens of one group.
#[derive(Debug, Clone, PartialEq, Eq, BorshSerialize, BorshDeserialize)]
pub(crate) struct Span {
    pub group: u32,
    pub tokens: Range<u32>,
}

impl Span {
    /// The positions, in the request, of the pages that these tokens touch.
    pub fn page_positions(&self, page_tokens: u32) -> Range<u32> {
        self.tokens.start / page_tokens..self.tokens.end.div_ceil(page_tokens)
    }

    /// Whether the spans are few enough, not empty, sorted and disjoint.
    pub fn well_formed(spans: &[Span]) -> bool {
        spans.len() <= MAX_RUNS
            && spans.iter().all(|span| !span.tokens.is_empty())
            && spans.is_sorted_by(|a, b| (a.group, a.tokens.end) <= (b.group, b.tokens.start))
    }
}

/// A span and the pages that hold it.
#[derive(Debug, Clone, PartialEq, Eq, BorshSerialize, BorshDeserialize)]
pub(crate) struct PageRun {
    pub span: Span,
    pub ids: Vec<u32>,
}

/// By group: where some tokens end. A group that is absent has none.
pub(crate) type TokenEnds = BTreeMap<u32, u32>;

/// A stream's pages grow while other threads look them up.
pub(crate) type SharedPages = Arc<RwLock<PageMap>>;

/// Page lists that were checked against a layout: every address they give lies in its region.
#[derive(Debug, PartialEq, Eq)]
pub(crate) struct PageMap {
    runs: Vec<PageRun>,
    page_count: usize,
    /// See [`Pages::written`].
    pub written: u32,
}

impl Default for PageMap {
    fn default() -> Self {
        Self { runs: Vec::new(), page_count: 0, written: u32::MAX }
    }
}

fn page_tokens(layout: &Layout, group: u32) -> u32 {
    layout.group(group).map_or(1, |group| group.page_tokens)
}

fn check_size(runs: usize, pages: usize) -> Result<()> {
    require!(
        runs <= MAX_RUNS && pages <= MAX_PAGES,
        "a request has at most {MAX_PAGES} pages, in at most {MAX_RUNS} lists"
    );
    Ok(())
}

impl PageMap {
    pub fn new(layout: &Layout, lists: impl IntoIterator<Item = Pages>) -> Result<Self> {
        let mut written = u32::MAX;
        let run = |Pages { ids, group, tokens, written: end }| {
            written = written.min(end);
            let tokens =
                tokens.unwrap_or(0..(ids.len() as u32).saturating_mul(page_tokens(layout, group)));
            PageRun { span: Span { group, tokens }, ids: ids.to_vec() }
        };
        let lists = Vec::from_iter(lists.into_iter().take(MAX_RUNS + 1));
        check_size(lists.len(), lists.iter().map(|pages| pages.ids.len()).sum())?;
        let runs = lists.into_iter().map(run);
        let runs = runs.filter(|run| !(run.ids.is_empty() && run.span.tokens.is_empty()));
        let map = Self::from_runs(layout, runs.collect())?;
        Ok(Self { written, ..map })
    }

    pub fn from_runs(layout: &Layout, mut runs: Vec<PageRun>) -> Result<Self> {
        let page_count = runs.iter().map(|run| run.ids.len()).sum();
        check_size(runs.len(), page_count)?;
        for PageRun { span, ids } in &runs {
            let group = layout.group(span.group).ok_or_else(|| {
                Error::Invalid(format!("the layout has no region in group {}", span.group))
            })?;
            let needed = span.page_positions(group.page_tokens).len();
            require!(
                ids.len() == needed,
                "tokens {:?} lie in {needed} pages of {} tokens, but {} are listed",
                span.tokens,
                group.page_tokens,
                ids.len()
            );
            let last = ids.iter().copied().max().unwrap_or(0);
            require!(last < group.pages, "page {last} is beyond the region's {}", group.pages);
        }
        runs.sort_by_key(|run| (run.span.group, run.span.tokens.start));
        let map = Self { runs, page_count, written: u32::MAX };
        require!(
            Span::well_formed(&map.spans()),
            "page lists of one group overlap or are empty; give each its own range of tokens"
        );
        Ok(map)
    }

    pub fn shared(self) -> SharedPages {
        Arc::new(RwLock::new(self))
    }

    /// Adds later tokens of the same request. On an error nothing has changed.
    pub fn append(&mut self, layout: &Layout, more: Self) -> Result<()> {
        check_size(self.runs.len() + more.runs.len(), self.page_count + more.page_count)?;
        let ends = self.ends();
        for Span { group, tokens } in more.runs.iter().map(|run| &run.span) {
            let end = ends.get(group).copied().unwrap_or(0);
            require!(
                end <= tokens.start,
                "the stream has group {group} up to token {end}, and these pages start at token {}; \
                 give each addition its own range of tokens",
                tokens.start
            );
        }
        self.written = if more.runs.is_empty() { self.written } else { more.written };
        self.page_count += more.page_count;
        for run in more.runs {
            let Span { group, tokens } = &run.span;
            let after = self.runs.partition_point(|it| it.span.group <= *group);
            let in_page = !tokens.start.is_multiple_of(page_tokens(layout, *group));
            let continued = self.runs[..after].last_mut().filter(|last| {
                (last.span.group, last.span.tokens.end) == (*group, tokens.start)
                    && (!in_page || last.ids.last() == run.ids.first())
            });
            match continued {
                Some(last) => {
                    last.ids.extend(&run.ids[usize::from(in_page)..]);
                    last.span.tokens.end = tokens.end;
                    self.page_count -= usize::from(in_page);
                }
                None => self.runs.insert(after, run),
            }
        }
        Ok(())
    }

    pub fn ends(&self) -> TokenEnds {
        let (mut ends, mut runs) = (TokenEnds::new(), &self.runs[..]);
        while let Some(PageRun { span, .. }) = runs.last() {
            ends.insert(span.group, span.tokens.end);
            runs = &runs[..runs.partition_point(|run| run.span.group < span.group)];
        }
        ends
    }

    /// For each group of these sorted spans, the pages from its first token to its last.
    pub fn around(&self, layout: &Layout, spans: &[Span]) -> Vec<PageRun> {
        let of_group = |spans: &[Span]| {
            let (group, size) = (spans[0].group, page_tokens(layout, spans[0].group));
            let (start, end) = (spans[0].tokens.start, spans[spans.len() - 1].tokens.end);
            let first =
                self.runs.partition_point(|r| (r.span.group, r.span.tokens.end) <= (group, start));
            let runs = self.runs[first..].iter();
            runs.take_while(move |r| r.span.group == group && r.span.tokens.start < end).map(
                move |run| {
                    let held = &run.span.tokens;
                    let span = Span { group, tokens: held.start.max(start)..held.end.min(end) };
                    let pages = span.page_positions(size);
                    let ids = &run.ids[(pages.start - held.start / size) as usize..][..pages.len()];
                    PageRun { span, ids: ids.to_vec() }
                },
            )
        };
        spans.chunk_by(|a, b| a.group == b.group).flat_map(of_group).collect()
    }

    /// Refuses a destination that would hold two places of the request in one page.
    pub fn check_distinct(&self, layout: &Layout) -> Result<()> {
        let mut places = Vec::new();
        for PageRun { span, ids } in &self.runs {
            let positions = span.page_positions(page_tokens(layout, span.group));
            places.extend(ids.iter().zip(positions).map(|(&id, at)| (span.group, id, at)));
        }
        places.sort_unstable();
        for pair in places.windows(2) {
            let ((group, id, at), next) = (pair[0], pair[1]);
            require!(
                (group, id) != (next.0, next.1) || at == next.2,
                "page {id} is listed twice as a destination"
            );
        }
        Ok(())
    }

    pub fn runs(&self) -> &[PageRun] {
        &self.runs
    }

    pub fn spans(&self) -> Vec<Span> {
        self.runs.iter().map(|run| run.span.clone()).collect()
    }

    fn run_holding(&self, group: u32, token: u32) -> Option<&PageRun> {
        let after =
            self.runs.partition_point(|r| (r.span.group, r.span.tokens.start) <= (group, token));
        let run = &self.runs[after.checked_sub(1)?];
        (run.span.group == group && token < run.span.tokens.end).then_some(run)
    }

    pub fn covers(&self, span: &Span) -> bool {
        let mut token = span.tokens.start;
        while token < span.tokens.end {
            let Some(run) = self.run_holding(span.group, token) else { return false };
            token = run.span.tokens.end;
        }
        true
    }

    /// The page that holds a covered token, and the token at which its share of the run ends.
    pub fn locate(&self, group: u32, token: u32, page_tokens: u32) -> (u32, u32) {
        let run = self.run_holding(group, token).expect("a plan is checked against its pages");
        let position = token / page_tokens;
        let id = run.ids[(position - run.span.tokens.start / page_tokens) as usize];
        (id, (position + 1).saturating_mul(page_tokens).min(run.span.tokens.end))
    }
}
