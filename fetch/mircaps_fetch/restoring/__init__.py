"""The way back from a published version: `mircaps fetch --release hf://datasets/ORG/NAME@vX.Y.Z`.

A version's rows are final, so nothing is named, cleansed, joined or split again. `version` reads its shards, `hosted`
finds the restricted images by their hashes, `tables` stores both, and `run` does so for each source.
"""
