//! What a study tells its caller on the way.

pub use kvferry_model::Download;

/// What a job has to say while it works.
#[derive(Clone, Copy, Debug)]
pub enum Event<'a> {
    /// Something that the user should know about the input or the run.
    Note(&'a str),
    /// A file of weights is arriving.
    Download(Download<'a>),
    /// This share of the arithmetic is done, from 0 to 1.
    Progress(f64),
}

/// Hears a job's events, on any of its threads.
pub type Listener<'a> = &'a (dyn Fn(Event<'_>) + Sync);
