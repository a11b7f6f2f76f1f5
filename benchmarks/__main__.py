"""List the benchmarks, or run one of them.

    python -m benchmarks
    python -m benchmarks speed/rule_speed
    python -m benchmarks learning/keeping assistants:0

Arguments after the name go to the benchmark.
"""

import ast
import difflib
import subprocess
import sys
from pathlib import Path

FOLDER = Path(__file__).parent


def find_benchmarks() -> dict[str, Path]:
    """The scripts by name. Files that only serve a benchmark have no ``__main__`` block."""
    return {
        f"{script.parent.name}/{script.stem}": script
        for script in sorted(FOLDER.glob("*/*.py"))
        if script.parent.name != "common" and '__name__ == "__main__"' in script.read_text("utf-8")
    }


def summary(script: Path) -> str:
    """The first line of a script's docstring. Importing the script would take seconds."""
    docstring = ast.get_docstring(ast.parse(script.read_text("utf-8"))) or ""
    return docstring.partition("\n")[0]


def print_list(benchmarks: dict[str, Path]) -> None:
    print("Run one with: python -m benchmarks NAME [ARGUMENTS]")
    width = max(map(len, benchmarks))
    for topic in sorted({script.parent for script in benchmarks.values()}):
        print(f"\n{summary(topic / '__init__.py')}")
        for name, script in benchmarks.items():
            if script.parent == topic:
                print(f"  {name:<{width}}  {summary(script)}")


def main(arguments: list[str]) -> int:
    benchmarks = find_benchmarks()
    if not arguments or arguments[0] in ("-h", "--help"):
        print_list(benchmarks)
        return 0

    name, *options = arguments
    if name not in benchmarks:
        closest = difflib.get_close_matches(name, benchmarks, n=1)
        hint = f"Did you mean {closest[0]}?" if closest else "`python -m benchmarks` lists them."
        print(f"There is no benchmark {name!r}. {hint}", file=sys.stderr)
        return 2

    module = f"benchmarks.{name.replace('/', '.')}"
    return subprocess.call([sys.executable, "-m", module, *options])


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
