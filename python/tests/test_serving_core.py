"""The part of the connector that knows no framework."""

import json
import random
import subprocess
import sys

import pytest
from kvferry._serving.settings import Settings
from kvferry._serving.streams import MOST_PARTS, Paging, family_key
from kvferry._serving.vouchers import SingleOffer, Voucher
from kvferry._serving.workers import Address

WORKERS = ((Address("127.0.0.1", 7000, "a" * 32),),)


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


def test_a_request_can_name_only_the_hosts_that_the_settings_allow(monkeypatch):
    hosts = "127.0.0.1", "192.0.2.7", "198.51.100.7"
    assert list(map(Settings().may_dial, hosts)) == [True, False, False]
    monkeypatch.setenv("KVFERRY_SECRET", "s")
    assert list(map(Settings().may_dial, hosts)) == [True, True, True]
    narrow = Settings(prefill_networks=["192.0.2.0/24"])
    assert list(map(narrow.may_dial, hosts)) == [False, True, False]


def test_parts_tile_the_prompt_and_end_between_blocks():
    rng = random.Random(1)
    for _ in range(500):
        tokens, block = rng.randrange(1, 1 << rng.randrange(1, 21)), rng.randrange(1, 600)
        *early, late = Paging((block, 7), (0,)).parts(tokens, [0, 1])
        assert [part.start for part in early] + [tokens] == [0] + [part.end for part in early]
        assert len(early) <= MOST_PARTS and all(part.start % block == 0 for part in early)
        assert (late.start, late.end, late.groups) == (0, tokens, (1,))


def test_a_voucher_survives_floats_and_a_router_that_keeps_four_fields(monkeypatch):
    single = Voucher(WORKERS, SingleOffer("b" * 32, 70, "c" * 32), "d" * 32, Paging((32,)))
    as_floats = json.loads(json.dumps(single.to_params("e", "r")), parse_int=float)
    assert Voucher.from_params(as_floats, Settings()) == single

    monkeypatch.setenv("KVFERRY_SECRET", "s")
    streamed = Voucher(WORKERS, None, family_key("id", "s"), Paging((32,), (0,)))
    params = streamed.to_params("e", "r")
    kept = {"remote_engine_id": params["remote_engine_id"], "remote_request_id": "id"}
    assert (
        Voucher.from_params(kept, Settings()) == Voucher.from_params(params, Settings()) == streamed
    )
    monkeypatch.setenv("KVFERRY_SECRET", "another")
    assert Voucher.from_params(kept, Settings()).family != streamed.family


def test_damaged_parameters_raise_nothing_but_value_errors():
    good = Voucher(WORKERS, SingleOffer("b" * 32, 70, "c" * 32), "d" * 32, Paging((32,), (0,)))
    junk = [None, -1, 0.5, 1e300, True, "", "[" * 9999, [], [[]], [[[1, 2, 3]]], {}, [9], "1"]
    refused = 0
    for value in junk:
        params = good.to_params("e", "r")
        own = params["kvferry"]
        damaged = [params | {"kvferry": own | {key: value}} for key in own]
        damaged += [params | {key: value} for key in params]
        for each in [*damaged, {"remote_engine_id": value, "remote_request_id": "r"}]:
            try:
                Voucher.from_params(each, Settings())
            except ValueError:
                refused += 1
    assert refused > 100
