"""A cluster's keys. A worker only passes them on, and so need not import ZeroMQ."""

from msgspec import Struct


class Keys(Struct, frozen=True):
    """Two secret keys in Z85: one for whatever listens, and one for whatever connects."""

    server: str
    member: str

    def __repr__(self) -> str:
        return "Keys(hidden)"
