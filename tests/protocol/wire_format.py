"""Describing everything that goes on the wire, in text that changes whenever the format does.

After raising `WIRE_VERSION`, record the new format with `python -m tests.protocol.wire_format`.
"""

import typing
from pathlib import Path

import msgspec
from msgspec import inspect

from nbcluster.protocol import messages as m
from nbcluster.protocol import peers, steering

QUERIES = {
    query for each in (m.AnyQuery, peers.PeerQuery, steering.SteeringQuery) for query in typing.get_args(each)
}
# An assignment, its allocation and an answer's contents travel as bytes, so no message's type leads to them.
ROOTS = (
    m.AnyMessage,
    peers.PeerQuery,
    steering.SteeringQuery,
    steering.Question,
    steering.StopReport,
    m.Assignment,
    m.Allocation,
    *(query.answer_type() for query in QUERIES),
)


def recorded(version):
    return Path(__file__).with_name("wire_formats") / f"{version}.txt"


def describe(roots=ROOTS):
    """One line for each record that can be reached from these types, and one for each query's answer."""
    records = {}
    for root in inspect.multi_type_info(roots):
        _spell(root, records)
    answers = [
        f"{query.__name__} is answered by {_spell(inspect.type_info(query.answer_type()), records)}"
        for query in QUERIES
    ]
    return "\n".join([*sorted(records.values()), *sorted(answers), ""])


def _spell(info, records):
    """A type's name. The records that it mentions are added to `records`."""

    def each(infos):
        return [_spell(part, records) for part in infos]

    match info:
        case inspect.StructType(cls=cls) | inspect.DataclassType(cls=cls):
            if cls not in records:
                records[cls] = ""  # A record may contain itself.
                records[cls] = _record(info, records)
            return cls.__name__
        case inspect.UnionType(types=types):
            return " | ".join(sorted(each(types)))
        case inspect.LiteralType(values=values):
            return " | ".join(sorted(map(repr, values)))
        case inspect.VarTupleType(item_type=item) | inspect.ListType(item_type=item):
            return f"list[{_spell(item, records)}]"
        case inspect.TupleType(item_types=items):
            return f"tuple[{', '.join(each(items))}]"
        case inspect.DictType(key_type=key, value_type=value):
            return f"dict[{', '.join(each((key, value)))}]"
        case inspect.EnumType(cls=cls):
            return " | ".join(sorted(repr(member.value) for member in cls))
        case inspect.StrType() | inspect.BytesType() | inspect.IntType() | inspect.FloatType():
            return type(info).__name__.removesuffix("Type").lower()
        case inspect.BoolType():
            return "bool"
        case inspect.NoneType():
            return "None"
    raise TypeError(f"Teach _spell to describe {info}.")


def _record(info, records):
    fields = []
    for field in info.fields:
        text = f"{field.encode_name}: {_spell(field.type, records)}"
        if field.default is not msgspec.NODEFAULT:
            text += f" = {field.default!r}"
        elif field.default_factory is not msgspec.NODEFAULT:
            text += f" = {field.default_factory()!r}"
        fields.append(text)
    layout = "array" if getattr(info, "array_like", False) else "map"
    if tag := getattr(info, "tag", None):
        layout += f" tagged {tag}"
    return f"{info.cls.__name__}, {layout}: ({', '.join(fields)})"


if __name__ == "__main__":
    path = recorded(m.WIRE_VERSION)
    if path.exists():
        raise SystemExit(f"Wire version {m.WIRE_VERSION} is recorded already. Raise WIRE_VERSION first.")
    path.write_text(describe())
