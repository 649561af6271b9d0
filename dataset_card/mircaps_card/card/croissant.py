"""Croissant 1.1 metadata for a version."""

import hashlib
from typing import Any

import pyarrow as pa

from mircaps_card.card import facts
from mircaps_card.card.facts import COLUMNS, Tally, config_meaning, page_of, shard_pattern
from mircaps_core.catalogue import CATALOGUE
from mircaps_core.folder.files import as_json
from mircaps_core.published import PUBLISHED, Release
from mircaps_core.schemas import IMAGE_CELL, SPLITS

_TERMS = (
    "arrayShape", "citeAs", "column", "containedIn", "equivalentProperty", "extract", "field", "fileProperty",
    "fileObject", "fileSet", "format", "includes", "isArray", "isLiveDataset", "jsonPath", "key", "md5", "parentField",
    "path", "recordSet", "references", "regex", "repeated", "replace", "samplingRate", "separator", "source",
    "subField", "transform",
)  # fmt: skip
_CONTEXT = {
    "@language": "en",
    "@vocab": "https://schema.org/",
    "sc": "https://schema.org/",
    "cr": "http://mlcommons.org/croissant/",
    "rai": "http://mlcommons.org/croissant/RAI/",
    "dct": "http://purl.org/dc/terms/",
    "conformsTo": "dct:conformsTo",
    "name": {"@container": "@language"},
    "description": {"@container": "@language"},
    "data": {"@id": "cr:data", "@type": "@json"},
    "examples": {"@id": "cr:examples", "@type": "@json"},
    "dataType": {"@id": "cr:dataType", "@type": "@vocab"},
    **{term: f"cr:{term}" for term in _TERMS},
}
_DATA_TYPES = {
    "string": "sc:Text",
    "binary": "sc:ImageObject",
    "bool": "sc:Boolean",
    "int32": "cr:Int32",
    "int64": "cr:Int64",
    "float": "cr:Float32",
    "double": "cr:Float64",
}


def croissant(release: Release, total: Tally) -> dict[str, Any]:
    page, owner = page_of(release), {"@type": "sc:Organization", "name": release.repo.partition("/")[0]}
    based_on = [CATALOGUE[name].homepage for name, source in release.sources.items() if source.kind == "paper"]
    from_paper, limitations = bool(facts.paper_sources(release)), facts.limitations_of(release, total)
    summary = f"{facts.summary_of(release, total)} Each row states its image's licence."
    repository = {
        "@type": "cr:FileObject",
        "@id": "repo",
        "name": "repo",
        "description": "This version's repository. The checksum is that of the `files` listing in its release.json.",
        "contentUrl": f"{page}/tree/refs%2Ftags%2Fv{release.version}",
        "encodingFormat": "git+https",
        "sha256": hashlib.sha256(as_json(release.files)).hexdigest(),
    }
    described = {
        "@context": _CONTEXT,
        "@type": "sc:Dataset",
        "conformsTo": "http://mlcommons.org/croissant/1.1",
        "name": facts.title_of(release),
        "description": f"{release.description} {summary}".strip(),
        "url": page,
        "version": release.version,
        "datePublished": release.date,
        "license": f"{page}#sources-and-licences",
        "creator": owner,
        "publisher": owner,
        "citeAs": facts.MIRCAPS_CITATION if from_paper else f"{facts.title_of(release)}, {release.version}. {page}",
        "isBasedOn": [facts.MIRCAPS_PAPER] * from_paper + based_on,
        "rai:dataLimitations": " ".join(f"{headline} {text}" for headline, text in limitations.items()),
        "rai:personalSensitiveInformation": facts.privacy_of(release),
        "distribution": [repository, *map(_file_set, release.columns)],
        "recordSet": [_splits(), *map(_record_set, release.columns)],
    }
    return {key: value for key, value in described.items() if value}


def _file_set(config: str) -> dict[str, Any]:
    return {
        "@type": "cr:FileSet",
        "@id": f"{config}-shards",
        "containedIn": {"@id": "repo"},
        "encodingFormat": "application/x-parquet",
        "includes": shard_pattern(config),
    }


def _splits() -> dict[str, Any]:
    return {
        "@type": "cr:RecordSet",
        "@id": "splits",
        "dataType": "cr:Split",
        "key": {"@id": "splits/name"},
        "field": [{"@type": "cr:Field", "@id": "splits/name", "dataType": "sc:Text"}],
        "data": [{"splits/name": split} for split in SPLITS],
    }


def _record_set(config: str) -> dict[str, Any]:
    files = {"fileSet": {"@id": f"{config}-shards"}}
    split = {
        "@type": "cr:Field",
        "@id": f"{config}/split",
        "dataType": "sc:Text",
        "source": files | {"extract": {"fileProperty": "filename"}, "transform": {"regex": "^([a-z]+)-.*$"}},
        "references": {"field": {"@id": "splits/name"}},
    }
    fields = [
        _field(f"{config}/{field.name}", field.type, files | {"extract": {"column": field.name}}, [])
        | {"description": COLUMNS.get(field.name, field.name)}
        for field in PUBLISHED[config]
    ]
    return {"@type": "cr:RecordSet", "@id": config, "description": config_meaning(config), "field": [split, *fields]}


def _field(name: str, kind: pa.DataType, source: dict[str, Any], within: list[str]) -> dict[str, Any]:
    """`within` are the keys that lead from the column to this field."""
    field: dict[str, Any] = {"@type": "cr:Field", "@id": name}
    depth = 0
    while pa.types.is_list(kind):
        kind, depth = kind.value_type, depth + 1
    if depth:
        field |= {"isArray": True, "arrayShape": ",".join(["-1"] * depth)}
    if kind == IMAGE_CELL:
        return field | {"dataType": "sc:ImageObject", "source": source | {"transform": {"jsonPath": "bytes"}}}
    if pa.types.is_struct(kind):
        return field | {"subField": [_field(f"{name}/{p.name}", p.type, source, [*within, p.name]) for p in kind]}
    steps = {"transform": [{"jsonPath": key} for key in within]} if within else {}
    return field | {"dataType": _DATA_TYPES[str(kind)], "source": source | steps}
