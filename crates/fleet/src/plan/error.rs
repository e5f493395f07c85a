//! Why no plan could be made.

use kvferry_results::ReadError;

/// Why no plan can be made.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs)]
pub enum PlanError {
    #[error(transparent)]
    Model(#[from] kvferry_model::Error),
    #[error(transparent)]
    Read(#[from] ReadError),
    #[error(
        "{0} must hold transfer timings of one transport and layout without a codec, as \
         `kvferry bench` writes them without --rate"
    )]
    NoLink(String),
    #[error(
        "the codebook is for {0:?}, whose cache has another shape or type; calibrate this model, \
         and keep its cache in bf16"
    )]
    OtherCodebook(String),
}
