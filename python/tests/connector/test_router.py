"""The `kv_transfer_params` that a router carries."""

import json
from dataclasses import replace

import pytest

pytest.importorskip("vllm", reason="needs vLLM: see .ci/vllm-env")

from kvferry._serving.settings import Settings
from kvferry._serving.tickets import Inputs, request_key
from kvferry._serving.transfer_params import Answer, TransferParams
from kvferry._serving.workers import Address
from kvferry.vllm._router import from_router, to_router

SECRET, ANSWER = "0123456789abcdef", Answer(70, Inputs("c" * 32, media="e" * 32))
PARAMS = TransferParams(((Address("127.0.0.1", 7000, "a" * 32),),), (32,), False, "d" * 32, ANSWER)


@pytest.fixture(autouse=True)
def no_secret(monkeypatch):
    monkeypatch.delenv("KVFERRY_SECRET", raising=False)


def parameters(host, secret, streamed):
    """As a router passes them on."""
    workers = ((Address(host, 7000, "a" * 32),),)
    params = to_router(replace(PARAMS, workers=workers, streamed=streamed), "e", "r", secret)
    return (
        {it: params[it] for it in ("remote_engine_id", "remote_request_id")} if streamed else params
    )


def is_dialled(params, **settings):
    try:
        return bool(from_router(params, "r", Settings(**settings)))
    except ValueError as error:
        assert "outside prefill_networks" in str(error)
        return False


@pytest.mark.parametrize("streamed", [False, True])
def test_decode_connects_only_where_its_fleet_or_its_settings_say(monkeypatch, streamed):
    def dialled(signed_with, **settings):
        hosts = "127.0.0.1", "192.0.2.7", "198.51.100.7"
        return [is_dialled(parameters(it, signed_with, streamed), **settings) for it in hosts]

    near = {"prefill_networks": ["192.0.2.0/24"]}
    for settings in {}, {"allow_unauthenticated": True}, {"tls_cert": "c"}:
        assert dialled(None, **settings) == [True, False, False]
    assert dialled(None, **near) == [False, True, False]
    monkeypatch.setenv("KVFERRY_SECRET", SECRET)
    assert dialled(SECRET) == [True] * 3
    assert dialled(None) == dialled("another fleet's secret") == [False] * 3
    assert dialled(SECRET, **near) == dialled(None, **near) == [False, True, False]

    text = json.dumps(parameters("192.0.2.7", SECRET, streamed))
    changes = [("192.0.2.7", "192.0.2.8"), ("7000", "22")]
    assert not any(is_dialled(json.loads(text.replace(*change))) for change in changes)


def test_another_protocol_version_is_refused_by_name():
    params = parameters("127.0.0.1", None, streamed=False)
    params["kvferry"]["version"] = 2
    with pytest.raises(ValueError, match=r"protocol version: \d+ here, 2 there"):
        from_router(params, "r", Settings())


def test_they_survive_floats_and_a_router_that_keeps_four_fields(monkeypatch):
    monkeypatch.setenv("KVFERRY_SECRET", SECRET)
    as_floats = json.loads(json.dumps(to_router(PARAMS, "e", "r", SECRET)), parse_int=float)
    assert from_router(as_floats, "any", Settings()) == PARAMS

    streamed = replace(PARAMS, streamed=True, key=request_key("id", SECRET))
    fields = to_router(streamed, "e", "r", SECRET)
    kept = {"remote_engine_id": fields["remote_engine_id"], "remote_request_id": "id"}
    assert from_router(fields, "id", Settings()) == streamed
    assert from_router(kept, "id", Settings()) == replace(streamed, answer=None)
    assert request_key("id", "another") != streamed.key
    with pytest.raises(ValueError, match="do not name this request"):
        from_router(kept, "other", Settings())


def test_damaged_parameters_raise_nothing_but_value_errors():
    junk = [None, -1, 0.5, 1e300, True, "", "[" * 9999, [], [[]], [[[1, 2, 3]]], {}, [9], "1"]
    refused = 0
    for value in junk:
        params = to_router(PARAMS, "e", "r", SECRET)
        own = params["kvferry"]
        damaged = [params | {"kvferry": own | {key: value}} for key in own]
        damaged += [params | {key: value} for key in params]
        for each in [*damaged, {"remote_engine_id": value, "remote_request_id": "r"}]:
            try:
                from_router(each, "r", Settings())
            except ValueError:
                refused += 1
    assert refused > 100
