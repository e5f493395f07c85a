use std::{
    ops::Deref,
    pin::Pin,
    task::{Context, Poll},
};

use super::Offer;
use crate::{CudaStream, Pages, Release, Result, runtime::OpenOffer};

/// An offer that grows, for a cache that is still being computed.
///
/// Add pages, [mark their layers ready](Offer::mark_ready) as they are written, and then finish or
/// abort. Readers claim and pull it like any offer, at any time and from any token on. They get
/// each page as soon as it is ready, and succeed once the stream is finished.
///
/// Its lease starts when it is finished. It is released sooner if all its readers give up.
///
/// ```
/// # use kvferry_transfer::*;
/// # let layout = PagedCache::new(2, 4, 256, 8).layout("my-model", "bf16")?;
/// # let engine = || Engine::new(Config::default(), layout.clone(), [Pool::private(layout.pool_bytes(0))?]);
/// # let (prefill, decode) = (engine()?, engine()?);
/// # let peer = decode.connect(&prefill.local_addr().to_string())?;
/// let stream = prefill.open_stream(Ticket::random())?;
/// let transfer = peer.pull(stream.ticket(), Pull::new([Pages::new([0, 7])]))?;
/// for (page, tokens) in [(5, 0..16), (2, 16..32)] {
///     stream.add([Pages::new([page]).tokens(tokens)])?;
///     for layer in 0..2 {
///         // The model writes this layer of the page here.
///         stream.mark_ready(layer);
///     }
/// }
/// stream.finish();
/// transfer.wait()?;
/// assert_eq!(stream.wait(), Release::Delivered);
/// # Ok::<(), Error>(())
/// ```
#[derive(Debug)]
#[must_use = "dropping a stream aborts it"]
pub struct Stream(pub(super) Offer);

impl Stream {
    /// Adds pages, of which no layer is ready yet. In each group their [tokens](Pages::tokens) must
    /// come after those that the stream has. Once it has been released, this does nothing.
    pub fn add(&self, pages: impl IntoIterator<Item = Pages>) -> Result<()> {
        self.open.add(pages)
    }

    /// Says that there will be no more pages, and that all of them are ready.
    pub fn finish(&self) {
        OpenOffer::mark(&self.open.core, &[&self.open], None);
    }

    /// Like [`Stream::finish`], once the work queued on `stream` so far has ended.
    pub fn finish_after(&self, stream: CudaStream) -> Result<()> {
        self.gpu_marks.mark_after(&[&self.open], None, stream)
    }

    /// Fails the stream's pulls, like [`Offer::withdraw`].
    pub fn abort(&self) {
        self.withdraw();
    }

    /// Takes all pages back, as for a request that is preempted, and returns once they may be
    /// reused. That needs no peer. The stream is then empty and unfinished, and its pulls begin
    /// again by themselves. Only a pull that has reported a layer as landed fails.
    pub fn restart(&self) {
        self.open.restart();
    }
}

impl Deref for Stream {
    type Target = Offer;

    fn deref(&self) -> &Offer {
        &self.0
    }
}

impl Future for Stream {
    type Output = Release;

    fn poll(mut self: Pin<&mut Self>, task: &mut Context<'_>) -> Poll<Release> {
        Pin::new(&mut self.0).poll(task)
    }
}
