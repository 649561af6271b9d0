"""Files of rows and columns, whether they hold captions, boxes or facts."""
