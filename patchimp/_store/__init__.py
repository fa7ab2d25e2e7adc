"""Rasters, tables and arrays to the store, and the store to disk and back."""

from patchimp._store.in_memory import from_arrays, from_table
from patchimp._store.storage import open_store, save_store

__all__ = ["from_arrays", "from_table", "open_store", "save_store"]
