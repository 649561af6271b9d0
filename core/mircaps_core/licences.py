"""Licence names as SPDX ids, and what they allow."""

import re
from contextlib import suppress

from packaging.licenses import InvalidLicenseExpression, canonicalize_license_expression

from mircaps_core.errors import MircapsError

UNKNOWN = "unknown"
PUBLIC_DOMAIN = "LicenseRef-Public-Domain"
NO_KNOWN_RESTRICTIONS = "LicenseRef-No-Known-Restrictions"
US_GOVERNMENT_WORK = "LicenseRef-US-Government-Work"

_OPEN = {"CC0-1.0", "CC-PDM-1.0", "MIT", PUBLIC_DOMAIN, NO_KNOWN_RESTRICTIONS, US_GOVERNMENT_WORK}
# A licence may be ported to a country's law. What looks like a country, but is a condition, is no port.
_PORT = r"(?!nc|nd|sa)(?:[a-z]{2}|igo)"
_OPEN_CREATIVE_COMMONS = re.compile(rf"CC-BY(-SA)?-([1-4]\.0|2\.[15])(-(?i:{_PORT}))?")
_NO_TERMS = ("", UNKNOWN, "n/a", "na", "nan", "none", "null", "undefined", "-")

# The patterns read lower-case text in which each run of spaces, dashes and underscores is one space.
_SITE = r"(?:https?://)?(?:www\.)?"
_PAGE = r"(?:/(?:deed|legalcode)(?:\.[a-z]{2}(?: hans| hant| br)?)?)?/?(?:\?ref=chooser v1)?"
_ELEMENTS = {"nc": "nc|non ?commercial", "nd": "nd|no ?deriv(?:ative)?s", "sa": "sa|share ?alike"}
_CREATIVE_COMMONS = re.compile(
    rf"(?:{_SITE}creativecommons\.org/licenses/by|\bcc ?by|\battribution)"
    rf"(?P<elements>(?: (?:{'|'.join(_ELEMENTS.values())})\b)*)"
    rf"(?:[/ ]v?(?P<version>\d\.\d)(?:/{_PORT}\b)?{_PAGE})?"
)
_OTHER_TERMS = {
    rf"{_SITE}creativecommons\.org/publicdomain/zero/1\.0{_PAGE}": "CC0-1.0",
    r"(?:\bcc ?0|\bcc zero|creative commons zero)(?: v?1\.0)?(?:\W+public domain(?: dedication)?)?": "CC0-1.0",
    rf"{_SITE}creativecommons\.org/publicdomain/mark/1\.0{_PAGE}|public domain(?: mark(?: 1\.0)?)?": PUBLIC_DOMAIN,
    rf"{_SITE}flickr\.com/commons/usage/?|no known copyright restrictions": NO_KNOWN_RESTRICTIONS,
    rf"{_SITE}usa\.gov/copyright(?:\.shtml)?|united states government work": US_GOVERNMENT_WORK,
    rf"(?:{_SITE}(?:opensource\.org|choosealicense\.com|spdx\.org)/licenses?/)?\bmit\b(?:/|\.html)?": "MIT",
}
# All that may stand beside a licence's name without changing its terms.
_FILLER = re.compile(
    r"\b(?:creative commons|cc|licen[cs]ed?|deed|under|the|a|international|generic|unported|universal)\b"
    r"|[\s(),.:;<>\[\]]"
)


def spdx_id(*descriptions: str) -> str:
    """The SPDX id of the licence that ids, usual names or URLs describe, else `unknown`.

    An open licence is given only if all the text says just that: any other word may be a condition.
    """
    found = [_licences_named(text) for text in descriptions if text.strip()]
    named = {licence for own in found for licence in own or ()}
    # `Attribution License` has no version, and leaves it to the URL beside it.
    versioned = {licence for licence in named if not licence.endswith("-")}
    if restricting := sorted(licence for licence in versioned if not is_open(licence)):
        return " AND ".join(restricting)
    if len(versioned) != 1 or None in found:
        return UNKNOWN
    (licence,) = versioned
    return licence if named <= {licence, licence[: licence.rfind("-") + 1]} else UNKNOWN


def _licences_named(description: str) -> set[str] | None:
    """None if the text says anything else, as an address that is not known may."""
    with suppress(InvalidLicenseExpression):
        return {str(canonicalize_license_expression(description.strip()))}
    text, named = re.sub(r"[\s_\N{HYPHEN}-\N{EM DASH}-]+", " ", description.strip().lower()), set()
    for found in _CREATIVE_COMMONS.finditer(text):
        elements = [name.upper() for name, words in _ELEMENTS.items() if re.search(words, found["elements"])]
        named.add("-".join(["CC-BY", *elements, found["version"] or ""]))
    text = _CREATIVE_COMMONS.sub(" ", text)
    for pattern, licence in _OTHER_TERMS.items():
        text, count = re.subn(pattern, " ", text)
        named.update([licence] * count)
    return None if _FILLER.sub("", text) else named


def own_licence(*descriptions: str) -> str:
    """An image's licence. Terms that are not understood get an id of their own, so that no default replaces them."""
    stated = [text for text in descriptions if text.strip().lower() not in _NO_TERMS]
    if (licence := spdx_id(*stated)) != UNKNOWN or not stated:
        return licence
    terms = next((text for text in reversed(stated) if _licences_named(text) is None), stated[-1])
    licence = "LicenseRef-" + ("-".join(re.findall(r"[A-Za-z0-9.]+", terms[:80])) or "Other")
    return f"{licence}-With-Other-Terms" if is_open(licence) else licence


def stated_licence(name: str) -> str:
    """The SPDX id for a licence that the user gave, who would rather hear of a typo than get `unknown`."""
    if (licence := spdx_id(name)) == UNKNOWN and name.lower() != UNKNOWN:
        raise MircapsError(
            f"{name!r} is not a licence. Give an SPDX id such as CC-BY-4.0 or CC0-1.0, or LicenseRef-Ours for terms "
            "of your own."
        )
    return licence


def is_open(licence: str) -> bool:
    """Whether anyone may redistribute the image and crops of it, commercially too."""
    return licence in _OPEN or _OPEN_CREATIVE_COMMONS.fullmatch(licence) is not None
