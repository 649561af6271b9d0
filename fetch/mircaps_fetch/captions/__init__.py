"""Caption files, and joining them to images and boxes."""
