//! Marks layers ready once the GPU has written them.

use std::{
    collections::{HashMap, VecDeque},
    sync::Arc,
    time::Duration,
};

use super::{Core, OpenOffer, offers::Promise};
use crate::{CudaStream, Error, Result, log::log, memory::cuda::Event, sync::Watch};

/// Events are polled: a wait for one would hold up those of other streams, and the engine's end.
const POLL_INTERVAL: Duration = Duration::from_micros(25);

pub(crate) struct GpuMarks {
    core: Arc<Core>,
    inbox: Watch<Inbox>,
}

#[derive(Default)]
struct Inbox {
    marks: Vec<Pending>,
    stopped: bool,
}

struct Pending {
    after: Event,
    promises: Vec<Promise>,
}

impl GpuMarks {
    pub(super) fn new(core: Arc<Core>) -> Self {
        Self { core, inbox: Watch::default() }
    }

    /// Like [`OpenOffer::mark`], once the work queued on `stream` so far has ended.
    pub fn mark_after(
        &self,
        offers: &[&OpenOffer],
        layers: Option<u32>,
        stream: CudaStream,
    ) -> Result<()> {
        self.core.check_process()?;
        let device = self.core.context.device();
        let device = device.ok_or_else(|| Error::Invalid("the pools are not on a GPU".into()))?;
        let after = Event::record(device, stream).map_err(Error::system("wait for a stream"))?;
        let promises = OpenOffer::promise_all(&self.core, offers, layers);
        self.inbox.update(|inbox| inbox.marks.push(Pending { after, promises }));
        Ok(())
    }

    pub(super) fn stop(&self) {
        self.inbox.update(|inbox| inbox.stopped = true);
    }

    /// Runs until it is stopped.
    pub(super) fn run(&self) {
        let mut streams = HashMap::<usize, VecDeque<Pending>>::new();
        loop {
            let patience = if streams.is_empty() { Duration::MAX } else { POLL_INTERVAL };
            let news = |it: &mut Inbox| {
                (it.stopped || !it.marks.is_empty())
                    .then(|| (it.stopped, std::mem::take(&mut it.marks)))
            };
            let (stopped, marks) = self.inbox.wait(patience, news).unwrap_or_default();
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

    fn mark_if_due(&self, Pending { after, promises }: &Pending) -> bool {
        match after.has_happened() {
            Ok(false) => return false,
            Ok(true) => Promise::keep_all(&self.core, promises),
            Err(error) => {
                log!(self.core.context.log, ERROR, %error, "withdrew an offer whose pages were not written");
                promises.iter().for_each(Promise::break_off);
            }
        }
        true
    }
}
