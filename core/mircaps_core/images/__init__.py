"""Pixels: reading, cropping, drawing and finding near-duplicates."""
