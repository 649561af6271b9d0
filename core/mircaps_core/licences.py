"""Licence names as SPDX ids, and what they allow."""

import re

from packaging.licenses import InvalidLicenseExpression, canonicalize_license_expression

from mircaps_core.errors import MircapsError

UNKNOWN = "unknown"
PUBLIC_DOMAIN = "LicenseRef-Public-Domain"
NO_KNOWN_RESTRICTIONS = "LicenseRef-No-Known-Restrictions"
US_GOVERNMENT_WORK = "LicenseRef-US-Government-Work"

_CREATIVE_COMMONS = re.compile(r"(?:creativecommons\.org/licenses/|\bcc[ _-]?)(by(?:[ _-](?:nc|nd|sa))*)[/ _-](\d\.\d)")
_OTHER_TERMS = {
    r"publicdomain/zero|^cc0\b": "CC0-1.0",
    r"publicdomain/mark|^public[ _-]domain$": PUBLIC_DOMAIN,
    r"flickr\.com/commons/usage|^no known copyright restrictions$": NO_KNOWN_RESTRICTIONS,
    r"usa\.gov/copyright|^united states government work$": US_GOVERNMENT_WORK,
}
_OPEN = {"CC0-1.0", "MIT", PUBLIC_DOMAIN, NO_KNOWN_RESTRICTIONS, US_GOVERNMENT_WORK}


def spdx_id(*descriptions: str) -> str:
    """The SPDX id for the first description (an id, a usual name or a URL) that is understood, else `unknown`."""
    for description in descriptions:
        text = description.strip().lower()
        if found := _CREATIVE_COMMONS.search(text):
            return f"CC-{re.sub('[ _]', '-', found[1]).upper()}-{found[2]}"
        for pattern, licence in _OTHER_TERMS.items():
            if re.search(pattern, text):
                return licence
        try:
            return str(canonicalize_license_expression(description.strip()))
        except InvalidLicenseExpression:
            continue
    return UNKNOWN


def stated_licence(name: str) -> str:
    """The SPDX id for a licence that the user gave, who would rather hear of a typo than get `unknown`."""
    if (licence := spdx_id(name)) == UNKNOWN and name.lower() != UNKNOWN:
        raise MircapsError(f"{name!r} is not a licence. Give an SPDX id such as CC-BY-4.0, CC0-1.0 or LicenseRef-Ours.")
    return licence


def is_open(licence: str) -> bool:
    """Whether anyone may redistribute the image and crops of it, commercially too."""
    return licence in _OPEN or re.fullmatch(r"CC-BY(-SA)?-\d\.\d", licence) is not None
