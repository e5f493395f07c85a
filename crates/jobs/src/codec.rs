//! From what a user names to a codec.

use std::path::Path;

use kvferry_results::{Content, Document, ReadError};
use kvferry_transfer::{Codec, Guide, HeadDemand, UnknownCodec};

/// Why a codec cannot be made.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs)]
pub enum CodecError {
    #[error(transparent)]
    Unknown(#[from] UnknownCodec),
    #[error("the guided codec needs an attention profile, and no other codec takes one")]
    Pairing,
    #[error(transparent)]
    Read(#[from] ReadError),
    #[error("{0} is no attention profile with `by_head`; make one with `kvferry profile`")]
    NoHeads(String),
}

/// The codec of this name. `guided`, and only it, takes the file of an attention profile.
pub fn codec_named(name: &str, profile: Option<&Path>) -> Result<Codec, CodecError> {
    let path = match (name.trim().eq_ignore_ascii_case("guided"), profile) {
        (false, None) => return Ok(name.parse()?),
        (true, Some(path)) => path,
        _ => return Err(CodecError::Pairing),
    };
    match Document::read(path)? {
        Document { content: Content::Profile(profile), .. } if !profile.by_head.is_empty() => {
            Ok(Codec::Guided(Guide::new(profile.by_head.iter().map(|head| HeadDemand {
                layer: head.layer as u32,
                kv_head: head.kvgroup as u32,
                distant_mass: head.distant_mass,
            }))))
        }
        other => Err(CodecError::NoHeads(other.name)),
    }
}
