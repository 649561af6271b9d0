"""Somebody who follows a page to the letter, from its first block to its last."""

import io
import re
import sys
from contextlib import ExitStack, redirect_stdout
from pathlib import Path

import pytest

from mircaps_cli.main import main
from tests.docs import commands, not_run
from tests.docs.pages import CHECKOUT
from tests.docs.shell import interpret
from tests.standins.chat_server import ChatServer

_MODEL_SERVER = re.compile(r"http://[\w.-]+:\d+/v1")
_DURATION = re.compile(r"\d+ seconds?")


class Reader(ExitStack):
    """Works in the current directory. Each model server that an example names is a stand-in that `respond` answers."""

    def __init__(self, respond):
        super().__init__()
        self._respond, self._before, self.servers = respond, {}, {}
        # What the Python blocks defined, and each `mircaps` command line with what it printed.
        self.names, self.printed = {"__name__": "__main__"}, {}
        self._last_printed = ""

    def before(self, text, action):
        """Do what the page leaves to the reader, before the first command or Python block that has this text."""
        self._before[text] = action

    def follow(self, page, **handlers):
        """`handlers` take, by language, the blocks that are to be saved and not run."""
        handlers = {"sh": self.run_shell, "python": self.run_python, "output": self.compare} | handlers
        for block in page.blocks:
            if (page.path.name, block.first_line) in not_run.BLOCKS:
                if block.language == "sh":
                    interpret(block.text, check_unrun)
                continue
            assert block.language in handlers, f"{block}: feed this block to the product, or list it in not_run.py"
            try:
                handlers[block.language](block)
            except BaseException as error:
                error.add_note(f"in the example at {block}")
                raise
        assert not self._before, f"{page.path.name} no longer has {list(self._before)}"

    def output(self, start):
        """What the last command that starts so printed."""
        return [text for line, text in self.printed.items() if line.startswith(start)][-1]

    def compare(self, block):
        """An `output` block is what the last command or Python block printed. `...` stands for any text."""
        printed = self._last_printed.replace(str(Path.cwd()), "/data").strip()
        shown, actual = (_DURATION.sub("a while", text) for text in (block.text.strip(), printed))
        pattern = ".*".join(map(re.escape, shown.split("...")))
        assert re.fullmatch(pattern, actual, re.DOTALL), f"{block}: the output is now:\n{printed}"

    def run_shell(self, block):
        interpret(self._with_stand_ins(block.text), self._execute)

    def run_python(self, block):
        self._prepare(block.text)
        # The blank lines make a traceback point into the page.
        code = compile("\n" * block.line + self._with_stand_ins(block.text), block.path, "exec")
        with redirect_stdout(io.StringIO()) as stdout:
            exec(code, self.names)
        self._last_printed = stdout.getvalue()

    def _execute(self, words):
        line = " ".join(words)
        self._prepare(line)
        if not_run.is_listed(words):
            if words[0] == "yolo":
                assert Path(words[1].removeprefix("cfg=")).is_file()
            return check_unrun(words)
        assert words[0] == "mircaps", f"`{line}` is neither run nor listed in not_run.py"
        self.printed[line] = self._last_printed = _mircaps(words)
        return self.printed[line]

    def _prepare(self, example):
        for text in [text for text in self._before if text in example]:
            self._before.pop(text)()

    def _with_stand_ins(self, text):
        for address in set(_MODEL_SERVER.findall(text)) - self.servers.keys():
            self.servers[address] = self.enter_context(ChatServer(self._respond))
        return _MODEL_SERVER.sub(lambda found: self.servers[found[0]].url, text)


class _Keyboard(io.StringIO):
    def isatty(self):
        return True


def _mircaps(words):
    """Run the command in this process, at a terminal where every question gets a yes. Gives what it printed."""
    stdout = io.TextIOWrapper(io.BytesIO(), encoding="utf-8", write_through=True)
    with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit) as ended:
        for name, value in {"argv": words, "stdin": _Keyboard("y\n" * 20), "stdout": stdout}.items():
            patch.setattr(sys, name, value)
        main()
    printed = stdout.buffer.getvalue().decode()
    assert not ended.value.code, f"$ {' '.join(words)}\n{printed}{ended.value.code}"
    return printed


def _has_option(benchmark, option):
    """Some benchmarks make their options from a table of names."""
    return re.search(f'"(--)?{option.removeprefix("--")}"', benchmark)


def check_unrun(words):
    """What can be known of a command without running it. It prints nothing."""
    for at, word in enumerate(words):
        if word in ("mircaps", "mircaps_cli"):
            commands.parse(words[at + 1 :])
        elif found := re.fullmatch(r"benchmarks[./](\w+)(\.py)?", word):
            place = CHECKOUT / "benchmarks" / found[1]
            source = (place / "__main__.py" if place.is_dir() else place.with_suffix(".py")).read_text()
            unknown = [option for option in re.findall(r"--[\w-]+", " ".join(words)) if not _has_option(source, option)]
            assert not unknown, f"{word} has no option {unknown}"
    return ""
