"""Editing XMP packets. A property may be an attribute or an element, under any prefix."""

import re
from collections.abc import Callable
from contextlib import suppress
from fractions import Fraction
from xml.dom import minidom
from xml.parsers.expat import ExpatError

from aris_deploy.images.metadata.exif import to_rational
from aris_deploy.images.metadata.mapping import PixelMapping

# These also match vendors' properties, such as drone-dji:GpsLongtitude and aux:LensSerialNumber.
PRIVATE_NAME = re.compile(r"gps|latitude|longt?itude|altitude|serial_?n|makernote", re.IGNORECASE)
STALE_NAME = re.compile(
    r"^(Orientation|Thumbnails?|PageInfo|NativeDigest|HasExtendedXMP|Subject(Area|Location))$"
    r"|^(MotionPhoto|MicroVideo|HDRGainMap)"
)
# Gain maps, depth maps, and the directory of the images that follow the main one.
STALE_NAMESPACE = re.compile(
    r"hdr-gain-map|HDRGainMap|ns\.google\.com/photos/(1\.0/(container|image|depthmap)|dd)/"
)
SIZE_NAMES = (("ImageWidth", "PixelXDimension"), ("ImageLength", "PixelYDimension"))
DENSITY_NAMES = (("XResolution", "FocalPlaneXResolution"), ("YResolution", "FocalPlaneYResolution"))
PANORAMA_NAMES = (
    ("CroppedAreaImageWidthPixels", "FullPanoWidthPixels", "CroppedAreaLeftPixels"),
    ("CroppedAreaImageHeightPixels", "FullPanoHeightPixels", "CroppedAreaTopPixels"),
)
PACKET = '<?xpacket begin="\ufeff" id="W5M0MpCehiHzreSzNTczkc9d"?>{}<?xpacket end="w"?>'

Property = minidom.Attr | minidom.Element


def get_orientation(packet: bytes) -> int:
    match = re.search(rb"tiff:Orientation(?:=[\"']|>)([1-8])", packet)
    return int(match[1]) if match else 1


def swap_axes(packet: bytes) -> bytes:
    return re.sub(
        rb"(?<=[:e])[XY](?=Resolution\b)", lambda match: b"Y" if match[0] == b"X" else b"X", packet
    )


def resize_xmp(packet: bytes, mapping: PixelMapping, keep_private: bool) -> bytes | None:
    """Return the corrected packet, or None if it is malformed and so cannot be checked."""
    try:
        root = minidom.parseString(packet.strip(b"\0 \t\r\n")).documentElement
    except (ExpatError, ValueError, LookupError):
        return None
    assert root

    def is_removed(node: Property) -> bool:
        name, is_declaration = node.localName or "", node.prefix == "xmlns"
        namespace = node.nodeValue if is_declaration else node.namespaceURI
        if STALE_NAMESPACE.search(namespace or ""):
            return True
        is_private = not keep_private and PRIVATE_NAME.search(name)
        return not is_declaration and bool(is_private or STALE_NAME.search(name))

    _edit_element(root, is_removed, mapping)
    return PACKET.format(root.toxml()).encode()


def _edit_element(
    element: minidom.Element, is_removed: Callable[[Property], bool], mapping: PixelMapping
) -> None:
    for attribute in list(element.attributes.values()):
        if is_removed(attribute):
            element.removeAttributeNode(attribute)
        else:
            attribute.value = _resize_value(attribute.localName, attribute.value, mapping)
    for child in list(element.childNodes):
        if isinstance(child, minidom.Text):
            child.data = _resize_value(element.localName, child.data, mapping)
        elif isinstance(child, minidom.Element) and not is_removed(child):
            _edit_element(child, is_removed, mapping)
        else:
            element.removeChild(child)


def _resize_value(name: str | None, value: str, mapping: PixelMapping) -> str:
    for axis, step in enumerate(mapping.step):
        cropped_length, full_length, offset = PANORAMA_NAMES[axis]
        if name in (*SIZE_NAMES[axis], cropped_length):
            return str(mapping.size[axis])
        with suppress(ValueError, ZeroDivisionError):
            if name in DENSITY_NAMES[axis]:
                return "{}/{}".format(*to_rational(Fraction(value) / step))
            if name in (full_length, offset):
                return str(round((float(value) + mapping.origin[axis] * (name == offset)) / step))
    return value
