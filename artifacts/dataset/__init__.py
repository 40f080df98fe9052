"""A slot's tables as the gates see them: usable rows only, in order, and checked for leaks between the tiers."""

from interlock.artifacts.dataset.table import Rows, Table
from interlock.artifacts.dataset.tiers import Dataset, Tier, stamp_of

__all__ = ["Dataset", "Rows", "Table", "Tier", "stamp_of"]
