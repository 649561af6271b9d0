"""The steps of `mircaps fetch`, and `mircaps sources`.

Each source is prepared on a thread of its own (`preparing`): its share of the release, then its images and labels,
from the release or from its host. The calling thread ingests whichever is ready while the others download (`driver`).
"""
