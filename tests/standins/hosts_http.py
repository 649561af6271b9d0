"""The requests, replies and stored files of the host stand-in."""

import hashlib
import html
import json
from dataclasses import dataclass, field
from email.message import Message
from functools import cached_property
from pathlib import Path


class Blob:
    """A file to serve: bytes, or a path that is read as it is sent."""

    def __init__(self, content):
        self.content = content
        self.size = content.stat().st_size if isinstance(content, Path) else len(content)

    def blocks(self, start, end, step):
        if not isinstance(self.content, Path):
            yield from (self.content[at : min(at + step, end)] for at in range(start, end, step))
            return
        with self.content.open("rb") as file:
            file.seek(start)
            yield from (file.read(min(step, end - at)) for at in range(start, end, step))

    def _digest(self, algorithm):
        digest = hashlib.new(algorithm)
        for block in self.blocks(0, self.size, 1 << 20):
            digest.update(block)
        return digest.hexdigest()

    @cached_property
    def md5(self):
        return self._digest("md5")

    @cached_property
    def sha256(self):
        return self._digest("sha256")


@dataclass
class Request:
    method: str
    host: str
    path: str
    query: dict
    headers: Message
    body: object
    time: float

    @property
    def url(self):
        return self.host + self.path


@dataclass
class Reply:
    """`file` is served with ranges and validators, and `body` as it is.

    After `cut_after` bytes the connection is closed, or left open and silent if `hang` is set.
    """

    status: int = 200
    headers: dict = field(default_factory=dict)
    body: bytes = b""
    file: Blob | None = None
    cut_after: int | None = None
    hang: bool = False


def as_json(content, status=200):
    return Reply(status, {"Content-Type": "application/json"}, json.dumps(content).encode())


def web_page(title, body="", status=200):
    text = f"<!DOCTYPE html>\n<html><head><title>{html.escape(title)}</title></head>\n<body>\n{body}\n</body></html>"
    return Reply(status, {"Content-Type": "text/html; charset=utf-8"}, text.encode())


def redirect(url):
    return Reply(302, {"Location": url})


def browser_check():
    """What Figshare's firewall gives a script."""
    return Reply(202, {"x-amzn-waf-action": "challenge"})


def zenodo_block_page():
    text = "Access to this resource has been restricted due to unusual traffic from your network."
    return web_page("403 Forbidden", text, 403)


def drive_quota_page():
    caption = '<p class="uc-error-subcaption">Too many users have viewed or downloaded this file recently.</p>'
    return web_page("Google Drive - Quota exceeded", caption)
