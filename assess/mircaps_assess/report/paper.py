"""The papers' own figures, to stand beside ours. Table 1 is in `mircaps_core.catalogue`."""

from typing import Any

from mircaps_core.catalogue import ABSTRACT_BOXES, CATALOGUE, IN_PAPER, TABLE_1_TOTAL

# Table 2.
CAPTIONS: dict[str, dict[str, float]] = {
    "image": {"captions": 981_947, "per_subject": 6.99, "words": 12.8},
    "region": {"captions": 1_742_264, "per_subject": 6.98, "words": 12.32},
}
# The other datasets of Table 2, as it prints them: images, captions, captions an image, words, level, method, domain.
OTHER_CAPTIONS = {
    "LAION-400M": ("400,000,000", "400,000,000", "1", "about 10 to 15", "image", "automatic", "general"),
    "Conceptual Captions": ("3,300,000", "3,300,000", "1", "9.7", "image", "automatic", "general"),
    "MS COCO Captions": ("330,000", "1,650,000", "5", "10.5", "image", "manual", "general"),
    "SBU Captions": ("1,000,000", "1,000,000", "1", "12.0", "image", "automatic", "general"),
    "Flickr30k": ("31,783", "158,915", "5", "12 to 13", "image", "manual", "general"),
    "Visual Genome": ("108,000", "5,400,000", "50", "5.0", "region", "manual", "general"),
    "NoCaps": ("15,100", "166,100", "11", "11.0", "region", "manual", "general"),
    "TextCaps": ("28,000", "145,000", "5", "12.4", "region", "manual", "general (OCR)"),
    "GroundCap": ("52,016", "52,016", "1", "128.0", "region", "mixed", "movies"),
}
# Table 8, with "" for a blank. It calls the paper's own dataset VACaps.
DETECTION_COLUMNS = ("Model", "Images", "Epochs", "mAP", "mAP@50", "mAP@75", "mAP@50:95", "Precision", "Recall", "IoU")
DETECTION = (
    ("DFire", "TFNet (15.4M)", "9,869", "200", "", "81.2", "", "46.8", "81.6", "74.8", ""),
    ("CrowdHuman", "De-Homo (34.6M)", "19.4K", "", "93.6", "", "", "", "", "", ""),
    ("OD-VIRAT-Tiny", "RT-DETR-50 (41M)", "599,996", "50", "47.8", "54.7", "45.9", "", "", "", ""),
    ("OD-VIRAT-Tiny", "YOLOX-Small (8.9M)", "599,996", "50", "35.9", "48.5", "39.5", "", "", "", ""),
    ("CUB-200-2011", "BSD-Net (30.6M)", "11,788", "100", "45.7", "44.5", "", "41.9", "48.2", "", ""),
    ("MS COCO (2014)", "DEIM-D-FINE-L (31M)", "5,000", "50", "54.7", "72.4", "59.4", "", "", "", ""),
    ("McShips", "AK-DSAM-YOLOv13 (938M)", "14,709", "200", "87.7", "93.8", "73.3", "", "93.3", "89.8", ""),
    ("MIRCaps", "YOLOv12s (9.3M)", "141,364", "92", "", "68.9", "", "49.7", "80.7", "63.3", "68.4"),
    ("MIRCaps", "RT-DETR-L (32.9M)", "141,364", "43", "", "63.6", "", "43.6", "75.7", "60.6", "47.8"),
)
# DenseWorld's Table 7.
DENSEWORLD_CAPTIONS: dict[str, dict[str, float]] = {
    "grounded": {"captions": 1_000_000, "characters": 2813.1, "words": 458.4, "sentences": 20.5},
    "object": {"captions": 23_100_000, "characters": 673.4, "words": 111.4, "sentences": 4.5},
}
DENSEWORLD_MASKS = 23_600_000
# The six counts of Figure 4 that the text gives.
CATEGORIES = {"person": 470_648, "head": 458_434, "car": 232_410, "bicycle": 77_550, "bus": 5_475, "vehicle": 3_158}
# Table 3.
CLIP_SCORE = {"image": 28.50, "region": 28.62, "overall": 28.56}
CLIP_PAIRS = {"image": 981_947, "region": 141_709, "overall": 1_131_257}
# Tables 10 to 12. The last prints its mean as 698.08 x 1056.07 beside an aspect ratio of 1.49, so height comes first.
MEANS = {
    "width": 1056.07, "height": 698.08, "aspect_ratio": 1.49,
    "red_mean": 118.029, "green_mean": 115.61, "blue_mean": 109.34,
    "red_std": 58.33, "green_std": 56.69, "blue_std": 58.15,
    "brightness": 115.62, "contrast": 56.20, "sharpness": 1203.04,
    "niqe": 5.75, "brisque": 21.08, "piqe": 41.86,
}  # fmt: skip
DEVIATIONS = {"width": 640.25, "height": 383.44}
SMALLEST, LARGEST = (60, 60), (10_800, 7_200)
CORRUPTED_RATE = 0.0

# The limits between the tables' bands, and the bands' names.
_BANDS = {
    "niqe": ((4, 6, 10), ("best", "good", "moderate", "poor")),
    "brisque": ((20, 40, 60, 80), ("excellent", "good", "moderate", "poor", "very poor")),
    "piqe": ((10, 20, 35, 50, 70), ("high quality", "good", "moderate", "low quality", "very poor", "unusable")),
    "brightness": ((85, 170), ("dark", "normal", "bright")),
    "contrast": ((30, 70), ("low", "normal", "high")),
    "sharpness": ((400, 1200), ("low", "moderate", "high")),
}


def band_of(measure: str, value: float) -> str:
    """The paper's word for the value, or "" if it has none for the measure."""
    limits, names = _BANDS.get(measure, ((), ("",)))
    return names[sum(value >= limit for limit in limits)]


def published_figures() -> dict[str, Any]:
    """All of the above, under the names that ours have."""
    return {
        "counts": {**TABLE_1_TOTAL._asdict(), "boxes": ABSTRACT_BOXES},
        "sources": {name: CATALOGUE[name].paper._asdict() for name in IN_PAPER},
        "captions": CAPTIONS | DENSEWORLD_CAPTIONS,
        "masks": DENSEWORLD_MASKS,
        "categories": CATEGORIES,
        "smallest": list(SMALLEST),
        "largest": list(LARGEST),
        "measures": MEANS,
        "corrupted_rate": CORRUPTED_RATE,
        "clip_score": CLIP_SCORE,
    }
