//! A hash of one word that is the same in every build, which a library's generator does not promise.

/// SplitMix64's finaliser.
#[inline]
pub const fn splitmix64(bits: u64) -> u64 {
    let bits = (bits ^ bits >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let bits = (bits ^ bits >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
    bits ^ bits >> 31
}
