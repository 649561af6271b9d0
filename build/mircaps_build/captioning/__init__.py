"""The captioning stage: a checked sentence for each aspect of every image and box."""
