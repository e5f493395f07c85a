use std::{fmt, sync::Arc, time::Duration};

use kvferry_codecs::Coding;

use super::{Peer, Transfer};
use crate::{
    Codec, Error, Pages, Result, Ticket, Transport,
    config::MAX_DURATION,
    error::require,
    layout::{PageMap, Selection, share_out},
    protocol::{PullOrder, RequestId, Time},
    runtime::{RequestStatus, State, Watch},
    sys::host,
};

/// Variations on a claim.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct ClaimOptions {
    /// How many claims, this one included, the offer waits for before it is released: the number
    /// of receiving ranks that read this sender. By default 1.
    pub readers: u32,
    /// If the peer has not made the offer yet, wait for it rather than fail.
    pub wait_for_offer: bool,
}

impl Default for ClaimOptions {
    fn default() -> Self {
        Self { readers: 1, wait_for_offer: false }
    }
}

/// Which of this engine's pages to fill, and how.
#[derive(Debug, Clone)]
pub struct Pull {
    pages: Vec<Pages>,
    checksum: bool,
    codec: Codec,
    timeout: Duration,
}

impl Pull {
    /// Fills these pages in every region of their groups, within a minute, with no checksum.
    pub fn new(pages: impl IntoIterator<Item = Pages>) -> Self {
        Self {
            pages: pages.into_iter().collect(),
            checksum: false,
            codec: Codec::Raw,
            timeout: Duration::from_secs(60),
        }
    }

    /// Compares a CRC-32C of each page in the sender's pool with one of it in ours.
    pub fn checksum(mut self, on: bool) -> Self {
        self.checksum = on;
        self
    }

    /// Has the sender shrink the pages. Codecs act over TCP, on regions that say what they
    /// [hold](crate::Region::holds); anywhere else the pull is refused.
    pub fn codec(mut self, codec: Codec) -> Self {
        self.codec = codec;
        self
    }

    /// Fails the pull with [`Error::DeadlineExceeded`] if it takes longer. At most a year.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.timeout = timeout.min(MAX_DURATION);
        self
    }
}

/// A hold on a peer's offer. The engine renews the lease for as long as this lives.
///
/// Dropping it gives the offer up, which frees the sender's pages. If the peer refuses the claim,
/// the transfer that is made from it reports why.
#[must_use = "dropping a claim gives the offer up"]
pub struct Claim {
    pub(super) peer: Peer,
    pub(super) id: RequestId,
    pub(super) status: Arc<Watch<RequestStatus>>,
}

impl Claim {
    pub(super) fn open(
        peer: &Peer,
        ticket: Ticket,
        options: &ClaimOptions,
        state: &mut State,
        now: Time,
    ) -> Result<Self> {
        require!(options.readers > 0, "an offer has at least one reader");
        peer.check_open()?;
        let id = state.machine.claim(
            peer.facts.link,
            ticket,
            options.readers,
            options.wait_for_offer,
            now,
        )?;
        let status = Arc::new(Watch::default());
        state.requests.insert(id, status.clone());
        Ok(Self { peer: peer.clone(), id, status })
    }

    /// Starts the transfer. The peer must hold every layer and head that the pages need.
    pub fn pull(self, pull: Pull) -> Result<Transfer> {
        Self::gather([self], pull)
    }

    /// Fills one set of pages from several senders, which hold different heads or layers.
    ///
    /// A head that several of them hold is fetched once. If one part fails, all do.
    pub fn gather(claims: impl IntoIterator<Item = Claim>, pull: Pull) -> Result<Transfer> {
        let claims: Vec<_> = claims.into_iter().collect();
        let order = Order::new(&claims.iter().map(|claim| &claim.peer).collect::<Vec<_>>(), pull)?;
        claims[0].peer.shared.step(|state, now| order.place(&claims, state, now));
        Ok(Transfer::new(claims, order.began))
    }

    pub(super) fn cancel(&self) {
        self.peer.shared.step(|state, _| state.machine.fail(self.id, Error::Cancelled));
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        let ended = |status: &mut RequestStatus| status.ended.is_some().then_some(());
        if self.status.peek(ended).is_none() {
            self.cancel();
            self.status.wait_for_ever(ended);
        }
    }
}

impl fmt::Debug for Claim {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Claim").field(&self.peer).finish()
    }
}

/// A pull that was checked and shared out among its sources.
pub(super) struct Order {
    pub began: Time,
    pages: Arc<PageMap>,
    selections: Vec<Selection>,
    checksum: bool,
    coding: Option<Coding>,
    deadline: Time,
}

impl Order {
    pub fn new(sources: &[&Peer], Pull { pages, checksum, codec, timeout }: Pull) -> Result<Self> {
        let began = host::now();
        require!(!sources.is_empty(), "a gather needs at least one claim");
        let shared = &sources[0].shared;
        let one_engine = sources.iter().all(|peer| Arc::ptr_eq(&peer.shared, shared));
        require!(one_engine, "the claims of a gather must belong to one engine");
        let layout = &shared.identity.layout;
        let pages = PageMap::new(layout, pages)?;
        pages.check_distinct(layout)?;
        let routes: Vec<_> = sources.iter().map(|peer| &*peer.facts.inbound).collect();
        let spans = pages.spans();
        let selections = share_out(layout, &routes, &spans)?;
        // The longest list is the attention layers', whatever other groups there are.
        let longest = spans.into_iter().map(|span| span.tokens).max_by_key(|tokens| tokens.len());
        let coding = codec.coding(longest.unwrap_or_default());
        layout.check_codec(&codec)?;
        for transport in sources.iter().map(|peer| peer.transport()) {
            require!(
                coding.is_none() || transport == Transport::Tcp,
                "the {codec} codec cannot act on {transport}, where the receiver reads the pages \
                 itself; use raw, or TCP"
            );
        }
        let deadline = began + host::nanos(timeout);
        Ok(Self { began, pages: Arc::new(pages), selections, checksum, coding, deadline })
    }

    pub fn place(&self, claims: &[Claim], state: &mut State, now: Time) {
        let ids: Vec<_> = claims.iter().map(|claim| claim.id).collect();
        if let Some(lost) = claims.iter().find(|claim| !state.requests.contains_key(&claim.id)) {
            // Its own error is the one that the transfer reports.
            return ids
                .iter()
                .filter(|&&id| id != lost.id)
                .for_each(|&id| state.machine.fail(id, Error::Cancelled));
        }
        for (claim, selection) in claims.iter().zip(&self.selections) {
            claim.status.peek(|status| status.siblings.clone_from(&ids));
            let Self { checksum, deadline, .. } = *self;
            let order = PullOrder {
                pages: self.pages.clone(),
                selection: selection.clone(),
                checksum,
                coding: self.coding.clone(),
                deadline,
            };
            state.machine.pull(claim.id, order, now);
        }
    }
}
