import pytest

from mircaps_core.errors import MircapsError
from mircaps_core.licences import PUBLIC_DOMAIN, is_open, own_licence, stated_licence


@pytest.mark.parametrize(
    ("descriptions", "licence"),
    [
        (["cc by 4.0"], "CC-BY-4.0"),
        (["CC_BY_SA_3.0"], "CC-BY-SA-3.0"),
        (["Creative Commons Attribution 4.0 International (CC BY 4.0)"], "CC-BY-4.0"),
        (["CC BY 4.0, https://creativecommons.org/licenses/by/4.0/deed.en"], "CC-BY-4.0"),
        (["https://creativecommons.org/licenses/by/3.0/us/"], "CC-BY-3.0"),
        (["http://creativecommons.org/licenses/by-sa/2.0/", "Attribution-ShareAlike License"], "CC-BY-SA-2.0"),
        (["http://creativecommons.org/licenses/by-nc-nd/2.0/", "Whatever"], "CC-BY-NC-ND-2.0"),
        (["CC0: Public Domain"], "CC0-1.0"),
        (["CC0 1.0 Universal"], "CC0-1.0"),
        (["Public Domain"], PUBLIC_DOMAIN),
        (["https://choosealicense.com/licenses/mit/", "MIT License"], "MIT"),
        (["https://example.org/terms", "MIT License"], "LicenseRef-https-example.org-terms"),
        (["http://www.usa.gov/copyright.shtml", "United States Government Work"], "LicenseRef-US-Government-Work"),
        (["CC-BY-4.0 AND CC-BY-NC-4.0"], "CC-BY-4.0 AND CC-BY-NC-4.0"),
        (["n/a", " "], "unknown"),
    ],
)
def test_usual_names_and_addresses_are_understood(descriptions, licence):
    assert own_licence(*descriptions) == licence


@pytest.mark.parametrize(
    "descriptions",
    [
        ["CC BY 4.0 (non-commercial use only)"],
        ["CC0 for annotations; photo all rights reserved"],
        ["not CC BY 4.0"],
        ["CC BY 4.0 NC"],
        ["CC BY 4.0/NC"],
        ["CC-BY-SA-4.0/nd"],
        ["CC BY 9.9"],
        ["CC BY 4.0, CC BY-NC"],
        ["Public Domain?"],
        ["Public Domain (仅限非商业用途)"],
        ["https://creativecommons.org/licenses/by/4.0/ for research"],
        ["https://creativecommons.org/licenses/by/4.0/", "Research use only"],
        ["https://creativecommons.org/licenses/by/4.0/", "Attribution-NonCommercial License"],
        ["https://www.gnu.org/licenses/agpl-3.0.html", "CC BY 4.0"],
        ["https://example.org/not-creativecommons.org/licenses/by/4.0/"],
    ],
)
def test_a_licence_with_any_other_words_is_not_open(descriptions):
    licence = own_licence(*descriptions)

    assert licence != "unknown" and not is_open(licence) and not is_open(own_licence(licence))


@pytest.mark.parametrize(
    "text",
    [
        "CC-BY-3.0-US",
        "CC-BY-SA-3.0-IGO",
        "CC-PDM-1.0",
        "CC BY 4.0 Deed",
        "CC\N{NON-BREAKING HYPHEN}BY\N{NON-BREAKING HYPHEN}4.0",
        "https://creativecommons.org/licenses/by/4.0/?ref=chooser-v1",
        "https://creativecommons.org/licenses/by/4.0/deed.zh-hans",
    ],
)
def test_ports_and_text_copied_from_creative_commons_stay_open(text):
    assert is_open(own_licence(text))


def test_the_option_refuses_a_licence_with_conditions():
    with pytest.raises(MircapsError, match="LicenseRef-Ours"):
        stated_licence("CC BY 4.0 (non-commercial use only)")
