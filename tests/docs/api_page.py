"""The list of functions in docs/api.md. After changing a signature, run: python -m tests.docs.api_page"""

import inspect
import textwrap

import mircaps
from mircaps_core.arguments import RowKeywords
from tests.docs.pages import CHECKOUT

PAGE = CHECKOUT / "docs" / "api.md"
_MARK = "<!-- Written by: python -m tests.docs.api_page -->\n"


def functions():
    return {name: value for name in mircaps.__all__ if inspect.isfunction(value := getattr(mircaps, name))}


def _entry(name, function):
    signature = inspect.signature(function)
    filters = RowKeywords.__annotations__.keys()
    shared = {*filters, "split"} if filters <= signature.parameters.keys() else set()
    own = [
        each.replace(annotation=each.empty, default=_shown(each.default))
        for each in signature.parameters.values()
        if each.name not in shared or each.kind != each.KEYWORD_ONLY
    ]
    own += [inspect.Parameter("selection", inspect.Parameter.VAR_KEYWORD)] * bool(shared)
    call = f"`mircaps.{name}{inspect.Signature(own)}`".replace("=Ellipsis", "=...")
    summary = inspect.getdoc(function).partition("\n\n")[0]
    return f"\n### {name}\n\n" + "\n\n".join(textwrap.fill(text, 120) for text in (call, summary)) + "\n"


def _shown(default):
    plain = default is inspect.Parameter.empty or isinstance(default, str | int | float | tuple | None)
    return default if plain else ...


def current_text():
    written = PAGE.read_text(encoding="utf-8").partition(_MARK)[0]
    return written + _MARK + "".join(_entry(*item) for item in functions().items())


if __name__ == "__main__":
    PAGE.write_text(current_text(), encoding="utf-8")
