"""The UTF-8 bytes of tokens. A token may hold only some of a character's bytes, and decoding must not show those."""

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


def bytes_of_tokens(tokenizer: Tokenizer) -> list[bytes]:
    """Return, by id, the bytes that each token adds to a text. A token that starts a word has the space before it."""
    tokens = [tokenizer.id_to_token(token_id) or "" for token_id in range(max(tokenizer.get_vocab().values()) + 1)]
    if _is_byte_level(tokenizer):
        return list(map(_byte_level_bytes, tokens))

    def added_bytes(token: str) -> bytes:
        if match := _FALLBACK_BYTE.fullmatch(token):
            return bytes.fromhex(match[1])
        # A decoder treats the first token of a text differently, so this one is decoded after another.
        text = tokenizer.decoder.decode(["a", token]) if tokenizer.decoder else f"a {token}"
        return text.removeprefix("a").encode()

    return list(map(added_bytes, tokens))


def decode_whole_characters(tokenizer: Tokenizer, ids: list[int]) -> str:
    """Decode ids, and leave out the bytes that make no character, where the tokenizer would show U+FFFD.

    A U+FFFD that the ids really spell is kept.
    """
    text = tokenizer.decode(ids, skip_special_tokens=False)
    if _REPLACEMENT_CHARACTER not in text or tokenizer.decoder is None:
        return text
    tokens = [token for token in map(tokenizer.id_to_token, ids) if token is not None]
    mend = _mend_byte_level if _is_byte_level(tokenizer) else _mend_byte_fallback
    return tokenizer.decoder.decode(mend(tokens))


def _is_byte_level(tokenizer: Tokenizer) -> bool:
    """Return whether the tokens have a symbol for each byte, as in GPT-2."""
    return bool(tokenizer.decoder) and tokenizer.decoder.decode([_SYMBOL_OF_BYTE[0xFF]]) == _REPLACEMENT_CHARACTER


def _byte_level_bytes(token: str) -> bytes:
    if set(token) <= _BYTE_OF_SYMBOL.keys():
        return bytes(_BYTE_OF_SYMBOL[symbol] for symbol in token)
    return token.encode()  # an added token may be plain text


def _mend_byte_level(tokens: list[str]) -> list[str]:
    """Return one byte-level token with the whole characters of these."""
    return ["".join(_SYMBOL_OF_BYTE[byte] for byte in _valid_utf8(b"".join(map(_byte_level_bytes, tokens))))]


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
