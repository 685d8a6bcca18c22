"""Messages of the right types, whose contents need make no sense."""

import typing

import msgspec
from msgspec import inspect

from nbcluster.protocol import messages as m
from nbcluster.protocol.amounts import UNIT

KINDS = typing.get_args(m.AnyMessage)
_INTEGERS = (0, 0, 1, 1, 2, -1, UNIT // 2, UNIT, UNIT, 2 * UNIT, 10**6, 2**62, -(2**62))
_FLOATS = (0.0, 0.01, 1.0, -1.0, 1e300, float("inf"), float("nan"))
_SHAPES = dict(zip(KINDS, inspect.multi_type_info(KINDS), strict=True))


def message(random, kind, word):
    """`word(field)` gives each string. The message has been on the wire, so a peer could have sent it."""
    return m.decode_batch(m.encode([_value(random, _SHAPES[kind], word, "", 0)]))[0]


def _value(random, shape, word, field, depth):
    def part(inner, name=field):
        return _value(random, inner, word, name, depth + 1)

    match shape:
        case inspect.StructType(cls=cls, fields=fields):
            # Most of a long record keeps its defaults, or nearly every message would be refused at once.
            chosen = (it for it in fields if it.required or random.random() < min(0.6, 3 / len(fields)))
            return cls(**{it.name: part(it.type, it.name) for it in chosen})
        case inspect.UnionType(types=types):
            return part(random.choice(types))
        case inspect.VarTupleType(item_type=item) | inspect.ListType(item_type=item):
            return [part(item) for _ in range(random.randint(0, 2 if depth < 6 else 0))]
        case inspect.TupleType(item_types=items):
            return [part(item) for item in items]
        case inspect.LiteralType(values=values):
            return random.choice(values)
        case inspect.EnumType(cls=cls):
            return random.choice(list(cls))
        case inspect.StrType():
            return word(field)
        case inspect.IntType():
            return random.choice(_INTEGERS)
        case inspect.FloatType():
            return random.choice(_FLOATS)
        case inspect.BoolType():
            return random.random() < 0.5
        case inspect.BytesType():
            return random.choice((b"", b"data"))
        case inspect.NoneType():
            return None
    raise msgspec.ValidationError(f"no values are known for {shape}")


def complete(random, kind):
    """A value of any type of the protocol, with every field given. It has not been on the wire."""
    return _complete(random, inspect.type_info(kind), 0)


def _complete(random, shape, depth):
    def part(inner):
        return _complete(random, inner, depth + 1)

    count = random.randint(1, 2) if depth < 6 else 0
    match shape:
        case inspect.StructType(cls=cls, fields=fields) | inspect.DataclassType(cls=cls, fields=fields):
            return cls(**{it.name: part(it.type) for it in fields})
        case inspect.UnionType(types=types):
            return part(random.choice(types))
        case inspect.ListType(item_type=item):
            return [part(item) for _ in range(count)]
        case inspect.VarTupleType(item_type=item):
            return tuple(part(item) for _ in range(count))
        case inspect.TupleType(item_types=items):
            return tuple(map(part, items))
        case inspect.DictType(key_type=key, value_type=value):
            return {part(key): part(value) for _ in range(count)}
        case inspect.FloatType():
            return random.random()  # Never NaN, which would equal nothing.
    return _value(random, shape, lambda _: f"wörd {random.randrange(1000)}", "", depth)
