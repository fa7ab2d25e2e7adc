"""How much memory a piece of work may take. Work is cut up so that each piece fits its budget."""

# An array that is made and dropped inside a loop. The allocator maps and zeroes larger ones anew.
BATCH_BYTES = 16 << 20

# What one task reads, or makes, of one kind. Every core runs a task, and each holds a few of these.
TASK_BYTES = 48 << 20

# What a process holds for a whole run, or is sent at the start of one.
PROCESS_BYTES = 256 << 20

CELL_BYTES = 4  # of a float32, in which patches are held and counted
