//! What to pull, and how that is shared out among its sources.

use std::time::Duration;

use kvferry_codecs::Coding;

use crate::{
    Codec, Pages, Result,
    config::MAX_DURATION,
    error::require,
    layout::{MAX_RUNS, PageMap, assign_heads},
    link::EngineContext,
    os::clock::{self, Time},
    payload::coding_for,
    protocol::PullOrder,
    runtime::PeerInfo,
};

const DEFAULT_STALL_TIMEOUT: Duration = Duration::from_secs(60);

/// Which of this engine's pages to fill, and how.
#[derive(Debug, Clone)]
pub struct Pull {
    pages: Vec<Pages>,
    checksum: bool,
    codec: Codec,
    prompt_tokens: Option<u32>,
    timeout: Option<Duration>,
    stall_timeout: Option<Duration>,
}

impl Pull {
    /// Fills these pages in every region of their groups, with no checksum. Unless a timeout is
    /// set, the pull fails after a minute without progress.
    pub fn new(pages: impl IntoIterator<Item = Pages>) -> Self {
        Self {
            pages: pages.into_iter().take(MAX_RUNS + 1).collect(),
            checksum: false,
            codec: Codec::Raw,
            prompt_tokens: None,
            timeout: None,
            stall_timeout: None,
        }
    }

    /// Compares a hash of each page in the sender's pool with one of it in ours.
    pub fn checksum(mut self, on: bool) -> Self {
        self.checksum = on;
        self
    }

    /// Has the sender shrink the pages. Codecs act over TCP and UCX, on regions that say what they
    /// [hold](crate::Region::holds); anywhere else the pull is refused.
    pub fn codec(mut self, codec: Codec) -> Self {
        self.codec = codec;
        self
    }

    /// Says how long the whole prompt is, if this pull does not reach its end. The calibrated codec
    /// spends more bytes on a prompt's last tokens.
    pub fn prompt_tokens(mut self, tokens: u32) -> Self {
        self.prompt_tokens = Some(tokens);
        self
    }

    /// Fails the pull with [`DeadlineExceeded`](crate::Error::DeadlineExceeded) if it takes longer
    /// in all. At most a year.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.timeout = Some(timeout.min(MAX_DURATION));
        self
    }

    /// Fails it in the same way if for this long no byte lands and its stream does not advance.
    pub fn stall_timeout(mut self, timeout: Duration) -> Self {
        self.stall_timeout = Some(timeout.min(MAX_DURATION));
        self
    }

    /// Checks the pull, and gives each source its order.
    pub(super) fn orders(
        self,
        context: &EngineContext,
        sources: &[&PeerInfo],
        began: Time,
    ) -> Result<Vec<PullOrder>> {
        let Self { pages, checksum, codec, prompt_tokens, timeout, stall_timeout } = self;
        let layout = &context.layout;
        let pages = PageMap::new(layout, pages)?;
        pages.check_distinct(layout)?;
        let routes: Vec<_> = sources.iter().map(|peer| &*peer.inbound).collect();
        let spans = pages.spans();
        let selections = assign_heads(layout, &routes, &spans)?;
        let coding = coding_for(context, &codec, &pages, prompt_tokens)?;
        for PeerInfo { transport, takes_slices, shares_codebook, .. } in sources {
            require!(
                *shares_codebook || !coding.as_ref().is_some_and(Coding::needs_codebook),
                "the {codec} codec needs the same codebook in both engines' settings"
            );
            require!(
                coding.is_none() || *takes_slices,
                "the {codec} codec cannot act on {transport}; codecs other than raw work only over \
                 TCP and UCX, so use raw, or set same_host to false"
            );
        }
        let (pages, deadline) = (pages.shared(), timeout.map(|it| began + clock::nanos(it)));
        let stall_timeout = stall_timeout.or(timeout.is_none().then_some(DEFAULT_STALL_TIMEOUT));
        let stall_timeout = stall_timeout.map(clock::nanos);
        let order = |selection| {
            let (pages, coding) = (pages.clone(), coding.clone());
            PullOrder { pages, selection, checksum, coding, deadline, stall_timeout }
        };
        Ok(selections.into_iter().map(order).collect())
    }
}
