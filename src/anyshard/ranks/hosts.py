"""How the ranks agree on the set of connections that a call uses, and on their addresses."""

import secrets
from typing import NamedTuple

from anyshard.ranks.network import address_towards, is_loopback


class Standing(NamedTuple):
    """What a rank has when a call needs connections."""

    idle: str | None  # the name of the set that it can use again
    host: tuple[str, str]  # a name, and the address that reaches the store
    needed: bool


class NewSet(NamedTuple):
    """What the ranks need to make a set of connections."""

    name: str
    hosts: list[int]  # for each rank, the lowest rank on its host
    landmark: str | None  # some rank's address that is not loopback

    def address(self, own: str) -> str:
        """Where a rank listens, given the address from which it reaches the store.

        That is loopback on the store's own host, if the host's name resolves so.
        """
        return address_towards(self.landmark) if self.landmark and is_loopback(own) else own


def choose_set(ranks: list[Standing]) -> NewSet | bool:
    """A new set; or True to use again the one that all have; or False if nobody needs any."""
    if not any(rank.needed for rank in ranks):
        return False
    if ranks[0].idle is not None and all(rank.idle == ranks[0].idle for rank in ranks):
        return True
    hosts = [rank.host for rank in ranks]
    addresses = dict.fromkeys(address for _, address in hosts)
    landmark = next((address for address in addresses if not is_loopback(address)), None)
    return NewSet(secrets.token_hex(6), lowest_on_host(hosts), landmark)


def lowest_on_host(hosts: list[tuple[str, str]]) -> list[int]:
    """Given each rank's host: for each rank, the lowest rank with the same."""
    lowest: dict[tuple[str, str], int] = {}
    return [lowest.setdefault(host, rank) for rank, host in enumerate(hosts)]


def neighbours(rank: int, hosts: list[int]) -> set[int]:
    """For a host's first rank, those of the hosts before and after it in a ring. Else none."""
    if hosts[rank] != rank:
        return set()
    firsts = sorted(set(hosts))
    at = firsts.index(rank)
    return {firsts[at - 1], firsts[(at + 1) % len(firsts)]}
