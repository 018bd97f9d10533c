"""The second environment, for the trainers and the peers that need a newer Python."""

import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]


def hosts_python():
    """Return the path of its Python, or exit with the command that makes it."""
    python = ROOT / ".venv-hosts/bin/python"
    if not python.exists():
        sys.exit(f"{python} is missing. Make it with: make .venv-hosts/ready")
    return python
