//! What one layer keeps, and for which tokens.

/// Layers that keep the same thing in the same shape.
#[derive(Clone, Debug, PartialEq)]
pub struct Part {
    /// What it is, such as `MLA latent`.
    pub name: &'static str,
    /// The layers' indices, rising.
    pub layers: Vec<usize>,
    /// KV heads; 1 for anything else.
    pub heads: u64,
    /// Of one head and token, keys and values together. Under [`Span::Fixed`], of a layer's state.
    pub cell_bytes: u64,
    /// The sum that gives `heads` times `cell_bytes`, in words.
    pub arithmetic: String,
    /// What a codec may do with it.
    pub content: CellContent,
    /// The tokens that it keeps.
    pub span: Span,
}

/// What a cell holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CellContent {
    /// A key and a value of equal length, in bf16.
    KeysAndValues,
    /// Any other vector in bf16, such as an MLA latent.
    Vector,
    /// Numbers in fp8 and nothing else, which only `lossless` acts on.
    Fp8,
    /// Recurrent state, or fp8 with its scales, which no codec changes.
    Exact,
}

/// The cells that a part keeps of a prompt.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Span {
    /// One for each token.
    All,
    /// Those of the last so many tokens.
    Window(u64),
    /// Those of the current chunk, which is counted whole.
    Chunk(u64),
    /// One for each so many tokens.
    Every(u64),
    /// One, whatever the length.
    Fixed,
}

impl Span {
    /// The cells that a receiver lacks if it holds the first `cached` of `tokens`.
    pub fn cells(self, tokens: u64, cached: u64) -> u64 {
        match self {
            Self::All => tokens - cached,
            Self::Window(size) | Self::Chunk(size) => size.min(tokens - cached),
            Self::Every(ratio) => tokens / ratio - cached / ratio,
            Self::Fixed => 1,
        }
    }
}

impl Part {
    /// Of one layer, with no layer named yet. `bytes` is of one head.
    pub(super) fn new(name: &'static str, span: Span, bytes: f64, arithmetic: String) -> Self {
        let (cell_bytes, content) = (bytes as u64, CellContent::Exact);
        Self { name, layers: Vec::new(), heads: 1, cell_bytes, arithmetic, content, span }
    }

    /// Of one cell in every head and layer.
    pub fn unit_bytes(&self) -> f64 {
        self.layers.len() as f64 * self.heads as f64 * self.cell_bytes as f64
    }

    /// How many times it crosses to a worker of so many tensor-parallel ranks. Ranks that share
    /// a head each need it whole, while recurrent state is split among them.
    pub fn copies(&self, ranks: u32) -> f64 {
        if self.span == Span::Fixed { 1.0 } else { (f64::from(ranks) / self.heads as f64).max(1.0) }
    }
}
