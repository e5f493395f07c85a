//! Checkpoints, tokenizers and the forward pass.
