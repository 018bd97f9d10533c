"""`make bench`: run the benchmarks, and write docs/benchmarks.md and the README's table.

With module names as arguments only those are run, and the others keep their latest results.
"""

import sys

from bench.report import MODULES, measure, write_page

if unknown := set(sys.argv[1:]) - set(MODULES):
    sys.exit(f"There is no benchmark {min(unknown)}. The choices are: {', '.join(MODULES)}.")
for module in sys.argv[1:] or MODULES:
    measure(module)
write_page()
