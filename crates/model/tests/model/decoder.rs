//! Decoding from a cache that a prefill gave away.

use kvferry_kernels::Precision;
use kvferry_model::{Decoder, LayerCache};
use serde_json::json;

use crate::fixture::{Fixture, VOCABULARY, tokens};
use crate::support::{assert_refused, caches, decode, largest_difference, on_threads, options};

#[test]
fn a_handoff_gives_the_logits_of_one_pass_up_to_bf16() {
    for fixture in [Fixture::llama(), Fixture::qwen3_5()] {
        let (model, options, text) =
            (fixture.open().unwrap(), options(Precision::F32, 64), tokens(220));
        let mut decoder = Decoder::load(&model, &options).unwrap();
        let whole = decoder.forward(&text).unwrap();
        for (prompt, step) in [(1, 100), (200, 1), (200, 20)] {
            let caches = caches(&model, &text[..prompt], &options);
            let logits = decode(&mut decoder, &caches, &text[prompt..], step);
            let error = largest_difference(&logits, &whole[prompt * VOCABULARY..]);
            assert!(error < 0.02, "after {prompt} tokens, in steps of {step}: off by {error}");
        }
    }
}

#[test]
fn the_same_cache_gives_the_same_bits_in_any_decoder() {
    let (model, text) = (Fixture::qwen3_5().open().unwrap(), tokens(220));
    for precision in [Precision::F32, Precision::Bf16] {
        let options = options(precision, 64);
        let run = |earlier: &[u32]| {
            let mut decoder = Decoder::load(&model, &options).unwrap();
            decoder.forward(earlier).unwrap();
            decode(&mut decoder, &caches(&model, &text[..200], &options), &text[200..], 7)
        };
        assert_eq!(on_threads(1, || run(&[])), on_threads(3, || run(&tokens(300))));
    }
}

#[test]
fn caches_have_the_lengths_that_the_config_gives() {
    let model = Fixture::qwen3_5().open().unwrap();
    let lengths = caches(&model, &tokens(5), &options(Precision::F32, 2)).into_iter().map(
        |cache| match cache {
            LayerCache::Kv { keys, values } => [keys.len(), values.len()],
            LayerCache::Recurrent { state, convolution } => [state.len(), convolution.len()],
        },
    );
    let expected = [[128, 96], [80, 80], [128, 96], [80, 80]];
    assert_eq!(lengths.collect::<Vec<_>>(), expected);
    assert_eq!([0, 1, 2, 3].map(|layer| model.config().cache_lengths(layer, 5)), expected);
}

#[test]
fn a_cache_that_is_partial_or_does_not_fit_is_refused() {
    let (model, options) = (Fixture::qwen3_5().open().unwrap(), options(Precision::F32, 64));
    let (short, long) =
        (caches(&model, &tokens(5), &options), caches(&model, &tokens(6), &options));
    let mut decoder = Decoder::load(&model, &options).unwrap();
    assert_refused(decoder.restore(0, &short[1]), &["layer 0"]);
    assert_refused(decoder.restore(4, &short[1]), &["layer 4"]);
    let empty = LayerCache::Recurrent { state: Vec::new(), convolution: Vec::new() };
    assert_refused(decoder.restore(2, &empty), &["layer 2"]);

    for layer in [0, 1, 3] {
        decoder.restore(layer, &short[layer]).unwrap();
    }
    assert_refused(decoder.forward(&[1]), &["layer 2", "not restored"]);
    decoder.restore(2, &short[2]).unwrap();
    decoder.restore(3, &long[3]).unwrap();
    assert_refused(decoder.forward(&[1]), &["layer 3", "another length"]);
}

#[test]
fn only_a_decoder_needs_the_lm_head() {
    let model = Fixture::llama().with(json!({"tie_word_embeddings": false})).open().unwrap();
    assert_refused(Decoder::load(&model, &options(Precision::F32, 8)), &["lm_head.weight"]);
}
