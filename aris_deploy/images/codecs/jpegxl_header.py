"""The field of a JPEG XL codestream's header that imagecodecs does not report (ISO 18181-1)."""

# A variable-length integer selects one of four (offset, bit count) pairs by its first two bits.
type Distribution = tuple[tuple[int, int], ...]

IMAGE_SIZE = (1, 9), (1, 13), (1, 18), (1, 30)
PREVIEW_SIZE = (1, 6), (65, 8), (321, 10), (1345, 12)
PREVIEW_BLOCK_COUNT = (16, 0), (32, 0), (1, 5), (33, 9)
IMAGE_BLOCK_COUNT_BITS = 5
TICK_NUMERATOR = (100, 0), (1000, 0), (1, 10), (1, 30)
TICK_DENOMINATOR = (1, 0), (1001, 0), (1, 8), (1, 10)
LOOP_COUNT = (0, 0), (0, 3), (0, 16), (0, 32)
SAMPLE_BITS = (8, 0), (10, 0), (12, 0), (1, 6)  # floats have other offsets, and the same lengths
EXTRA_CHANNEL_COUNT = (0, 0), (1, 0), (2, 4), (1, 12)
CHANNEL_TYPE = (0, 0), (1, 0), (2, 4), (18, 6)
DIMENSION_SHIFT = (0, 0), (3, 0), (4, 0), (1, 3)
NAME_LENGTH = (0, 0), (0, 4), (16, 5), (48, 10)
SIGNATURE_LENGTH, MAX_HEADER_LENGTH = 2, 2048


class _BitReader:
    def __init__(self, content: bytes) -> None:
        self._bits = int.from_bytes(content, "little")

    def read_bits(self, count: int = 1) -> int:
        self._bits, value = divmod(self._bits, 1 << count)
        return value

    def read_integer(self, distribution: Distribution) -> int:
        offset, bit_count = distribution[self.read_bits(2)]
        return offset + self.read_bits(bit_count)


def has_premultiplied_alpha(codestream: bytes) -> bool:
    """Return the flag of the first extra channel, which must be alpha if it exists."""
    reader = _BitReader(codestream[SIGNATURE_LENGTH:MAX_HEADER_LENGTH])
    _skip_size(reader)
    if reader.read_bits():  # all fields have their defaults
        return False
    if reader.read_bits():
        _skip_optional_fields(reader)
    _skip_bit_depth(reader)
    reader.read_bits()  # whether 16-bit buffers suffice
    if not reader.read_integer(EXTRA_CHANNEL_COUNT) or reader.read_bits():  # or default alpha
        return False
    reader.read_integer(CHANNEL_TYPE)
    _skip_bit_depth(reader)
    reader.read_integer(DIMENSION_SHIFT)
    reader.read_bits(8 * reader.read_integer(NAME_LENGTH))
    return bool(reader.read_bits())


def _skip_size(reader: _BitReader, is_preview: bool = False) -> None:
    is_in_blocks = reader.read_bits()

    def skip_length() -> None:
        if is_preview:
            reader.read_integer(PREVIEW_BLOCK_COUNT if is_in_blocks else PREVIEW_SIZE)
        elif is_in_blocks:
            reader.read_bits(IMAGE_BLOCK_COUNT_BITS)
        else:
            reader.read_integer(IMAGE_SIZE)

    skip_length()
    if not reader.read_bits(3):  # no standard aspect ratio
        skip_length()


def _skip_optional_fields(reader: _BitReader) -> None:
    reader.read_bits(3)  # the orientation
    if reader.read_bits():  # an intrinsic size
        _skip_size(reader)
    if reader.read_bits():
        _skip_size(reader, is_preview=True)
    if reader.read_bits():
        for distribution in TICK_NUMERATOR, TICK_DENOMINATOR, LOOP_COUNT:
            reader.read_integer(distribution)
        reader.read_bits()  # whether frames have timecodes


def _skip_bit_depth(reader: _BitReader) -> None:
    is_float = reader.read_bits()
    reader.read_integer(SAMPLE_BITS)
    reader.read_bits(4 * is_float)  # the exponent's length
