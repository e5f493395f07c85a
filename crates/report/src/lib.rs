//! Tables and an offline page from result files.
