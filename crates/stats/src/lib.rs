//! Statistics of attention rows.
