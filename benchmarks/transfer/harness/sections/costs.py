"""What the safeguards cost. They have no target."""

import shlex
import tempfile
from pathlib import Path

from .. import kvferry
from ..processes import output_of
from ..report import Targets, print_speeds
from ..workload import Plan


def costs(plan: Plan, _: Targets) -> None:
    """the checksum and TLS"""
    with tempfile.TemporaryDirectory() as folder:
        variants = {
            "TCP": kvferry.TCP,
            "TCP, checksum": (*kvferry.TCP, "--checksum"),
            "TCP, TLS": (*kvferry.TCP, *_make_certificates(Path(folder))),
            "Shared memory": kvferry.SHARED,
            "Shared memory, checksum": (*kvferry.SHARED, "--checksum"),
        }
        results = {
            name: kvferry.bench("fragmented", plan.requests(), *flags)
            for name, flags in variants.items()
        }
    print_speeds("The checksum and TLS, fragmented", plan.tokens, results)


def _make_certificates(folder: Path) -> list[str]:
    """Makes an authority and a certificate from it, and returns the flags that name them."""
    ca, ca_key, cert, key = (str(folder / name) for name in ("ca", "ca.key", "cert", "key"))
    issue = shlex.split(
        "openssl req -x509 -days 1 -noenc -newkey ec -pkeyopt ec_paramgen_curve:P-256"
    )
    output_of([*issue, "-subj", "/CN=authority", "-out", ca, "-keyout", ca_key])
    leaf = shlex.split("-addext basicConstraints=CA:FALSE -addext subjectAltName=IP:127.0.0.1")
    signer = ["-CA", ca, "-CAkey", ca_key]
    output_of([*issue, *leaf, *signer, "-subj", "/CN=peer", "-out", cert, "-keyout", key])
    return ["--tls-ca", ca, "--tls-cert", cert, "--tls-key", key]
