"""The part of the connector that knows no framework."""

import random
import subprocess
import sys

import pytest
from kvferry._serving.blocks import Group
from kvferry._serving.messages import StepMetadata
from kvferry._serving.prefill_scheduler import PrefillScheduler
from kvferry._serving.requests import Request
from kvferry._serving.settings import Settings
from kvferry._serving.tickets import Inputs, SequenceIndex

SECRET = "0123456789abcdef"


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
        ({"tls_cert": "a", "ucx": "always"}, "on ucx"),
        (dict.fromkeys(["tls_cert", "tls_key", "tls_ca"], "/dev/zero"), "over 1 MiB"),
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


def test_a_streams_blocks_tile_the_prompt_and_end_between_blocks():
    rng = random.Random(1)
    for _ in range(300):
        tokens, sizes = rng.randrange(1, 3000), (rng.randrange(1, 40), rng.randrange(1, 40), 7)
        groups = {at: Group(size, append_only=at < 2) for at, size in enumerate(sizes)}
        table, metadata = [range(tokens)] * 3, StepMetadata()
        scheduler = PrefillScheduler(Settings(stream=True), groups, sizes, False)
        request = Request("r", "h", SequenceIndex(), False, tokens, lambda _: Inputs("c" * 32))
        scheduler.admit(request, metadata)
        for end in sorted(rng.choices(range(tokens + 1), k=5)):
            scheduler.schedule("r", end, lambda table=table: table, metadata)
        scheduler.finish("r", table, (), metadata)
        added = [new for _, new in metadata.blocks]
        assert [new.last for new in added] == [False] * (len(added) - 1) + [True]
        assert not any(2 in new.blocks.groups for new in added[:-1])
        for at, size in enumerate(sizes):
            ids = [id for new in added for id in new.blocks.groups.get(at, (0, []))[1]]
            assert ids == list(range(-(-tokens // size)))
