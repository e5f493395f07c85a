use std::sync::Arc;

use super::{Pull, Transfer};
use crate::{Result, error::require, os::clock, runtime::OpenClaim};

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

/// A hold on a peer's offer. The engine renews the lease for as long as this lives.
///
/// Dropping it gives the offer up, which frees the sender's pages. If the peer refuses the claim,
/// the transfer that is made from it reports why.
#[must_use = "dropping a claim gives the offer up"]
#[derive(Debug)]
pub struct Claim(pub(super) OpenClaim);

impl Claim {
    /// Starts the transfer. The peer must hold every layer and head that the pages need.
    pub fn pull(self, pull: Pull) -> Result<Transfer> {
        Self::gather([self], pull)
    }

    /// Gives the offer up. Unlike dropping the claim, this counts as one of its readers even if it
    /// is yet to be made, so that the sender will not keep its pages for this one.
    pub fn decline(self) {
        self.0.decline();
    }

    /// Fills one set of pages from several senders, which hold different heads or layers.
    ///
    /// A head that several of them hold is fetched once. If one part fails, all do.
    pub fn gather(claims: impl IntoIterator<Item = Claim>, pull: Pull) -> Result<Transfer> {
        let (claims, began) = (Vec::from_iter(claims.into_iter().map(|it| it.0)), clock::now());
        require!(!claims.is_empty(), "a gather needs at least one claim");
        let core = &claims[0].core;
        let one_engine = claims.iter().all(|claim| Arc::ptr_eq(&claim.core, core));
        require!(one_engine, "the claims of a gather must belong to one engine");
        let sources: Vec<_> = claims.iter().map(|claim| &*claim.peer).collect();
        let orders = pull.orders(&core.context, &sources, began)?;
        OpenClaim::pull(&claims, orders)?;
        Ok(Transfer::new(claims, began))
    }
}
