//! Tensors' names without the prefixes that differ between checkpoints.

/// What the wrappers of `transformers` put before the text model's tensors, longest first.
pub(super) const PREFIXES: [&str; 4] =
    ["model.language_model.", "language_model.model.", "language_model.", "model."];

pub(super) fn short_name(name: &str) -> &str {
    PREFIXES.iter().find_map(|prefix| name.strip_prefix(prefix)).unwrap_or(name)
}
