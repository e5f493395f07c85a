//! The result formats and their summaries.
