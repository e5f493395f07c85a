//! Profile and bench, as functions that return results.
