"""The part of the connector that knows no framework."""

import json
import random
import subprocess
import sys
from dataclasses import replace

import pytest
from kvferry._serving.settings import Settings
from kvferry._serving.streams import MOST_PARTS, Inputs, Paging, family_key
from kvferry._serving.vouchers import SingleOffer, Voucher
from kvferry._serving.workers import Address

WORKERS = ((Address("127.0.0.1", 7000, "a" * 32),),)
INPUTS, SECRET = Inputs("c" * 32, media="e" * 32), "0123456789abcdef"


@pytest.fixture(autouse=True)
def no_secret(monkeypatch):
    monkeypatch.delenv("KVFERRY_SECRET", raising=False)


def test_it_imports_no_framework():
    script = """
import importlib, pkgutil, sys, kvferry._serving as core
for module in pkgutil.iter_modules(core.__path__):
    importlib.import_module(f"kvferry._serving.{module.name}")
assert "kvferry._serving.sender" in sys.modules and not {"vllm", "torch"} & sys.modules.keys()"""
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"lease": 5}, "no setting 'lease'"),
        ({"checksum": "false"}, "must be a bool"),
        ({"host": "0.0.0.0"}, "address at which"),
        ({"host": "prefill-0"}, "an IP address, a network or auto"),
        ({"host": "auto"}, "KVFERRY_SECRET"),
        ({"codec": "zip"}, "is not a codec"),
        ({"codec": "int4", "ucx": "always"}, "on ucx"),
        ({"ucx": "yes"}, "auto, never or always"),
        ({"lease_s": 0}, "at least"),
        ({"timeout_s": float("nan")}, "at least"),
        ({"port": 70000}, "65535"),
        ({"tls_cert": "a"}, "all of"),
        ({"tls_cert": "/none", "tls_key": "/none", "tls_ca": "/none"}, "/none"),
        ({"timings_file": "/none/such"}, "/none/such"),
        ({"prefill_networks": ["near"]}, "near"),
    ],
)
def test_wrong_settings_are_refused_in_one_line(settings, cause):
    with pytest.raises(ValueError, match=cause) as refusal:
        Settings.of(settings)
    assert "\n" not in str(refusal.value)


def test_a_short_secret_is_refused(monkeypatch):
    monkeypatch.setenv("KVFERRY_SECRET", SECRET[1:])
    with pytest.raises(ValueError, match="at least 16 bytes"):
        Settings.of({})


def parameters(host, secret, streamed):
    """As a router passes them on."""
    single = None if streamed else SingleOffer("b" * 32, 70)
    voucher = Voucher(((Address(host, 7000, "a" * 32),),), single, "d" * 32, Paging((32,)), INPUTS)
    params = voucher.to_params("e", "r", secret)
    return (
        {it: params[it] for it in ("remote_engine_id", "remote_request_id")} if streamed else params
    )


def is_dialled(params, **settings):
    try:
        return bool(Voucher.from_params(params, Settings(**settings)))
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
    changes = [("192.0.2.7", "192.0.2.8"), ("7000", "22"), *[("c" * 32, "f" * 32)] * (not streamed)]
    assert not any(is_dialled(json.loads(text.replace(*change))) for change in changes)


def test_another_protocol_version_is_refused_by_name():
    params = parameters("127.0.0.1", None, streamed=False)
    params["kvferry"]["version"] = 2
    with pytest.raises(ValueError, match=r"protocol version: \d+ here, 2 there"):
        Voucher.from_params(params, Settings())


def test_parts_tile_the_prompt_and_end_between_blocks():
    rng = random.Random(1)
    for _ in range(500):
        tokens, block = rng.randrange(1, 1 << rng.randrange(1, 21)), rng.randrange(1, 600)
        *early, late = Paging((block, 7), (0,)).parts(tokens, [0, 1])
        assert [part.start for part in early] + [tokens] == [0] + [part.end for part in early]
        assert len(early) <= MOST_PARTS and all(part.start % block == 0 for part in early)
        assert (late.start, late.end, late.groups) == (0, tokens, (1,))


def test_a_voucher_survives_floats_and_a_router_that_keeps_four_fields(monkeypatch):
    monkeypatch.setenv("KVFERRY_SECRET", SECRET)
    single = Voucher(WORKERS, SingleOffer("b" * 32, 70), "d" * 32, Paging((32,)), INPUTS)
    as_floats = json.loads(json.dumps(single.to_params("e", "r", SECRET)), parse_int=float)
    assert Voucher.from_params(as_floats, Settings()) == single

    streamed = Voucher(WORKERS, None, family_key("id", SECRET), Paging((32,), (0,)), INPUTS)
    params = streamed.to_params("e", "r", SECRET)
    kept = {"remote_engine_id": params["remote_engine_id"], "remote_request_id": "id"}
    assert Voucher.from_params(params, Settings()) == streamed
    assert Voucher.from_params(kept, Settings()) == replace(streamed, inputs=None)
    assert family_key("id", "another") != streamed.family


def test_damaged_parameters_raise_nothing_but_value_errors():
    good = Voucher(WORKERS, SingleOffer("b" * 32, 70), "d" * 32, Paging((32,), (0,)), INPUTS)
    junk = [None, -1, 0.5, 1e300, True, "", "[" * 9999, [], [[]], [[[1, 2, 3]]], {}, [9], "1"]
    refused = 0
    for value in junk:
        params = good.to_params("e", "r", SECRET)
        own = params["kvferry"]
        damaged = [params | {"kvferry": own | {key: value}} for key in own]
        damaged += [params | {key: value} for key in params]
        for each in [*damaged, {"remote_engine_id": value, "remote_request_id": "r"}]:
            try:
                Voucher.from_params(each, Settings())
            except ValueError:
                refused += 1
    assert refused > 100
