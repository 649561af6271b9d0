"""The command line, the functions of `mircaps` and the reference page say the same."""

import ast
import inspect
import re
import subprocess
import sys
from collections import Counter

import pytest

import mircaps
from mircaps_core.arguments import OPTIONS
from mircaps_core.printable import Printable
from tests.docs import api_page
from tests.docs.commands import MIRCAPS, all_commands
from tests.docs.pages import CHECKOUT, PAGES, SOURCE_ROOTS

CHOOSING = ("load_dataset", "caption", "ground", "assess", "view", "review", "export", "train", "evaluate", "publish")
# What only a program gives: functions to call back, the name of a subcommand, and what one command asks of another.
PYTHON_ONLY = {
    "add": {"sample"},
    "caption": {"announce", "confirm"},
    "edit": {"pack", "saved"},
    "eval": {"task"},
    "export": {"filters"},
    "fetch": {"on_outcome"},
    "ground": {"announce", "confirm"},
    "publish": {"shard_bytes"},
    "train": {"kind"},
    "undo": {"pack", "saved"},
}

each_command = pytest.mark.parametrize("name", MIRCAPS.commands)


def function_of(name):
    return getattr(mircaps, {"eval": "evaluate"}.get(name, name))


def options_of(name):
    """A summary's fields take the place of `--json`."""
    commands = (command for _, command in all_commands(MIRCAPS.commands[name]))
    return [option for command in commands for option in command.params if option.name != "as_json"]


@each_command
def test_a_commands_options_are_its_functions_keywords(name):
    keywords = inspect.signature(function_of(name)).parameters

    assert {option.name for option in options_of(name)} == keywords.keys() - PYTHON_ONLY.get(name, set())
    defaults = {option.name: (option.default, keywords[option.name].default) for option in options_of(name)}
    given = {option.name for option in options_of(name) if not option.required}
    assert not {
        each: (ours, theirs)
        for each, (ours, theirs) in defaults.items()
        if each in given and (ours or None) != (theirs or None)
    }


@each_command
def test_a_commands_function_returns_a_summary_that_prints(name):
    returned = inspect.signature(function_of(name)).return_annotation

    kinds = getattr(returned, "__args__", [returned])
    assert all(issubclass(kind, Printable | str) for kind in kinds)


@pytest.mark.parametrize("name", api_page.functions())
def test_help_describes_every_keyword(name):
    function = getattr(mircaps, name)
    parameters = inspect.signature(function).parameters.values()

    keywords = [each.name for each in parameters if each.kind == each.KEYWORD_ONLY and each.name != "root"]
    assert not [each for each in keywords if not re.search(rf"^ +{each}: |`{each}`", function.__doc__, re.MULTILINE)]
    assert all(each.annotation is not each.empty and each.kind != each.VAR_KEYWORD for each in parameters)


@pytest.mark.parametrize("name", CHOOSING)
def test_the_filters_are_spelt_the_same_everywhere(name):
    assert OPTIONS.keys() <= inspect.signature(getattr(mircaps, name)).parameters.keys()
    if name != "load_dataset":
        spelt = {option.name: option.opts for option in options_of({"evaluate": "eval"}.get(name, name))}
        assert not [option for keyword, option in OPTIONS.items() if option not in spelt[keyword]]
    with pytest.raises(TypeError, match=r"no keyword 'source'\. Did you mean 'sources'"):
        getattr(mircaps, name)(source="cub")


def test_the_reference_has_todays_signatures():
    assert api_page.PAGE.read_text(encoding="utf-8") == api_page.current_text(), "run: python -m tests.docs.api_page"
    assert not [name for name, option in OPTIONS.items() if f"| `{name}` | `{option}` |" not in PAGES["api"].text]


def test_the_manual_imports_mircaps_alone_but_on_the_page_about_extending_it():
    pages = (page for name, page in PAGES.items() if name != "architecture")

    assert not [
        str(block) for page in pages for block in page.blocks if re.search(r"(from|import) mircaps_", block.text)
    ]


def test_importing_mircaps_loads_no_other_library():
    code = "import sys; before = set(sys.modules); import mircaps; print(*set(sys.modules) - before)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()

    assert {name.partition(".")[0] for name in loaded} - sys.stdlib_module_names == {"mircaps", "mircaps_core"}


def test_no_class_name_is_defined_twice():
    trees = (ast.parse(path.read_bytes()) for root in SOURCE_ROOTS for path in (CHECKOUT / root).rglob("*.py"))

    names = Counter(node.name for tree in trees for node in tree.body if isinstance(node, ast.ClassDef))
    assert not [name for name, count in names.items() if count > 1]
