"""What an operator would point at a real pair: the dashboard, the alerts and `kvferry doctor`."""

import json
import re
import shutil
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pytest
import yaml
from processes import Http

MONITORING = Path(__file__).parents[2] / "examples" / "monitoring"


def assert_every_query_finds_series(servers: Sequence[Http], folder: Path) -> None:
    """Prometheus evaluates them on the servers' series, as if each had risen to its value."""
    if not (promtool := shutil.which("promtool")):
        pytest.skip("needs promtool, from Prometheus")
    series = []
    for index, server in enumerate(servers):
        lines = re.findall(
            r"^(\w+:kvferry_\w+\{)(.*) (\S+)$", server.call("/metrics"), re.MULTILINE
        )
        for name, labels, value in lines:
            named = f'{name}instance="{index}",{labels}'
            series.append({"series": named, "values": f"0+{float(value):f}x20"})
    panels = json.loads((MONITORING / "dashboard.json").read_text())["panels"]
    queries = [target["expr"] for panel in panels for target in panel["targets"]]
    rules = yaml.safe_load((MONITORING / "alerts.yaml").read_text())["groups"][0]["rules"]
    checks = []
    for query in queries + [rule["expr"] for rule in rules]:
        query = query.replace("$instance", ".*").replace("$__rate_interval", "5m")
        counted = f"count({re.sub(r'> [0-9.]+$', '', query)}) > bool 0"
        checks.append({"expr": counted, "eval_time": "20m", "exp_samples": [{"value": 1}]})
    tests = {"tests": [{"interval": "1m", "input_series": series, "promql_expr_test": checks}]}
    (folder / "queries.yaml").write_text(json.dumps(tests))
    subprocess.run([promtool, "test", "rules", folder / "queries.yaml"], check=True)


def doctor(prefill: Http, decode: Http) -> dict[str, Any]:
    """Each finding by name, with its remedy if it has one. `fit` is what the exit status says."""
    command = [sys.executable, "-m", "kvferry", "doctor", "--json"]
    command += ["--prefill", prefill.url, "--decode", decode.url]
    ran = subprocess.run(command, capture_output=True, text=True, check=False)
    assert ran.stdout and ran.returncode in (0, 1), ran.stderr
    found: dict[str, Any] = {"fit": ran.returncode == 0}
    for check in json.loads(ran.stdout)["checks"]:
        found[check["name"]] = f"{found.get(check['name'], '')}{check['found']} -> {check['fix']}\n"
    return found
