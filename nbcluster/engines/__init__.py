"""All that it takes to write an engine, which gets machines for `nbc.add_nodes`. See docs/engines.md.

`nbcluster.engines.testing` has the tests that every engine should pass.
"""

from nbcluster.launch.engine import SCRIPT_OPTIONS, Engine, Order, Report, parse_words
from nbcluster.launch.left_running import Machine
from nbcluster.protocol.amounts import UNIT, parse_count, parse_duration, parse_size, parse_text
from nbcluster.protocol.settings import NodeSettings, parse_path

__all__ = [
    "SCRIPT_OPTIONS",
    "UNIT",
    "Engine",
    "Machine",
    "NodeSettings",
    "Order",
    "Report",
    "parse_count",
    "parse_duration",
    "parse_path",
    "parse_size",
    "parse_text",
    "parse_words",
]
