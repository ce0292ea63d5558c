"""Conversion between text and bytes that may not be valid UTF-8.

Data uses the lossless pair of functions: each invalid byte becomes a lone surrogate, which encodes to the same byte.
The lossy pair is for messages, and for formats that accept only valid UTF-8.
"""


def decode_text(text_bytes: bytes) -> str:
    return text_bytes.decode("utf-8", "surrogateescape")


def encode_text(text: str) -> bytes:
    return text.encode("utf-8", "surrogateescape")


def decode_text_lossy(text_bytes: bytes, encoding: str = "utf-8") -> str:
    """Decode `text_bytes`, replacing invalid bytes with U+FFFD."""
    return text_bytes.decode(encoding, "replace")


def encode_text_lossy(text: str, encoding: str = "utf-8") -> bytes:
    """Encode `text`, replacing lone surrogates with "?"."""
    return text.encode(encoding, "replace")
