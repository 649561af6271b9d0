"""A command in a process of its own, which meets a fault at one of its operations.

An operation is a change to the file system that Python audits, or a send on a socket. Writes, those of pyarrow, torch
and safetensors included, are reached through the kernel's limit on the size of a file.
"""

import errno
import gc
import multiprocessing
import os
import resource
import signal
import socket
import sys
import threading
import traceback
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import pytest

from mircaps_cli.main import main
from mircaps_core import errors
from tests.standins.hosts import refuse_other_machines
from tests.standins.sources import unpin

# On a small file system such as a tmpfs, the disk is filled for real.
SMALL_DISK = os.environ.get("MIRCAPS_SMALL_DISK")

_CREATING = {"open", "os.mkdir", "os.symlink", "os.link"}
_CHANGING = {*_CREATING, "os.rename", "os.remove", "os.rmdir", "os.truncate"}

# Each child is forked from a server that has imported these once. One that is missing only costs time.
_PRELOADED = """
    pytest datasets pydantic.main pydantic.types pydantic.fields pydantic.type_adapter typer.rich_utils
    PIL.JpegImagePlugin PIL.PngImagePlugin PIL.TiffImagePlugin PIL.WebPImagePlugin PIL.GifImagePlugin
    mircaps_cli.main mircaps_fetch.adding mircaps_fetch.fetch_run mircaps_fetch.restoring.run mircaps_card.exports
    mircaps_card.publishing.versions mircaps_card.publishing.hub mircaps_assess.assessing mircaps_assess.review
    mircaps_assess.view mircaps_assess.evaluation.captions mircaps_assess.evaluation.detection
    mircaps_build.captioning.run mircaps_build.grounding.run mircaps_build.training.fitting peft transformers.trainer
    transformers.models.idefics3.modeling_idefics3 transformers.models.idefics3.processing_idefics3
    transformers.models.rt_detr.modeling_rt_detr transformers.models.llama.modeling_llama
"""
_CONTEXT = multiprocessing.get_context("forkserver")


@dataclass(frozen=True)
class Kill:
    """Death just before operation `at`; or with `torn`, in the next write that takes a file past so many bytes."""

    at: int
    torn: int | None = None

    def strike(self, number, _event, _name, _parent):
        if number == self.at and self.torn is None:
            os.kill(os.getpid(), signal.SIGKILL)
        elif number == self.at:
            _limit_files(self.torn)


@dataclass(frozen=True)
class FullDisk:
    """From operation `at` no file grows past `room` bytes, and with no room none is made.

    There is room again from the next operation if `brief`, or once a file whose name ends `until_deleted` goes.
    """

    at: int
    room: int = 0
    brief: bool = False
    until_deleted: str | None = None

    def strike(self, number, event, name, _parent):
        if number == self.at:
            _fill_small_disk(self.room) if SMALL_DISK else _limit_files(self.room)
        deleted = self.until_deleted and event == "os.remove" and name.endswith(self.until_deleted)
        if deleted or (self.brief and number > self.at):
            free_small_disk() if SMALL_DISK else _limit_files(resource.RLIM_INFINITY)
        elif number >= self.at and event == "create" and not (self.room or SMALL_DISK):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


@dataclass(frozen=True)
class Pause:
    """No operation from `at` on happens until `Process.finish`."""

    at: int

    def strike(self, number, _event, _name, parent):
        if number == self.at:
            parent.send(None)
            parent.recv()


@dataclass(frozen=True)
class Ended:
    code: int
    output: str
    operations: list[str]


class Process:
    def __init__(self, arguments, fault=None):
        _CONTEXT.set_forkserver_preload(_PRELOADED.split())
        self._channel, theirs = _CONTEXT.Pipe()
        self._output, their_output = _CONTEXT.Pipe(duplex=False)
        self._child = _CONTEXT.Process(target=_child, args=(arguments, fault, dict(os.environ), theirs, their_output))
        self._child.start()
        theirs.close()
        their_output.close()

    def wait(self, seconds=None):
        """Until it pauses or ends."""
        self._channel.poll(seconds)

    def finish(self):
        with suppress(OSError):
            self._channel.send(None)
        operations = None
        with suppress(EOFError, OSError):
            while operations is None:
                if not self._channel.poll(300):
                    self._child.kill()
                    pytest.fail("the command hangs")
                operations = self._channel.recv()
        with self._channel, self._output, open(self._output.fileno(), errors="replace", closefd=False) as output:
            text = output.read()
        self._child.join()
        return Ended(self._child.exitcode, text, operations or [])


def run(arguments, fault=None):
    return Process(arguments, fault).finish()


def free_small_disk():
    if SMALL_DISK:
        Path(SMALL_DISK, "ballast").unlink(missing_ok=True)


def _fill_small_disk(room):
    status = os.statvfs(SMALL_DISK)
    with open(Path(SMALL_DISK, "ballast"), "ab") as file, suppress(OSError):
        os.posix_fallocate(file.fileno(), file.tell(), status.f_bavail * status.f_frsize - room)


def _limit_files(size):
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY))


def _child(arguments, fault, environment, parent, output):
    gc.freeze()  # a collection would copy every page of the server
    for stream in (1, 2):
        os.dup2(output.fileno(), stream)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL if isinstance(fault, Kill) else signal.SIG_IGN)
    sys.dont_write_bytecode = True
    os.environ.clear()
    os.environ.update(environment)
    _use_stand_ins(pytest.MonkeyPatch())
    operations = _watch(fault, parent)
    sys.argv = ["mircaps", *arguments]
    try:
        main()
    except Exception:
        traceback.print_exc()
        sys.exit(1)
    finally:
        parent.send(operations)


def _watch(fault, parent):
    operations, turn, top = [], threading.RLock(), os.getcwd()

    def operation(event, name):
        with turn:
            operations.append(f"{event} {name}")
            if fault:
                fault.strike(len(operations) - 1, event, name, parent)

    def audit(event, details):
        if event not in _CHANGING or isinstance(details[0], int):
            return
        if event == "open" and not details[2] & (os.O_WRONLY | os.O_RDWR):
            return
        path = os.path.abspath(os.fsdecode(details[event in ("os.rename", "os.symlink", "os.link")]))
        if path.startswith(top):
            operation("create" if event in _CREATING and not os.path.lexists(path) else event, path[len(top) + 1 :])

    def counted(send):
        return lambda *arguments: operation("send", "") or send(*arguments)

    sys.addaudithook(audit)
    socket.socket.send, socket.socket.sendall = counted(socket.socket.send), counted(socket.socket.sendall)
    return operations


def _use_stand_ins(patch):
    """What the parent's fixtures patch in its own process, and what the libraries read once, on import."""
    import datasets
    from huggingface_hub import constants

    from mircaps_build import perception
    from tests.build.grounding.stand_ins import ColourSegmenter

    refuse_other_machines(patch)
    unpin(patch)
    patch.setattr(perception, "open_segmenter", lambda *_: ColourSegmenter())
    patch.setattr(constants, "ENDPOINT", os.environ["HF_ENDPOINT"])
    patch.setattr(constants, "HF_HUB_OFFLINE", False)
    patch.setattr(constants, "HF_HUB_DISABLE_XET", True)
    patch.setattr(datasets.config, "HF_DATASETS_CACHE", Path(os.environ["HF_DATASETS_CACHE"]))
    # The limit on a file's size gives this error where a full disk gives ENOSPC.
    patch.setattr(errors, "FULL_DISK", {*errors.FULL_DISK, errno.EFBIG})
    patch.setattr(os, "fsync", lambda _descriptor: None)  # a kill loses nothing that the kernel has
