"""Stage 3: one caption of the whole image, in which phrases are linked to objects."""
