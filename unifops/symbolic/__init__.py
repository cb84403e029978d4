"""The array API over a graph whose sizes are not all known.

The reference computes with shapes, and frameworks that build such graphs give None or -1 in them. So their plugins
wrap each argument in a `Symbol`, whose shape holds `Size`s, and supply just the few operations of a `Graph`.
"""

from unifops.symbolic.framework import Reading, Symbolic, map_leaves
from unifops.symbolic.symbol import Graph, Symbol

__all__ = ["Graph", "Reading", "Symbol", "Symbolic", "map_leaves"]
