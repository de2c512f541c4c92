import socket
import sys

import pytest
from support import run

pytestmark = pytest.mark.slow

PROVOKE = """
import sys, jax
from meshfit.cluster import hosts

jax.distributed.initialize(sys.argv[1], 1, 0, coordinator_bind_address=sys.argv[1])
store = hosts.client()
for ask in (lambda: store.blocking_key_value_get("a", 1), lambda: store.key_value_try_get("a")):
    try:
        ask()
    except jax.errors.JaxRuntimeError as error:
        print(hosts.is_timeout(error))
"""
TOO_LATE = "import sys, jax, meshfit; jax.devices(); meshfit.initialize(sys.argv[1], 2, 1)"


def free_address():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return f"127.0.0.1:{probe.getsockname()[1]}"


def test_a_wait_that_runs_out_is_told_from_other_failures():
    assert run([sys.executable, "-c", PROVOKE, free_address()]).stdout.split() == ["True", "False"]


def test_joining_after_jax_has_started_gets_the_fix():
    result = run([sys.executable, "-c", TOO_LATE, free_address()], status=1)
    assert "Call meshfit.initialize() at the top" in result.stderr
