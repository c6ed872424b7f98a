"""What the driver of `benchmarks.slow_link` asks of its workers."""

from dataclasses import dataclass

WORKERS = 2

ALONE = "no exchange"  # What a step costs without the link.
DDP = "ddp"
HOOKS = ("ddp-fp16", "ddp-powersgd")
THRESHOLD = "2bit-threshold"
# The others are the methods of examples/digits_slow_link.py.
OURS = (
    *("32bit", "16bit", "8bit", "4bit", "2bit", THRESHOLD, "1bit", "4bit-async", "1bit-async"),
    *("block-momentum", "local-sgd", "diloco"),
)
CONTENDERS = (ALONE, DDP, *HOOKS, *OURS)

_NEARLY_EXACT = ("ddp-fp16", "32bit", "16bit", "8bit")


@dataclass(frozen=True)
class Plan:
    problem: str
    seed: int
    steps: int
    block_steps: int
    contenders: list[str]

    def steps_of(self, contender: str) -> int:
        """On the text, those that are to reach DDP's last loss get more steps than DDP."""
        if self.problem == "digits" or contender == DDP:
            return self.steps
        if contender == ALONE:
            return self.steps // 2
        return self.steps + self.block_steps if contender in _NEARLY_EXACT else self.steps * 3 // 2
