//! From what a user names to a codec.

use std::path::{Path, PathBuf};

use kvferry_results::{Content, Document, ReadError};
use kvferry_transfer::{Codec, Guide, HeadDemand, UnknownCodec};

/// Why a codec cannot be made or used.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs)]
pub enum CodecError {
    #[error(transparent)]
    Unknown(#[from] UnknownCodec),
    #[error("the guided codec needs an attention profile, and no other codec takes one")]
    Pairing,
    #[error("the calibrated codec needs a codebook, and no other codec takes one")]
    CodebookPairing,
    #[error(transparent)]
    Read(#[from] ReadError),
    #[error(transparent)]
    Weights(#[from] kvferry_model::Error),
    #[error("{0} is no attention profile with `by_head`; make one with `kvferry profile`")]
    NoHeads(String),
    #[error(
        "the {file} is for other weights ({theirs}) than this model's ({ours}); make one for this model"
    )]
    OtherWeights { file: &'static str, theirs: String, ours: String },
}

/// A codec, with what its profile says of the model.
#[derive(Debug, Clone)]
pub struct NamedCodec {
    /// What the engine takes.
    pub codec: Codec,
    /// The fingerprint of the weights that were profiled. Older profiles have none.
    pub weights: Option<String>,
}

/// Whether this name is that of the codec which takes a profile.
fn takes_profile(name: &str) -> bool {
    name.trim().eq_ignore_ascii_case("guided")
}

impl NamedCodec {
    /// `guided`, and only it, takes the file of an attention profile.
    pub fn new(name: &str, profile: Option<&Path>) -> Result<Self, CodecError> {
        let path = match (takes_profile(name), profile) {
            (false, None) => return Ok(Self { codec: name.parse()?, weights: None }),
            (true, Some(path)) => path,
            _ => return Err(CodecError::Pairing),
        };
        match Document::read(path)? {
            Document { content: Content::Profile(profile), .. } if !profile.by_head.is_empty() => {
                let guide = Guide::new(profile.by_head.iter().map(|head| HeadDemand {
                    layer: head.layer as u32,
                    kv_head: head.kvgroup as u32,
                    distant_mass: head.distant_mass,
                }));
                Ok(Self { codec: Codec::Guided(guide), weights: profile.weights_fingerprint })
            }
            other => Err(CodecError::NoHeads(other.name)),
        }
    }

    /// Each that is named, once. A profile and a codebook must go with their codecs.
    pub fn list(
        names: &[String],
        profile: Option<&Path>,
        has_codebook: bool,
    ) -> Result<Vec<Self>, CodecError> {
        let mut codecs = Vec::<Self>::new();
        for name in names {
            let named = Self::new(name, profile.filter(|_| takes_profile(name)))?;
            if codecs.iter().all(|it| it.codec != named.codec) {
                codecs.push(named);
            }
        }
        if profile.is_some() && !names.iter().any(|name| takes_profile(name)) {
            return Err(CodecError::Pairing);
        }
        if has_codebook != codecs.iter().any(|it| it.codec == Codec::Calibrated) {
            return Err(CodecError::CodebookPairing);
        }
        Ok(codecs)
    }

    /// Refuses a profile of other weights than these. Returns a warning if it names none.
    pub fn check_weights(&self, files: &[PathBuf]) -> Result<Option<&'static str>, CodecError> {
        let unnamed = "the profile does not name its weights, so it may be another model's; profile this one again";
        match (&self.codec, &self.weights) {
            (_, Some(theirs)) => check_weights("profile", theirs, files).map(|()| None),
            (Codec::Guided(_), None) => Ok(Some(unnamed)),
            _ => Ok(None),
        }
    }
}

/// Compares the fingerprint in a kind of file with the model's.
pub fn check_weights(
    file: &'static str,
    theirs: &str,
    files: &[PathBuf],
) -> Result<(), CodecError> {
    let ours = kvferry_model::fingerprint_like(theirs, files)?;
    if theirs == ours {
        return Ok(());
    }
    Err(CodecError::OtherWeights { file, theirs: theirs.escape_debug().to_string(), ours })
}
