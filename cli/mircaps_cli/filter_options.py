"""The loader's filters as a group of options."""

from typing import TYPE_CHECKING, Annotated

from mircaps_cli.options import RootOption, in_panel

if TYPE_CHECKING:
    from mircaps_core.chosen import Filters

of_rows = in_panel("Rows")

KeepLeaksOption = Annotated[
    bool, of_rows("--keep-leaks", help="Keep held-out images that have a near-duplicate in train.")
]


def filter_options(
    source: Annotated[list[str] | None, of_rows(metavar="NAME", help="Only this source. May be repeated.")] = None,
    category: Annotated[
        list[str] | None,
        of_rows(metavar="NAME", help="Regions of this category, or images with one. May be repeated."),
    ] = None,
    domain: Annotated[str | None, of_rows(metavar="NAME", help="general or cctv.")] = None,
    license: Annotated[
        list[str] | None, of_rows(metavar="SPDX", help="A licence, or commercial. May be repeated.")
    ] = None,
    root: RootOption = None,
) -> "Filters":
    from mircaps_core.chosen import Filters

    return Filters(root, source or None, category or None, domain or None, license or None)
