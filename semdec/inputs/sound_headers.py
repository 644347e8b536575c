"""These functions compare a sound file with what its own headers state.

FFmpeg reads half a file without an error. For WAV, MP3 and Ogg it also reports the length of what is left, or an
estimate, so these three headers are read here.
"""

import io
import re
import zlib
from typing import BinaryIO

CUT_SHORT = "it is cut short"
DAMAGED = "it is damaged"
_GOES_ON = "it goes on past the length that its header states"
_TAIL_BYTES = 1 << 20

# A WAV header that was written before the length was known states 0 bytes, or at least this many.
_MIN_PLACEHOLDER_BYTES = 0x7FFF0000
_WAV_TOLERANCE_BYTES = 1024
_CHUNK_OR_TAG = re.compile(rb"(?!RIFF)[A-Za-z_][\w ]{2}")
_MAX_MP3_FRAME_BYTES = 1441
# The lowest bit of a Xing header's flags says that the number of frames follows.
_MP3_FRAME_COUNT = re.compile(rb"(?s)(?:(?:Xing|Info)\0{3}[\x01\x03\x05\x07\x09\x0b\x0d\x0f]|VBRI\0\x01.{8})(.{4})")
_OGG_HEADER_BYTES = 27
_REVERSED_BITS = bytes(int(f"{byte:08b}"[::-1], 2) for byte in range(256))


def check_wav_size(file: BinaryIO) -> None:
    """Raise a `ValueError` if a WAV file has fewer samples than it states, or more, which FFmpeg would leave out."""
    file_bytes = file.seek(0, io.SEEK_END)
    if _read_at(file, 0, 4) != b"RIFF":
        return
    position = 12
    while header := _read_at(file, position, 8):
        chunk_bytes = int.from_bytes(header[4:], "little")
        position += 8 + chunk_bytes + chunk_bytes % 2
        if header[:4] != b"data" or not 0 < chunk_bytes < _MIN_PLACEHOLDER_BYTES:
            continue
        if position > file_bytes + _WAV_TOLERANCE_BYTES:
            raise ValueError(CUT_SHORT)
        rest = _read_at(file, position, _TAIL_BYTES).strip(b"\0")
        if len(rest) > _WAV_TOLERANCE_BYTES and not _CHUNK_OR_TAG.match(rest):
            raise ValueError(_GOES_ON)
        return


def check_no_file_follows(file: BinaryIO, end_of_packets: int) -> None:
    """Raise a `ValueError` if another file of the same format follows the last packet, where FFmpeg has stopped."""
    signature = _read_at(file, 0, 12)
    rest = _read_at(file, end_of_packets, _TAIL_BYTES)
    is_mp4 = signature[4:8] == b"ftyp"  # its index may lie between the packets and the next file
    if signature[4:] in rest if is_mp4 else rest.lstrip(b"\0").startswith(signature[:4]):
        raise ValueError(_GOES_ON)


def check_ogg_pages(file: BinaryIO) -> None:
    """Raise a `ValueError` if a page of an Ogg file is missing, incomplete or corrupt. FFmpeg would skip that page.

    The flag for the end of a stream is no test, because some recorders never set it.
    """
    position = _read_at(file, 0, _TAIL_BYTES).find(b"OggS")
    last_page_numbers: dict[bytes, int] = {}
    while (header := _read_at(file, position, _OGG_HEADER_BYTES)).startswith(b"OggS"):
        segment_sizes = file.read(header[-1])
        page = header[:22] + bytes(4) + header[26:] + segment_sizes + file.read(sum(segment_sizes))
        if len(page) < _OGG_HEADER_BYTES + header[-1] + sum(segment_sizes):
            raise ValueError(CUT_SHORT)
        if _ogg_checksum(page) != header[22:26]:
            raise ValueError(DAMAGED)
        stream, page_number = header[14:18], int.from_bytes(header[18:22], "little")
        if page_number > last_page_numbers.get(stream, page_number) + 1:
            raise ValueError(DAMAGED)
        last_page_numbers[stream] = page_number
        position += len(page)
    rest = _read_at(file, position, _TAIL_BYTES)
    if b"OggS" in rest or (rest and not rest.startswith((b"TAG", b"ID3", b"APETAGEX"))):
        raise ValueError(DAMAGED)


def stated_mp3_frames(file: BinaryIO, first_frame_position: int) -> int:
    """Return the number of frames that the Xing or VBRI header before an MP3's first frame states, or else 0."""
    start = max(0, first_frame_position - _MAX_MP3_FRAME_BYTES)
    count = _MP3_FRAME_COUNT.search(_read_at(file, start, first_frame_position - start))
    return int.from_bytes(count[1], "big") if count else 0


def _ogg_checksum(page: bytes) -> bytes:
    """Return Ogg's CRC, which is zlib's with the bits in the opposite order and with no inversion."""
    checksum = zlib.crc32(page.translate(_REVERSED_BITS), 0xFFFFFFFF) ^ 0xFFFFFFFF
    return checksum.to_bytes(4, "big").translate(_REVERSED_BITS)


def _read_at(file: BinaryIO, position: int, size: int) -> bytes:
    file.seek(position)
    return file.read(size)
