"""What the files in the folder of a store or a result are called."""

import re

RECORD_GROUP = "_patchimp"  # a zarr subgroup, which other readers pass over
RECORD = f"{RECORD_GROUP}/zarr.json"
WORK = "_run"  # a folder that is there only until the writing ends
MANIFEST = f"{WORK}/manifest.json"
# A store is zarr of format 3, and a result is zarr of format 2.
ROOT_FILES = {"store": ("zarr.json",), "result": (".zgroup", ".zmetadata", ".zattrs")}
ARRAY_DESCRIPTION = {"store": "zarr.json", "result": ".zarray"}

# These two match a name inside the folder of one array.
CHUNK = re.compile(r"(c|\d+)([./]\d+)*")
ARRAY_FILE = re.compile(rf"zarr\.json|\.zarray|\.zattrs|{CHUNK.pattern}")

# Locks and scratch files, which a writer may leave even before there is a record.
LOCK_OR_SCRATCH_FILE = re.compile(
    rf"{WORK}/(lock(\.next)*(\.\w+\.partial)?|(rows|new)-[0-9a-f]{{12,}}/.+)"
)
# What a writer keeps besides the arrays, which is taken for ours only beside a record.
BOOKKEEPING_FILE = re.compile(
    rf"{WORK}/(manifest\.json|blocks-[^/]+/.+)|_patchimp/(zarr\.json|\.zgroup|scratch/.+)"
    r"|.*\.[0-9a-f]{32}\.partial"  # any file that was half written
)
# File managers leave these wherever they look.
LITTER = re.compile(r"(?i)(.*/)?(\.DS_Store|Thumbs\.db|desktop\.ini|\.directory|\._[^/]*)")
