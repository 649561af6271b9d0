"""The HTML report: one file, with no script and nothing fetched from a network."""

from pathlib import Path

REPORT = "report.html"
# Lies beside the report in the dataset folder, and is never copied with it.
RESTRICTED_IMAGES = "restricted-images.css"


def with_restricted_images(directory: Path) -> str:
    """The directory's report with every thumbnail inside it, for a page that only this machine's user sees."""
    sheet = directory / RESTRICTED_IMAGES
    styles = sheet.read_text(encoding="utf-8") if sheet.is_file() else ""
    link = f'<link rel="stylesheet" href="{RESTRICTED_IMAGES}">'
    return (directory / REPORT).read_text(encoding="utf-8").replace(link, f"<style>{styles}</style>", 1)
