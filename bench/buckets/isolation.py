"""Keeping the clients of a benchmark away from everything but its own server."""

import os
import sys
from pathlib import Path

from support.servers import cloud_variables

ISOLATION = {
    "AWS_EC2_METADATA_DISABLED": "true",
    "LITDATA_DISABLE_VERSION_CHECK": "1",
    "NO_PROXY": "127.0.0.1",
}


def isolate(module, python=sys.executable):
    """Start again with only loopback, and none of the user's keys, unless that has been done."""
    has_routes = len(Path("/proc/net/route").read_text().splitlines()) > 1
    if has_routes or not ISOLATION.items() <= os.environ.items():
        unwanted = *cloud_variables(), *(n for n in os.environ if n.startswith("LIGHTNING_"))
        environment = {n: v for n, v in os.environ.items() if n not in unwanted} | ISOLATION
        inside = 'ip link set lo up && exec "$@"', "-", python, "-m", module
        os.execvpe("unshare", ["unshare", "-rn", "sh", "-c", *inside, *sys.argv[1:]], environment)
