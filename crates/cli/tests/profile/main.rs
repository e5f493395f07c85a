//! `kvferry profile` and `kvferry measure`, run as a user runs them.

mod fixture;
mod reference;
mod refusals;
mod results;
mod resume;
mod texts;
