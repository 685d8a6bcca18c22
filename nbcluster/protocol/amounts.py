"""Reading amounts as people type them, and writing them as people read them."""

import math
import numbers
import operator
import re
from collections.abc import Iterable, Mapping
from datetime import timedelta
from itertools import islice
from typing import Any

UNIT = 10_000
"""One CPU, GPU or declared resource. Amounts are integers so that adding them back is exact."""

_LARGEST = 2**62
_MOST_IDS = 100_000
_NUMBER = r"(\d+(?:\.\d*)?(?:e[+-]?\d+)?|\.\d+)"
_SECONDS = {
    **dict.fromkeys(("", "s", "sec", "secs", "second", "seconds"), 1.0),
    **dict.fromkeys(("m", "min", "mins", "minute", "minutes"), 60.0),
    **dict.fromkeys(("h", "hr", "hrs", "hour", "hours"), 3600.0),
    **dict.fromkeys(("d", "day", "days"), 86400.0),
    "ms": 0.001,
}


def _bad(option: str, value: object, wanted: str, kind: type[Exception] = ValueError) -> Exception:
    shown = "so large a number" if isinstance(value, int) and abs(value) > 10**60 else repr(value)
    return kind(f"{option} must be {wanted}, not {shown if len(shown) <= 80 else shown[:77] + '...'}.")


def _number(option: str, value: object, wanted: str) -> float:
    if isinstance(value, bool) or not isinstance(value, str | numbers.Real):
        raise _bad(option, value, wanted, TypeError)
    try:
        number = float(value)
    except (ValueError, OverflowError):
        raise _bad(option, value, wanted) from None
    if not abs(number) < _LARGEST:
        raise _bad(option, value, wanted)
    return number


def parse_amount(option: str, value: object) -> int:
    wanted = "a number of zero or more, such as 1 or 0.5"
    number = _number(option, value, wanted)
    if not 0 <= number * UNIT < _LARGEST:
        raise _bad(option, value, wanted)
    if 0 < number < 1 / UNIT:
        raise _bad(option, value, f"0 or at least {1 / UNIT}")
    # Rounding down lets three thirds fit in one.
    return math.floor(number * UNIT + 1e-6)


def parse_count(option: str, value: object, least: int | None = 0) -> int:
    wanted = "a whole number" if least is None else f"a whole number of {least} or more"
    number = _number(option, value, wanted)
    if not number.is_integer() or (least is not None and number < least):
        raise _bad(option, value, wanted)
    return int(number)


def parse_size(option: str, value: object) -> int:
    """Bytes. `4GB` is decimal; `4GiB` is binary, and so is `4g`, as in Slurm and Docker."""
    wanted = "a size such as 512MB or 4GB"
    if isinstance(value, str):
        match = re.fullmatch(_NUMBER + r"\s*([kmgtp]?)(i?b?)", value.strip().lower())
        if not match or (not match[2] and "i" in match[3]):
            raise _bad(option, value, wanted)
        base = 1000 if match[3] == "b" else 1024
        size: float = float(match[1]) * base ** " kmgtp".index(match[2] or " ")
        bare = not match[2] and not match[3]
    else:
        size, bare = _number(option, value, wanted), True
    if not 0 <= size < _LARGEST or (0 < size < 1 and not bare):
        raise _bad(option, value, wanted)
    if bare and 0 < size < 100_000:
        raise ValueError(f"{option}={value} would be {size:g} bytes. Give a unit, such as '{size:g}GB'.")
    return round(size)


def parse_duration(option: str, value: object) -> float:
    """Seconds, from `90`, `90s`, `1.5h`, `1h30m`, `1:30:00` or a timedelta."""
    wanted = "a time above zero, such as 90s, 10m, 1.5h or 1:30:00"
    if isinstance(value, timedelta):
        seconds = value.total_seconds()
    elif not isinstance(value, str):
        seconds = _number(option, value, wanted)
    elif clock := re.fullmatch(r"(?:(\d{1,9})-)?(\d{1,9}):([0-5]\d):([0-5]\d)", value.strip()):
        seconds = sum(int(n or 0) * s for n, s in zip(clock.groups(), (86400, 3600, 60, 1), strict=True))
    else:
        part = _NUMBER + r"\s*([a-z]*)\s*"
        text = value.strip().lower()
        parts = re.findall(part, text)
        known = all(unit in _SECONDS and (unit or len(parts) == 1) for _, unit in parts)
        if not known or re.sub(part, "", text):
            raise _bad(option, value, wanted)
        seconds = sum(float(number) * _SECONDS[unit] for number, unit in parts)
    if not 0 < seconds < 1e10:
        raise _bad(option, value, wanted)
    return seconds


def parse_ids(option: str, value: Any) -> tuple[int, ...]:
    """Device or core numbers, in the order given, from `2`, `[0, 1]`, `"0,1"` or `"0-3"`."""
    wanted = "numbers such as 2, 0,1 or 0-3"
    ids: list[int] = []
    if isinstance(value, str):
        for part in re.split(r"[,\s]+", re.sub(r"\s*-\s*", "-", value).strip("[]() ,")):
            match = re.fullmatch(r"(\d{1,5})(?:-(\d{1,5}))?", part)
            if not match or int(match[2] or match[1]) < int(match[1]) or len(ids) > _MOST_IDS:
                raise _bad(option, value, wanted)
            ids.extend(range(int(match[1]), int(match[2] or match[1]) + 1))
    elif isinstance(value, bytes | Mapping):
        raise _bad(option, value, wanted, TypeError)
    else:
        several = getattr(value, "ndim", 1) and isinstance(value, Iterable)  # A 0-d array is one number.
        for item in islice(value, _MOST_IDS + 1) if several else [value]:
            ids.append(parse_count(option, item if isinstance(item, bool | str) else _index(option, item)))
    if not 0 < len(set(ids)) == len(ids) <= _MOST_IDS:
        raise _bad(option, value, f"{wanted}, each once")
    return tuple(ids)


def _index(option: str, value: Any) -> int:
    try:
        return operator.index(value)
    except TypeError:
        raise _bad(option, value, "whole numbers", TypeError) from None


def parse_text(option: str, value: object) -> str:
    if not isinstance(value, str):
        raise _bad(option, value, "a string", TypeError)
    if not value or len(value) > 1000 or re.search("[\0\ud800-\udfff]", value):
        raise _bad(option, value[:40], "text of 1 to 1,000 characters")
    return value


def parse_pairs(option: str, value: object) -> dict[str, Any]:
    """A dict, or `KEY=VALUE` strings as flags give them."""
    if isinstance(value, Mapping):
        return {parse_text(f"a key of {option}", key): item for key, item in value.items()}
    if not isinstance(value, str | list | tuple):
        raise _bad(option, value, "a dict", TypeError)
    pairs = {}
    for item in [value] if isinstance(value, str) else value:
        key, equals, rest = str(item).partition("=")
        if not key or not equals:
            raise _bad(option, item, "KEY=VALUE")
        pairs[parse_text(f"a key of {option}", key)] = rest
    return pairs


def show_amount(units: int) -> str:
    return f"{units / UNIT:.4f}".rstrip("0").rstrip(".")


def show_size(size: float) -> str:
    for unit in ("bytes", "kB", "MB", "GB"):
        if abs(size) < 999.5:
            return f"{size:.3g} {unit}"
        size /= 1000
    return f"{size:.3g} TB"


def show_duration(seconds: float) -> str:
    if seconds < 10:
        return f"{round(seconds, 1 if seconds >= 1 else 3):g} s"
    minutes, rest = divmod(round(seconds), 60)
    if not minutes:
        return f"{rest} s"
    if minutes < 60:
        return f"{minutes} min {rest} s" if rest else f"{minutes} min"
    return f"{minutes // 60} h {minutes % 60} min" if minutes % 60 else f"{minutes // 60} h"


def show_ids(ids: Iterable[int]) -> str:
    runs: list[list[int]] = []
    for number in sorted(set(ids)):
        if runs and runs[-1][1] == number - 1:
            runs[-1][1] = number
        else:
            runs.append([number, number])
    return ",".join(str(first) if first == last else f"{first}-{last}" for first, last in runs)


def show_resource(resource: str, amount: int) -> str:
    """Such as `2 GPUs`, `4 GB of memory` or `0.5 of licence`."""
    if resource == "memory":
        return f"{show_size(amount)} of memory"
    noun = {"cpus": "CPU", "gpus": "GPU", "workers": "worker"}.get(resource)
    if noun is None:
        return f"{show_amount(amount)} of {resource}"
    return f"{show_amount(amount)} {noun}{'' if 0 < amount <= UNIT else 's'}"


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def a_kind(value: object) -> str:
    """`an int`, `a list`."""
    name = type(value).__name__
    return f"{'an' if name[0] in 'aeiouAEIOU' else 'a'} {name}"


def listed(items: Iterable[str], most: int = 6) -> str:
    """`a, b and c`, cut short so that a sentence stays readable on a large cluster."""
    words = list(items)
    if len(words) > most:
        words[most - 1 :] = [f"{len(words) - most + 1:,} more"]
    return " and ".join(filter(None, [", ".join(words[:-1]), *words[-1:]]))
