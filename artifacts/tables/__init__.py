"""CSV/TSV, Parquet and NPZ tables, read by column name, some rows at a time.

Every column comes as float64, with NaN for a cell that is blank or is not a reading. Anything wrong with a file raises
BadTable, whose message names the file and never quotes a cell.
"""

from interlock.artifacts.tables.file import Format, Kind, TableFile, column_names, read_columns, table_format
from interlock.artifacts.tables.source import BadTable

__all__ = ["BadTable", "Format", "Kind", "TableFile", "column_names", "read_columns", "table_format"]
