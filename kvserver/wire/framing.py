"""Converts messages to ZeroMQ frames and back: msgpack for headers, raw frames for values."""

import math
from collections.abc import Callable, Sequence
from typing import Any, get_args

import msgpack

from kvserver import __version__
from kvserver.errors import Mismatch, ProtocolError
from kvserver.limits import KIB, MESSAGE_BYTES_MAX
from kvserver.wire.control import Control
from kvserver.wire.data import Batch, Carrier, Entry, Packing, Result
from kvserver.wire.dtypes import Buffer, Sealed
from kvserver.wire.packing import Packed
from kvserver.wire.schema import Schema, problem_text

PROTOCOL = 11
# Every control message starts with this line. Its form must never change, so that any two versions can
# tell each other that they differ.
BANNER = f"kvserver {__version__} (protocol {PROTOCOL})".encode()
# Up to about this size, copying a payload into the header is cheaper than sending it as its own frame.
_INLINE_BYTES_MAX = 8 * KIB

_CONTROL = Schema(Control)
_ENTRIES = Schema(Entry)
_CARRIERS = {_ENTRIES.tags[kind] for kind in get_args(Carrier)}
_RESULT, _READERS = _ENTRIES.tags[Result], _ENTRIES.readers
_PACKINGS = {one.value: one for one in Packing}

Fetch = Callable[[int, int], Buffer | Sealed]
"""Given the number that `attach` returned for a payload, and its length, returns that payload."""


def encode_control(message: Control) -> bytes:
    body: bytes = msgpack.packb(_CONTROL.dump(message))
    return BANNER + b"\n" + body


def decode_control(frame: bytes) -> Control:
    """Raises `Mismatch` if the sender runs another version, and `ProtocolError` for anything else amiss."""
    banner, _, body = frame.partition(b"\n")
    if banner != BANNER:
        if not banner.startswith(b"kvserver "):
            raise ProtocolError("the message is not from kvserver")
        raise Mismatch(
            f"it runs {banner[:80].decode(errors='replace')!r} and this process runs {BANNER.decode()!r}. "
            "Install the same version on every machine."
        )
    message: Control = _CONTROL.load(_unpack(body))
    return message


def encode_batch(
    batch: Batch, attach: Callable[[Buffer], int | None], pack: Callable[[Any], bytes] = msgpack.packb
) -> bytes:
    """Encode a batch, and return its header.

    Each large payload is passed to `attach`. If that returns a number, the header holds the number and the
    length instead of the payload. A packed payload is followed by its description.
    """
    entries, tags = [], _ENTRIES.tags
    for entry in batch.entries:
        plain: list[Any] = [tags[type(entry)], *entry]
        if plain[0] in _CARRIERS and (payload := plain[-1]) is not None:
            data: Any = payload.data if type(payload) is Packed else payload
            if len(data) > _INLINE_BYTES_MAX and (place := attach(data)) is not None:
                data = place, len(data)
            is_packed = type(payload) is Packed
            plain[-1] = (data, len(payload), payload.plane_bytes, payload.divisor) if is_packed else data
        entries.append(plain)
    header: bytes = pack((*batch[:2], entries, *batch[3:]))
    return header


def decode_batch(header: Buffer, fetch: Fetch) -> Batch:
    """Decode a batch. Only a result's payload stays sealed, since the worker knows where it belongs."""
    return load_batch(_unpack(header), fetch)


def load_batch(header: Any, fetch: Fetch) -> Batch:
    """As `decode_batch`, for a header that msgpack has already read."""
    entries, unpacked_bytes = [], 0
    try:
        acknowledged, arrived_s, plains, slice_bytes, patient, number, byte_s, echo, packing, saved = header
        are_whole = (
            type(acknowledged) is type(slice_bytes) is type(number) is type(echo) is type(saved) is int
        )
        if not (are_whole and math.isfinite(arrived_s) and 0 <= byte_s < math.inf):
            raise ValueError("its counters are not numbers")
        for tag, *fields in plains:
            if type(data := fields[-1]) is tuple and tag in _CARRIERS:
                if len(data) == 2:
                    payload = fetch(*data)
                else:
                    payload = _load_packed(fetch, *data)
                    if (unpacked_bytes := unpacked_bytes + len(payload)) > MESSAGE_BYTES_MAX:
                        raise ProtocolError(f"a message unpacks to over {MESSAGE_BYTES_MAX:,} bytes")
                fields[-1] = payload.open() if tag != _RESULT and isinstance(payload, Sealed) else payload
            entries.append(_READERS[tag](fields))
        return Batch(
            acknowledged, arrived_s, entries, slice_bytes, patient is True, number,
            byte_s, echo, _PACKINGS[packing], saved,
        )  # fmt: skip
    except (LookupError, TypeError, ValueError) as error:
        raise ProtocolError(f"malformed batch: {problem_text(error)}") from None


def _load_packed(fetch: Fetch, data: Any, size_bytes: int, planes: tuple[int, ...], divisor: float) -> Packed:
    return Packed(fetch(*data) if type(data) is tuple else memoryview(data), size_bytes, planes, divisor)


def cut_frames(frames: Sequence[Any], size: int) -> Sequence[Any]:
    """Split frames into pieces of at most `size` bytes. A shorter piece, possibly empty, ends each frame."""
    if max(map(len, frames)) < size:
        return frames
    return [memoryview(one)[lo : lo + size] for one in frames for lo in range(0, len(one) + 1, size)]


def join_frames(pieces: list[Buffer], size: int) -> list[Buffer]:
    """Undo `cut_frames`. A frame that is cut short is left for its parser to refuse."""
    if max(map(len, pieces)) < size:
        return pieces
    frames: list[Buffer] = []
    first = 0
    for end, piece in enumerate(pieces, 1):
        if len(piece) < size or end == len(pieces):
            frames.append(piece if end == first + 1 else b"".join(pieces[first:end]))
            first = end
    return frames


def _unpack(data: Buffer) -> Any:
    try:
        return msgpack.unpackb(data, use_list=False)
    except (ValueError, TypeError, msgpack.UnpackException) as error:
        raise ProtocolError(f"malformed msgpack: {type(error).__name__}") from None
