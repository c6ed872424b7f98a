"""How fast each codec is on one core, and how much of normally distributed values one push loses.

    python -m benchmarks.codec_speed

Encoding is all that a sender does: it adds the residual, encodes, decodes again and keeps the difference.
Both directions go through 100 MB in the largest slices that travel, and count megabytes of float32.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from kvserver.core.error_feedback import Encoder
from kvserver.limits import MESSAGE_BYTES_MAX
from kvserver.wire.codecs import CODECS, Threshold
from kvserver.wire.compression import checked_compression

TARGET_MB_S = 500
SLICE_VALUES = MESSAGE_BYTES_MAX // 4
# As small as real gradients, some of which float16 holds only as subnormal numbers.
DEVIATION = 1e-3
SETTINGS: dict[str, dict[str, Any]] = {
    "1bit": {"type": "1bit"},
    "2bit": {"type": "2bit", "threshold": DEVIATION},
    **{f"qbit, {bits} bits": {"type": "qbit", "bits": bits} for bits in (2, 4, 8)},
    **{f"topk, k={k}": {"type": "topk", "k": k} for k in (64, 256)},
    "fp16": {"type": "fp16"},
    "bf16": {"type": "bf16"},
}


def median_s(work: Callable[[], object], turns: int) -> float:
    times_s = []
    for _ in range(turns):
        start = time.perf_counter()
        work()
        times_s.append(time.perf_counter() - start)
    return statistics.median(times_s)


def measure(setting: dict[str, Any], slices: int, turns: int) -> tuple[float, float, float, float]:
    """Megabytes a second to encode and to decode, the ratio of the sizes, and the relative error."""
    values = np.random.default_rng(0).standard_normal((slices, SLICE_VALUES), np.float32) * DEVIATION
    coding, threshold = checked_compression(setting)
    encoder = Encoder(coding, Threshold(threshold, threshold), np.zeros(values.size, np.float32))

    def encode() -> list[memoryview]:
        return [encoder.encode(row, number * SLICE_VALUES) for number, row in enumerate(values)]

    def decode() -> None:
        for data in encoded:
            CODECS[coding].decode(data, SLICE_VALUES)

    encoded = encode()
    error = np.linalg.norm(CODECS[coding].decode(encoded[0], SLICE_VALUES) - values[0])
    size_mb, ratio = values.nbytes / 1e6, values.nbytes / sum(map(len, encoded))
    speeds = size_mb / median_s(encode, turns), size_mb / median_s(decode, turns)
    return *speeds, ratio, float(error / np.linalg.norm(values[0]))


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.codec_speed",
        description=__doc__,
        formatter_class=argparse.RawTextHelpFormatter,
    )
    parser.parse_args()
    print(f"| type | times smaller | error | encode, MB/s | decode, MB/s | {TARGET_MB_S} MB/s |")
    print("|---|---|---|---|---|---|")
    for name, setting in SETTINGS.items():
        encode, decode, ratio, error = measure(setting, slices=96, turns=5)
        verdict = "met" if min(encode, decode) >= TARGET_MB_S else "**not met**"
        print(f"| {name} | {ratio:.1f} | {error:.2g} | {encode:,.0f} | {decode:,.0f} | {verdict} |")


if __name__ == "__main__":
    main()
