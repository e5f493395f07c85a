use kvferry_kernels::Context;

/// How a forward pass computes.
#[derive(Clone, Copy, Debug)]
pub struct Options {
    /// The instructions and the precision.
    pub context: Context,
    /// Tokens that pass through a block at once. Bounds scratch memory.
    pub chunk: usize,
    /// Rounds the weights that bitsandbytes would quantise to NF4.
    pub nf4: bool,
}
