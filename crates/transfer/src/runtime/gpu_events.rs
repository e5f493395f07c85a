//! Marks layers ready once the GPU has written them.

use std::{
    collections::{HashMap, VecDeque},
    sync::Arc,
    time::Duration,
};

use super::{
    EngineRuntime, OfferStatus,
    readiness::{Inbox, Mark},
};
use crate::{CudaStream, Error, Result, log::log, memory::cuda::Event};

/// Events are polled: a wait for one would hold up those of other streams, and the engine's end.
pub(super) const POLL_INTERVAL: Duration = Duration::from_micros(25);

impl EngineRuntime {
    pub fn mark_ready_after(
        &self,
        offer: Arc<OfferStatus>,
        layers: u32,
        stream: CudaStream,
    ) -> Result<()> {
        self.check_process()?;
        let device = self.context.device();
        let device = device.ok_or_else(|| Error::Invalid("the pools are not on a GPU".into()))?;
        let after = Event::record(device, stream).map_err(Error::system("wait for a stream"))?;
        self.readiness.0.update(|inbox| inbox.marks.push(Mark { after, offer, layers }));
        Ok(())
    }

    /// Runs until the engine shuts down.
    pub(super) fn follow_events(&self) {
        let mut streams = HashMap::<usize, VecDeque<Mark>>::new();
        loop {
            let patience = if streams.is_empty() { Duration::MAX } else { POLL_INTERVAL };
            let news = |it: &mut Inbox| {
                (it.stopped || !it.marks.is_empty())
                    .then(|| (it.stopped, std::mem::take(&mut it.marks)))
            };
            let (stopped, marks) = self.readiness.0.wait(patience, news).unwrap_or_default();
            if stopped {
                return;
            }
            for mark in marks {
                streams.entry(mark.after.stream).or_default().push_back(mark);
            }
            streams.retain(|_, marks| {
                while marks.pop_front_if(|mark| self.mark_if_due(mark)).is_some() {}
                !marks.is_empty()
            });
        }
    }

    pub(super) fn mark_if_due(&self, Mark { after, offer, layers }: &Mark) -> bool {
        match after.has_happened() {
            Ok(false) => return false,
            Ok(true) => self.mark_ready(offer, *layers),
            Err(error) => {
                log!(self.context.log, ERROR, %error, "withdrew an offer whose pages were not written");
                self.withdraw(offer);
            }
        }
        true
    }
}
