"""Decoding token ids to whole characters, although a token may hold only some of a character's UTF-8 bytes."""

import re
from itertools import groupby

from tokenizers import Tokenizer

_REPLACEMENT_CHARACTER = "\ufffd"
_FALLBACK_BYTE = re.compile("<0x([0-9A-F]{2})>")

# A byte-level tokenizer writes a printable byte as that Latin-1 character, and numbers the others from U+0100.
_PRINTABLE_BYTES = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_OTHER_BYTES = [byte for byte in range(0x100) if byte not in _PRINTABLE_BYTES]
_BYTE_OF_SYMBOL = {chr(byte): byte for byte in _PRINTABLE_BYTES} | {
    chr(0x100 + number): byte for number, byte in enumerate(_OTHER_BYTES)
}
_SYMBOL_OF_BYTE = {byte: symbol for symbol, byte in _BYTE_OF_SYMBOL.items()}


def decode_whole_characters(tokenizer: Tokenizer, ids: list[int]) -> str:
    """Decode ids, and leave out the bytes that make no character, where the tokenizer would show U+FFFD.

    A U+FFFD that the ids really spell is kept.
    """
    text = tokenizer.decode(ids, skip_special_tokens=False)
    if _REPLACEMENT_CHARACTER not in text or tokenizer.decoder is None:
        return text
    tokens = [token for token in map(tokenizer.id_to_token, ids) if token is not None]
    is_byte_level = tokenizer.decoder.decode([_SYMBOL_OF_BYTE[0xFF]]) == _REPLACEMENT_CHARACTER
    return tokenizer.decoder.decode(_mend_byte_level(tokens) if is_byte_level else _mend_byte_fallback(tokens))


def _mend_byte_level(tokens: list[str]) -> list[str]:
    """Return one token with the whole characters of these, which have a symbol for each byte as in GPT-2."""
    token_bytes = (
        # An added token may be plain text.
        bytes(_BYTE_OF_SYMBOL[symbol] for symbol in token) if set(token) <= _BYTE_OF_SYMBOL.keys() else token.encode()
        for token in tokens
    )
    return ["".join(_SYMBOL_OF_BYTE[byte] for byte in _valid_utf8(b"".join(token_bytes)))]


def _mend_byte_fallback(tokens: list[str]) -> list[str]:
    """Return these tokens without the single bytes, such as SentencePiece's "<0xE4>", that make no character."""
    mended: list[str] = []
    for are_bytes, run in groupby(tokens, key=lambda token: bool(_FALLBACK_BYTE.fullmatch(token))):
        if are_bytes:
            run_bytes = bytes.fromhex(_FALLBACK_BYTE.sub(r"\1", "".join(run)))
            mended += [f"<0x{byte:02X}>" for byte in _valid_utf8(run_bytes)]
        else:
            mended += run
    return mended


def _valid_utf8(data: bytes) -> bytes:
    return data.decode(errors="ignore").encode()
