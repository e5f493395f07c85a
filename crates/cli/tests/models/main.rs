//! The commands that read a model, run as a user runs them.

mod adapters;
mod calibrate;
mod fixture;
mod handoff;
mod measure;
mod plan;
mod reference;
mod refusals;
mod results;
mod resume;
mod runners;
mod shortages;
mod sparse;
mod texts;
