//! The choice of payload, which is made once for a pull.

use kvferry_codecs::Coding;

use super::{blocks::BlockCoder, calibrated::CalibratedCoder, coder::Coder};
use crate::{
    Codec, Result, config::transforms, layout::PageMap, link::EngineContext, protocol::Work,
};

/// What the receiver asks the sender to do with these pages; `None` for nothing.
pub(crate) fn coding_for(
    EngineContext { layout, config, .. }: &EngineContext,
    codec: &Codec,
    pages: &PageMap,
    prompt_tokens: Option<u32>,
) -> Result<Option<Coding>> {
    layout.check_codec(codec)?;
    // The longest list is the attention layers', whatever other groups there are.
    let longest = pages.runs().iter().map(|run| &run.span.tokens).max_by_key(|tokens| tokens.len());
    let mut coding = codec.coding(longest.cloned().unwrap_or_default());
    if let Some(Coding::Calibrated { prompt_tokens: end, written, block_tokens }) = &mut coding {
        (*end, *written) = (prompt_tokens.unwrap_or(pages.written.min(*end)), pages.written);
        if config.transforms.is_some() {
            *block_tokens = transforms::BLOCK_TOKENS;
        }
    }
    Ok(coding)
}

/// `None` if the job's pages travel as they are.
pub(super) fn coder_of(work: &Work) -> Option<&dyn Coder> {
    let coding = work.coding.as_ref()?;
    let chosen = work.coder.get_or_init(|| {
        let blocks = BlockCoder(coding.clone());
        Box::<Box<dyn Coder>>::new(match *coding {
            Coding::Calibrated { prompt_tokens, written, .. } => {
                Box::new(CalibratedCoder::new(prompt_tokens, written, blocks))
            }
            _ => Box::new(blocks),
        })
    });
    Some(&**chosen.downcast_ref::<Box<dyn Coder>>().expect("only this function fills it"))
}
