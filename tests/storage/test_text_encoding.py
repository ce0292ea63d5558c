from rlds_builders.storage.text_encoding import decode_text, decode_text_lossy, encode_text, encode_text_lossy

INVALID_UTF8 = "é".encode() + b"\xff"


def test_encode_text_restores_the_bytes_of_decode_text():
    assert decode_text(INVALID_UTF8) == "é\udcff"
    assert encode_text(decode_text(INVALID_UTF8)) == INVALID_UTF8


def test_decode_text_lossy_and_encode_text_lossy_return_valid_utf8():
    assert decode_text_lossy(INVALID_UTF8) == "é\ufffd"
    assert encode_text_lossy("é\udcff") == "é?".encode()
