"""What is measured on each image's pixels."""
