"""Images as cameras and editors save them, with something private in each place where their format allows it."""

import struct

import numpy as np
from PIL import ExifTags, Image, ImageCms, PngImagePlugin

from tests.builders import encoded, make_image

SECRET = b"Secret"
PROFILE = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
_XMP = b'<x:xmpmeta xmlns:x="adobe:ns:meta/"><creator>Secret owner</creator></x:xmpmeta>'


def private_exif(orientation=6):
    exif = Image.Exif()
    exif.update({ExifTags.Base.Orientation: orientation, ExifTags.Base.Artist: "Secret owner"})
    exif[ExifTags.IFD.Exif] = {ExifTags.Base.BodySerialNumber: "Secret serial"}
    exif[ExifTags.IFD.GPSInfo] = {ExifTags.GPS.GPSLatitude: (48.0, 8.0, 1.5), ExifTags.GPS.GPSMapDatum: "Secret place"}
    return exif.tobytes()


def private_image(format, seed=0, orientation=6, **options):
    image = make_image(seed, red=(8, 8, 24, 16))
    options |= {"exif": private_exif(orientation), "xmp": _XMP, "icc_profile": PROFILE, "comment": SECRET}
    if format == "PNG":
        options["pnginfo"] = PngImagePlugin.PngInfo()
        options["pnginfo"].add_text("Author", "Secret owner")
    return encoded(image, format, **options)


def _segment(kind, content):
    return struct.pack(">BBH", 0xFF, kind, len(content) + 2) + content


def private_images():
    thumbnail = encoded(make_image(1, (16, 16)), comment=SECRET)
    plain, progressive = private_image("JPEG"), private_image("JPEG", progressive=True)
    last_scan = progressive.rindex(b"\xff\xda")
    deep = Image.fromarray(np.arange(64 * 96, dtype=np.uint16).reshape(64, 96))
    return {
        "jpeg": plain,
        "jpeg with restart markers": private_image("JPEG", restart_marker_blocks=2),
        "jpeg with a thumbnail and a trailer": plain[:2] + _segment(0xED, thumbnail) + plain[2:] + thumbnail,
        "jpeg with a comment between scans": progressive[:last_scan] + _segment(0xFE, SECRET) + progressive[last_scan:],
        "jpeg in CMYK": encoded(make_image(0).convert("CMYK"), exif=private_exif()),
        "mpo": private_image("MPO", save_all=True, append_images=[make_image(2)]),
        "png": private_image("PNG") + SECRET,
        "webp": private_image("WEBP"),
        "lossless webp": private_image("WEBP", lossless=True),
        "gif": private_image("GIF", save_all=True, append_images=[make_image(2)], loop=0),
        "tiff": private_image("TIFF", save_all=True, append_images=[make_image(2)]),
        "compressed tiff": encoded(make_image(0), "TIFF", compression="tiff_lzw", artist="Secret owner"),
        "big tiff": encoded(make_image(0), "TIFF", big_tiff=True, artist="Secret owner"),
        "deep tiff": encoded(deep, "TIFF", exif=private_exif()),
        "avif": private_image("AVIF"),
        "animated avif": encoded(make_image(0), "AVIF", xmp=_XMP, save_all=True, append_images=[make_image(2)]),
        "ppm": encoded(make_image(0), "PPM").replace(b"\n", b"\n# Secret owner\n", 1),
    }
