//! What a prefill promises whatever the architecture.

use kvferry_kernels::Precision;
use kvferry_model::{AttentionInputs, Error, Observer, Resume};

use crate::fixture::{Fixture, VOCABULARY, tokens};
use crate::support::{Recording, assert_refused, largest_difference, on_threads, options};

const POSITIONS: [usize; 4] = [0, 17, 200, 249];

fn record(fixture: &Fixture, precision: Precision, chunk: usize) -> Recording {
    let model = fixture.open().unwrap();
    Recording::of(&model, &tokens(250), &POSITIONS, &options(precision, chunk)).unwrap()
}

#[test]
fn the_chunk_changes_nothing_beyond_rounding() {
    for fixture in [Fixture::llama(), Fixture::qwen3_5()] {
        let whole = record(&fixture, Precision::F32, usize::MAX).layers;
        for chunk in [1, 37] {
            let chunked = record(&fixture, Precision::F32, chunk).layers;
            assert_eq!(chunked.len(), whole.len());
            for (a, b) in whole.iter().zip(chunked) {
                assert!(largest_difference(&a.keys, &b.keys) < 1e-4);
                assert!(largest_difference(&a.queries, &b.queries) < 1e-4);
            }
        }
    }
}

#[test]
fn the_number_of_threads_changes_no_bit() {
    let run = |threads| on_threads(threads, || record(&Fixture::qwen3_5(), Precision::Auto, 100));
    assert_eq!(run(1).layers, run(3).layers);
}

#[test]
fn progress_rises_from_zero_to_one() {
    let shares = record(&Fixture::qwen3_5(), Precision::F32, 64).shares;
    assert!(shares.windows(2).all(|pair| pair[0] < pair[1]));
    assert!(shares[0] == 0.0 && shares[shares.len() - 1] > 0.999_999);
}

#[test]
fn a_resumed_prefill_shows_the_remaining_layers_bit_for_bit() {
    let (fixture, options) = (Fixture::qwen3_5(), options(Precision::Auto, 64));
    let (model, whole) = (fixture.open().unwrap(), record(&fixture, Precision::Auto, 64));
    assert_eq!(whole.stops.len(), 3);
    for stop in whole.stops {
        let skipped = whole.layers.iter().filter(|layer| layer.index < stop.next_layer).count();
        let mut rest = Recording::default();
        model.prefill(&tokens(250), &POSITIONS, &options, Some(stop), &mut rest).unwrap();
        assert_eq!(rest.layers, whole.layers[skipped..]);
        assert!(rest.shares[0] > 0.0);
    }
}

#[test]
fn an_observers_error_ends_the_prefill() {
    struct Failing(usize);
    impl Observer for Failing {
        type Error = Error;
        fn attention(&mut self, _: AttentionInputs<'_>) -> Result<(), Error> {
            self.0 += 1;
            Err(Error::Input("enough".to_owned()))
        }
    }
    let (model, mut observer) = (Fixture::llama().open().unwrap(), Failing(0));
    let outcome = model.prefill(&tokens(4), &[], &options(Precision::F32, 4), None, &mut observer);
    assert_refused(outcome, &["enough"]);
    assert_eq!(observer.0, 1);
}

#[test]
fn requests_that_do_not_fit_the_model_are_refused() {
    let model = Fixture::llama().open().unwrap();
    let run = |tokens: &[u32], positions: &[usize], chunk, resume| {
        let options = options(Precision::F32, chunk);
        model.prefill(tokens, positions, &options, resume, &mut Recording::default())
    };
    assert_refused(run(&[], &[], 8, None), &["at least one token"]);
    assert_refused(run(&[1], &[], 0, None), &["at least one token"]);
    assert_refused(run(&[1, 2], &[2], 8, None), &["position 2"]);
    assert_refused(run(&[VOCABULARY as u32], &[], 8, None), &["vocabulary"]);
    for (next_layer, length) in [(4, 32), (1, 31)] {
        let resume = Resume { next_layer, hidden: vec![0.0; length] };
        assert_refused(run(&[1], &[], 8, Some(resume)), &["saved state"]);
    }
}
