"""Sockets, keys, liveness and flow control. The only importer of zmq."""
