"""The time that a row of `kvfold bench --json` should take on an H100."""

from typing import Any

Row = dict[str, Any]

# The share of the floor's speed that decode should reach, from so many bytes at head size 128.
_DECODE_SHARES = ((196, 0.95), (128, 0.90), (100, 0.78), (0, 0.60))
_FIXED_US = 5
_DRAFTS_OVER_DECODE = 1.4
_MOST_DRAFTS = 4
_PREFILL_TFLOPS = 550
_STORE_SHARE = 0.75
_SMALL_STORE_US = 3


def work_of(op: str, row: Row) -> str:
    if op == "store":
        return op
    queries = [part.partition(":")[2] or "1" for part in row["size"].split("+")]
    if not all(count.isdigit() and int(count) <= _MOST_DRAFTS for count in queries):
        return "prefill"
    return "decode" if set(queries) == {"1"} else "drafts"


def target_us(work: str, row: Row, slot_bytes: int) -> float:
    floor: float = row["floor_us"]
    if work == "store":
        return max(floor / _STORE_SHARE, _SMALL_STORE_US)
    share = next(share for least, share in _DECODE_SHARES if slot_bytes >= least)
    decode = floor / share + _FIXED_US
    if work == "decode":
        return decode
    arithmetic: float = row["tflops"] * row["time_us"] / _PREFILL_TFLOPS + _FIXED_US
    return max(_DRAFTS_OVER_DECODE * decode, arithmetic)
