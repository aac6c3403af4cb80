"""Reading HEIC."""

from pathlib import Path

import numpy as np

from aris_deploy.core.errors import BackendError, InputError
from aris_deploy.images.codecs.boxes import get_gain_map_notes
from aris_deploy.images.codecs.generic import create_still_reader, extract_metadata
from aris_deploy.images.decoded import Header, ImageFile, Page, expand_bit_depth
from aris_deploy.images.metadata.color import ColorTags
from aris_deploy.system.imports import import_optional

BRANDS = (b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx", b"mif1", b"msf1")


def is_heif(prefix: bytes) -> bool:
    """A generic major brand may also begin an AVIF file, which then lists its own."""
    is_avif = b"avif" in prefix or b"avis" in prefix
    return prefix[4:8] == b"ftyp" and prefix[8:12] in BRANDS and not is_avif


def open_heif(path: Path, max_frames: int) -> ImageFile:
    try:
        pillow_heif = import_optional("pillow_heif", "heic", "reading HEIC")
    except BackendError as error:
        raise InputError(str(error)) from error  # the other files of a run are unaffected
    content = path.read_bytes()
    file = pillow_heif.open_heif(content, convert_hdr_to_8bit=False, hdr_to_16bit=False)
    info, notes = file.info, get_gain_map_notes(content)
    if len(file) > 1:
        notes += (f"only the primary one of the {len(file)} HEIC images is read",)
    tags, profile = ColorTags(), info.get("icc_profile")
    if not profile and (nclx := info.get("nclx_profile")):
        tags = ColorTags.from_code_points(nclx["color_primaries"], nclx["transfer_characteristics"])
    read_pages = create_still_reader(
        Page(None, profile, None, tags, extract_metadata(info)),
        1,  # the decoder applies the container's rotation
        lambda: expand_bit_depth(np.array(file), 2 ** info["bit_depth"] - 1),
    )
    header = Header(
        "HEIC", [file.size[::-1]], 8, False, notes=notes, is_premultiplied=file.premultiplied_alpha
    )
    return ImageFile(header, read_pages)
