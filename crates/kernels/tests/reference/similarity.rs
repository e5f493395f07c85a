use proptest::prelude::*;
use rand::{Rng, SeedableRng};

use crate::*;

proptest! {
    #![proptest_config(cases(16))]

    #[test]
    fn nearest_bits(count in 0..1100usize, seed: u64) {
        let rng = &mut SmallRng::seed_from_u64(seed);
        let (bits, candidates): ([u64; 4], Vec<[u64; 4]>) = (rng.random(), (0..count).map(|_| rng.random()).collect());
        let differing = |other: [u64; 4]| (0..256).filter(|at| (bits[at / 64] ^ other[at / 64]) >> (at % 64) & 1 == 1).count();
        let want = (0..count).min_by_key(|&at| differing(candidates[at]));
        for ctx in contexts() {
            assert_eq!(ctx.nearest_bits(bits, &candidates), want);
            assert_eq!(ctx.nearest_bits(bits, &[]), None);
        }
    }

    #[test]
    fn least_squares_factor(len in 8..300usize, seed: u64) {
        let rng = &mut SmallRng::seed_from_u64(seed);
        let (from, to) = (uniform(rng, len, 2.0), uniform(rng, len, 1.0));
        for ctx in contexts() {
            let want = dot(&from, &to) / dot(&from, &from);
            assert_close(ctx, &[ctx.least_squares_factor(&from, &to)], &[want], |_| 1e-5);
        }
    }
}
