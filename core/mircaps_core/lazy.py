"""Public names that are imported when they are first used."""

import ast
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any


# `lazy-loader` only reaches a package's own submodules, and `mircaps` gathers names from six packages.
def lazy_names(module: str) -> tuple[Callable[[str], Any], Callable[[], list[str]]]:
    """A module's `__getattr__` and `__dir__`, for the names that it imports under `if TYPE_CHECKING`."""
    own = vars(sys.modules[module])
    blocks = [node for node in ast.parse(Path(own["__file__"]).read_bytes()).body if isinstance(node, ast.If)]
    imports = [node for block in blocks for node in block.body if isinstance(node, ast.ImportFrom)]
    homes = {each.asname or each.name: (str(node.module), each.name) for node in imports for each in node.names}

    def load(name: str) -> Any:
        if name not in homes:
            raise AttributeError(f"module {module!r} has no attribute {name!r}", name=name, obj=sys.modules[module])
        home, name_there = homes[name]
        return getattr(__import__(home, fromlist=[name_there]), name_there)

    return load, lambda: list(own["__all__"])
