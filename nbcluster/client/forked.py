"""A forked child's own connection to its parent's cluster, whose Refs and handles it has inherited."""

import sys
from typing import Any

from nbcluster.client.client import Client
from nbcluster.client.connection import Connection
from nbcluster.client.frontend import Frontend
from nbcluster.client.refs import Ref
from nbcluster.protocol import messages as m
from nbcluster.protocol.peers import Origin


class ForkedConnection(Connection):
    def __init__(self, parent: Client, timeout: float) -> None:
        super().__init__(*parent.way_to_head(), Frontend(), timeout)
        self._parent, self.node_store, self.installations = parent, parent.node_store, parent.installations
        self.send(m.Forked(parent.id))
        self.holds.inherit(parent.holds)
        if util := sys.modules.get("multiprocessing.util"):
            util.Finalize(None, self.close, exitpriority=0)  # Its children skip `atexit`.

    def origin(self) -> Origin:
        return self._parent.origin()

    def sources(self, with_data: bool) -> Ref[Any]:
        return self._parent.sources(with_data) if self.in_worker else super().sources(with_data)
