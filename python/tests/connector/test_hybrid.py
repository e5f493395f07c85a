"""A model with recurrent state, whose CPU kernels take only bf16. So the bytes are compared."""

import torch
from processes import eventually, prompt, running
from servers import RECORDING, assert_every_byte_arrived, assert_same_output, vllm


def test_every_byte_of_state_and_cache_arrives_through_the_lossless_codec(saved, tmp_path):
    model = saved("qwen3_5_text", torch.bfloat16)
    connector = RECORDING | {"kv_connector_extra_config": {"codec": "lossless", "same_host": False}}
    flags = "--dtype bfloat16 --max-model-len 1024 --no-enable-prefix-caching"
    logs = [tmp_path / name for name in ("prefill.log", "decode.log")]
    servers = [vllm(model, log, flags, connector, RECORDINGS=str(tmp_path)) for log in logs]
    with running(*servers) as (prefill, decode):
        lengths = 2, 40, 97, 600
        for length in (1, *lengths):
            tokens = prompt(length, seed=length)
            split = decode.complete(tokens, max_tokens=2, kv_transfer_params=prefill.offer(tokens))
            assert_same_output(split, decode.complete(tokens, max_tokens=2), tolerance=0.15)
        assert decode.prompt_tokens("external_kv_transfer") == sum(lengths) - len(lengths)
        assert decode.metric("kvferry_wire_bytes_total") < decode.metric("kvferry_bytes_total")
        eventually(
            "all pages are free", lambda: not (prefill.holds_pages() or decode.holds_pages())
        )

    assert_every_byte_arrived(tmp_path, [length - 1 for length in lengths])
