//! Layers that are ready once an event on the GPU has happened.

use std::sync::Arc;

use super::OfferStatus;
use crate::{memory::cuda::Event, sync::Watch};

#[derive(Default)]
pub(super) struct Readiness(pub Watch<Inbox>);

#[derive(Default)]
pub(super) struct Inbox {
    pub(super) marks: Vec<Mark>,
    pub(super) stopped: bool,
}

pub(super) struct Mark {
    pub(super) after: Event,
    pub(super) offer: Arc<OfferStatus>,
    pub(super) layers: u32,
}

impl Readiness {
    pub fn stop(&self) {
        self.0.update(|inbox| inbox.stopped = true);
    }
}
