"""IPTC records, which JPEG and some PNG and TIFF files wrap in a Photoshop resource."""

import struct

RESOURCE_ID = 0x0404
RESOURCE_HEADER = b"8BIM" + struct.pack(">H", RESOURCE_ID)


def unwrap_iptc(content: bytes) -> bytes:
    """Return the records in `content`, which is either records or Photoshop resources."""
    if content.startswith(b"\x1c"):
        return content
    if not (resource := content.partition(RESOURCE_HEADER)[2]):
        return b""
    start = (resource[0] + 2) // 2 * 2 + 4  # after the padded name and the length
    return resource[start : start + int.from_bytes(resource[start - 4 : start])]


def wrap_iptc(records: bytes) -> bytes:
    header = RESOURCE_HEADER + struct.pack(">HI", 0, len(records))
    return header + records + bytes(len(records) % 2)
