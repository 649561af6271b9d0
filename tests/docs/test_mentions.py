"""What the manual names exists, and what exists is in the manual."""

import pkgutil
import re
from functools import cache
from urllib.parse import urlsplit

import pytest

from tests.docs import not_run
from tests.docs.commands import MIRCAPS, all_commands, find_command, options_of, spellings
from tests.docs.pages import CHECKOUT, PAGES, SOURCE_ROOTS, Page

MODULES = {"mircaps": CHECKOUT / "mircaps.py"} | {
    ".".join(path.relative_to(CHECKOUT / root).with_suffix("").parts).removesuffix(".__init__"): path
    for root in SOURCE_ROOTS
    for path in (CHECKOUT / root).rglob("*.py")
}
MANUAL = "\n".join(page.text for page in PAGES.values())
OPTION = re.compile(r"(?<![\w-])--[a-z][\w-]*")
# Of LMDeploy, llama.cpp, LLaVA and qwen-vl-finetune.
OTHER_PROGRAMS_OPTIONS = {"--enable-prefix-caching", "--ignore-eos", "--data_path", "--image_folder", "--dataset_use"}
FILE_SUFFIXES = {"csv", "html", "jpg", "json", "jsonl", "md", "parquet", "py", "svg", "toml", "txt", "yaml", "zip"}

each_page = pytest.mark.parametrize("page", PAGES.values(), ids=PAGES)


@cache
def source_text():
    return "\n".join(path.read_text(encoding="utf-8") for path in MODULES.values())


def wrong_in_command(mention):
    """The words of `mircaps fetch --again` or `fetch --again` that the command line does not know."""
    command, rest = find_command(mention.split()[1:])
    if hasattr(command, "commands") and rest and not rest[0].startswith("-"):
        return re.findall(r"^[a-z-]+$", rest[0])
    own = {option for _, each in all_commands(command) for option in options_of(each)}
    return [option for option in OPTION.findall(mention) if option not in own]


@each_page
def test_commands_and_options_in_the_text_exist(page):
    benchmarks = "\n".join(path.read_text() for path in CHECKOUT.glob("benchmarks/**/*.py"))
    known = {option for _, command in all_commands() for option in options_of(command)}
    known |= (
        OTHER_PROGRAMS_OPTIONS
        | set(OPTION.findall(benchmarks))
        | {f"--{name}" for name in re.findall(r'"([\w-]+)": \d', benchmarks)}
    )
    wrong = {}
    for span in page.code_spans:
        first = span.split()[0]
        if first == "mircaps" or first in MIRCAPS.commands:
            wrong[span] = wrong_in_command(f"mircaps {span.removeprefix('mircaps')}")
        elif first.startswith("--") or "benchmarks" in span:
            wrong[span] = [option for option in OPTION.findall(span) if option not in known]

    assert not {span: words for span, words in wrong.items() if words}


def test_commands_that_messages_suggest_exist():
    suggested = set(re.findall(r"(?:`|[Rr]un: )(mircaps [a-z][^`\"\n\\.]*)", source_text()))

    assert len(suggested) > 20
    assert not {mention: words for mention in suggested if (words := wrong_in_command(mention))}


def test_every_command_and_option_is_documented():
    named = set(OPTION.findall(MANUAL))

    assert not [name for name, _ in all_commands() if name.removeprefix("mircaps ") not in MANUAL]
    assert not [
        f"{name} {names[0]}"
        for name, command in all_commands()
        for names in spellings(command)
        if named.isdisjoint(names)
    ]


def test_the_variables_are_those_that_the_code_reads():
    tests = "\n".join(path.read_text(encoding="utf-8") for path in CHECKOUT.glob("tests/**/*.py"))
    read = set(re.findall(r'"(MIRCAPS_[A-Z_]+)"', source_text()))
    of_the_tests = set(re.findall(r'environ.get\("(MIRCAPS_[A-Z_]+)"', tests))

    assert set(re.findall(r"MIRCAPS_[A-Z_]+", MANUAL)) == read | of_the_tests


def resolves(name):
    try:
        pkgutil.resolve_name(name)
    except (ImportError, AttributeError) as error:
        # A module that needs an absent extra cannot be looked into.
        return isinstance(error, ImportError) and not error.name.startswith("mircaps")
    return True


@each_page
def test_python_names_exist(page):
    """A name may start at any package, as `tree.open_tree` does."""
    dotted = {found[0] for span in page.code_spans if (found := re.match(r"\w+(\.\w+)+(?=$|\()", span))}
    missing = []
    for name in dotted:
        first, *_, last = name.split(".")
        homes = [module.removesuffix(first) for module in MODULES if f".{module}".endswith(f".{first}")]
        if homes and last not in FILE_SUFFIXES and not any(resolves(home + name) for home in homes):
            missing.append(name)

    assert not missing


@each_page
def test_files_of_the_repository_exist(page):
    tops = "|".join([*SOURCE_ROOTS, "tests", "benchmarks"])
    paths = re.findall(rf"(?<![\w/.-])(?:{tops})/[\w/.]*\w", " ".join(page.code_spans))
    for name in re.findall(r"-m benchmarks\.(\w+)", page.text):
        paths.append(f"benchmarks/{name}" + ("/__main__.py" if (CHECKOUT / "benchmarks" / name).is_dir() else ".py"))

    assert not [path for path in paths if not (CHECKOUT / path).exists()]


@each_page
def test_links_lead_somewhere(page):
    for link in (link for link in map(urlsplit, page.links) if not link.scheme):
        target = page.path.parent / link.path if link.path else page.path
        assert target.exists(), link.path
        assert not link.fragment or link.fragment in Page(target).anchors, link.geturl()


def test_the_readme_links_every_page():
    linked = {(CHECKOUT / urlsplit(link).path) for link in PAGES["readme"].links}

    assert {page.path for name, page in PAGES.items() if name != "readme"} <= linked


def test_each_headline_ratio_is_on_the_page_that_its_row_links():
    rows = [line for line in PAGES["readme"].text.splitlines() if re.match(r"\|.*\dx\b", line)]

    assert rows
    for row in rows:
        page = Page(CHECKOUT / re.search(r"\((docs/[\w-]+\.md)", row)[1])
        ratios = re.compile(r"(?<![\d.])[\d.]+x\b")
        assert set(ratios.findall(row)) <= set(ratios.findall(page.text)), row


def test_nothing_is_excused_that_the_manual_no_longer_has():
    blocks = [block for page in PAGES.values() for block in page.blocks]
    scripts = "\n".join(block.text for block in blocks if block.language == "sh")

    assert not_run.BLOCKS.keys() <= {(block.path.name, block.first_line) for block in blocks}
    assert not [pattern for pattern in not_run.COMMANDS if not re.search(pattern, scripts, re.MULTILINE)]
