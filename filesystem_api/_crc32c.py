"""Arithmetic on CRC32C values, for bytes that are checksummed in separate pieces."""

import functools

# Polynomials over GF(2), bit-reflected as CRC32C has them: the top bit is x^0.
_MODULUS = 0x82F63B78
_ONE = 0x80000000


def combine_crc32c(first: int, second: int, second_length: int) -> int:
    """Return the CRC32C of two byte strings joined, given each one's and the second's length."""
    return _multiply(first, _shift(second_length)) ^ second


def _multiply(a: int, b: int) -> int:
    product = 0
    while a:
        if a & _ONE:
            product ^= b
        a = (a << 1) & 0xFFFFFFFF
        b = (b >> 1) ^ _MODULUS if b & 1 else b >> 1
    return product


@functools.lru_cache(maxsize=4096)
def _shift(length: int) -> int:
    """Return x^(8 * length): what `length` more bytes multiply a checksum by."""
    if length <= 1:
        return _ONE >> (8 * length)
    lowest_bit = length & -length
    part = length // 2 if lowest_bit == length else lowest_bit
    return _multiply(_shift(part), _shift(length - part))
