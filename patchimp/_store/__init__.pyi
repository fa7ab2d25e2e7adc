from .description import describe as describe
from .in_memory import from_arrays as from_arrays
from .in_memory import from_table as from_table
from .storage import open_store as open_store
from .storage import save_store as save_store
