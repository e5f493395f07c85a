//! Statistics of attention rows: scores go in, alone or in groups, and metrics come out.
//!
//! This crate is internal to kvferry and promises no stable interface.
//!
//! An [`Analyzer`] turns a [`Row`] into its [`RowMetrics`], or into the [`Demand`] that it makes
//! on the cache. Demands merge, which gives the keys and pages that a group of rows needs.

mod demand;
mod metrics;
mod row;
mod select;
mod sum;
mod summary;

use kvferry_kernels::Context;

pub use demand::{Concentration, Demand, NEEDED, PAGE_TOKENS, PAGES_KEPT};
pub use metrics::{METRICS, RowMetrics, Spread};
pub use row::{NotFinite, Row};
pub use select::MAX_KEYS;
pub use summary::{mean, mean_ci95};

/// The shares of the mass behind `n90` and `n99`.
const MASS_GOALS: [f64; 2] = [0.90, 0.99];

/// Scratch space for one thread. Reusing it keeps allocation out of the loop over rows.
pub struct Analyzer {
    kernels: Context,
    weights: Vec<f32>,
    ranked_pages: Vec<f32>,
    selector: select::Selector,
}

impl Analyzer {
    /// An analyzer that takes its exponentials with these kernels, always in `f32`.
    pub fn new(kernels: Context) -> Self {
        Self {
            kernels,
            weights: Vec::new(),
            ranked_pages: Vec::new(),
            selector: Default::default(),
        }
    }
}
