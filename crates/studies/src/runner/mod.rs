//! The one interface to a model. `native` implements it here, and the Python package does for
//! `transformers`.

mod description;
mod interface;
mod native;
mod settings;

pub use description::{Attention, CachePart, CacheShape, Description};
pub use interface::{
    Attend, Decoder, Observed, Passage, ProfileObserver, Runner, Sink, Tokenizer, Treatment, Work,
};
pub use kvferry_codecs::calibrated::Rope;
use kvferry_model::Source;
pub use settings::{Kind, Settings};

use self::native::Native;
use crate::{Error, Event, Listener, Result};

/// Loads a model in `transformers`.
pub type Loader = fn(&Settings, Source) -> Result<Box<dyn Runner>>;

/// Chooses the runner. `transformers` is `None` in a program without Python.
pub fn open(
    settings: &Settings,
    transformers: Option<Loader>,
    listener: Listener<'_>,
) -> Result<Box<dyn Runner>> {
    let source = Source::resolve(&settings.model)?;
    if settings.cuda || settings.runner == Some(Kind::Transformers) {
        let flag = if settings.cuda { "--device cuda" } else { "--runner transformers" };
        return transformers.ok_or_else(|| Error::NeedsPython(format!("{flag} was given")))?(
            settings, source,
        );
    }
    match source.config() {
        Err(kvferry_model::Error::Unsupported(reason)) if settings.runner.is_none() => {
            let load = transformers.ok_or_else(|| Error::NeedsPython(reason.clone()))?;
            listener(Event::Note(&format!("running it in transformers, since {reason}")));
            load(settings, source)
        }
        config => Ok(Box::new(Native::new(settings, source, config?)?)),
    }
}
