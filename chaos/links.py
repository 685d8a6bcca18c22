"""Cutting the links of a machine, by rules in its own network namespace."""

import itertools

_numbers = itertools.count()


def cut(host, incoming="drop", outgoing="drop"):
    """Apply these nft rules to all but its loopback. Returns the function that heals the link."""
    table = f"cut{next(_numbers)}"
    chains = (
        f"chain incoming {{ type filter hook input priority 0; iif lo accept; {incoming}; }}\n"
        f"chain outgoing {{ type filter hook postrouting priority 0; oif lo accept; {outgoing}; }}\n"
    )
    host.run("nft", "-f", "-", input=f"table inet {table} {{\n{chains}}}\n")
    return lambda: host.run("nft", "delete", "table", "inet", table)


def deafen(host):
    return cut(host, outgoing="accept")


def mute(host):
    return cut(host, incoming="accept")


def separate(host, other):
    return cut(host, f"ip saddr {other.address} drop", f"ip daddr {other.address} drop")


def reset(host):
    """Break each connection that carries something meanwhile, with whatever is in flight."""
    return cut(host, "tcp flags & (syn | rst) == 0 reject with tcp reset", "accept")


WAYS = (cut, cut, deafen, mute)
