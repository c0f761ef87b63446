"""The backend on the Rust table. No other part of the replay buffers imports the extension."""

from rlrs._core import FILE_NAME, MAX_BATCH, DamagedTableError, NothingToSampleError, Table
from rlrs.data.replay_buffers._engine._objects import PICKLE_REFUSAL, split_rows
from rlrs.data.replay_buffers._engine._table import (
    Collator,
    EngineBackend,
    TableEpoch,
    UnlikeRows,
    blank_table,
    table_in_directory,
)

__all__ = [
    "FILE_NAME",
    "MAX_BATCH",
    "PICKLE_REFUSAL",
    "Collator",
    "DamagedTableError",
    "EngineBackend",
    "NothingToSampleError",
    "Table",
    "TableEpoch",
    "UnlikeRows",
    "blank_table",
    "split_rows",
    "table_in_directory",
]
