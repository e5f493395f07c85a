//! The settings of one seeded run.

use crate::protocol::Time;

/// The shortest lease that an engine allows.
pub const TICK: Time = 10_000_000;

#[derive(Debug, Clone, Copy)]
pub struct Scenario {
    pub faults: bool,
    pub short_leases: bool,
    /// A fault that the simulation must find. Within a host a quick pull succeeds without a word
    /// from the sender, which in return keeps the pages of an offer that is cut short a little longer.
    pub shortcut: bool,
}
