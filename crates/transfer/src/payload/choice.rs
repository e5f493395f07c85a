//! The choice of payload, which is made once for a pull.

use kvferry_codecs::Coding;

use super::calibrated::CalibratedCoder;
use crate::{Codec, Result, layout::PageMap, link::EngineContext, protocol::Slice};

/// What the receiver asks the sender to do with these pages; `None` for nothing.
pub(crate) fn coding_for(
    EngineContext { layout, .. }: &EngineContext,
    codec: &Codec,
    pages: &PageMap,
    prompt_tokens: Option<u32>,
) -> Result<Option<Coding>> {
    layout.check_codec(codec)?;
    // The longest list is the attention layers', whatever other groups there are.
    let longest = pages.runs().iter().map(|run| &run.span.tokens).max_by_key(|tokens| tokens.len());
    let mut coding = codec.coding(longest.cloned().unwrap_or_default());
    if let Some(Coding::Calibrated { prompt_tokens: end, written }) = &mut coding {
        (*end, *written) = (prompt_tokens.unwrap_or(pages.written.min(*end)), pages.written);
    }
    Ok(coding)
}

/// What a slice's bytes are.
#[derive(Clone, Copy)]
pub(super) enum Payload<'a> {
    /// Its pages as they are.
    Raw,
    /// The code of its pages alone, which a GPU makes and takes by itself.
    Blocks(&'a Coding),
    /// A code that depends on earlier slices. Its coder reads and writes the pages, and reports them.
    Calibrated(&'a CalibratedCoder),
}

impl<'a> Payload<'a> {
    pub fn of(Slice { work, pieces }: &'a Slice) -> Self {
        match work.coding.as_ref().filter(|_| work.plan.is_coded(pieces.start)) {
            None => Self::Raw,
            Some(&Coding::Calibrated { prompt_tokens, written, .. }) => {
                let coder = work
                    .coder
                    .get_or_init(|| Box::new(CalibratedCoder::new(prompt_tokens, written)));
                Self::Calibrated(coder.downcast_ref().expect("only this function fills it"))
            }
            Some(coding) => Self::Blocks(coding),
        }
    }
}
