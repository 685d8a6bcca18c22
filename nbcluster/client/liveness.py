"""What a client makes of its head's silence, and tells the user."""

from nbcluster.client.client import Client
from nbcluster.errors import ClusterLostError
from nbcluster.transport.uplink import HEAD_SILENCE, AnyUplink

_WARN_AFTER = 10


class Liveness:
    def __init__(self, client: Client, uplink: AnyUplink) -> None:
        self._client, self._uplink = client, uplink
        self._warned = self._told_to_restart = False
        self._network_down_at = _WARN_AFTER

    def heartbeat(self) -> None:
        """A silent head is reported within 30 s. A dead network or a restart is waited for, for the grace."""
        uplink = self._uplink
        uplink.heartbeat()
        if uplink.awaits_restart:
            self._await_restart()
            return
        if uplink.silent < _WARN_AFTER and not (self._told_to_restart and uplink.silent > 1):
            self._network_down_at = _WARN_AFTER
            if self._warned:
                self._client.frontend.notice("The head answers again. Nothing was lost.")
            if self._client.lost:
                self._client.set_lost("")
            self._warned = self._told_to_restart = False
            self._client.absence = ""
            return
        self._client.absence = f"The head at {uplink.address} has been silent for {uplink.silent} s."
        if not self._warned:
            self._warned = True
            self._client.frontend.notice(
                f"The head at {uplink.address} has been silent for {_WARN_AFTER} s. Still trying."
            )
        if not uplink.address.startswith("tcp://"):
            if uplink.silent > HEAD_SILENCE:
                self._client.set_lost(
                    "The head's process is there, but does not answer. Restart with nbc.shutdown()."
                )
        elif uplink.given_up or (self._told_to_restart and uplink.silent > uplink.grace):
            raise ClusterLostError(f"its head at {uplink.address} was silent for {uplink.silent} s")
        elif self._client.lost:
            return
        elif uplink.network_is_down():
            self._network_down_at = uplink.silent
        elif uplink.silent >= self._network_down_at + HEAD_SILENCE - _WARN_AFTER:
            # Not at once: a network that has just come back takes a probe before ZeroMQ has reconnected.
            self._client.set_lost(f"The head at {uplink.address} does not answer. {self._remedy()}")

    def _await_restart(self) -> None:
        self._network_down_at = self._uplink.silent
        self._client.absence = f"No head is at {self._uplink.address}, so work waits. {self._remedy()}"
        if not self._told_to_restart:
            self._warned = self._told_to_restart = True
            self._client.frontend.notice(self._client.absence)

    def _remedy(self) -> str:
        left = max(0, self._uplink.grace - self._uplink.silent)
        return (
            f"If it has ended, start it again with the same `nbcluster head` command, and if a tunnel broke, "
            f"open it again. Within {left:.0f} s, nothing is lost."
        )
