"""What the files in the folder of a store or a result are called."""

import re

RECORD_GROUP = "_patchimp"  # a zarr subgroup, which other readers pass over
RECORD = f"{RECORD_GROUP}/zarr.json"
WORK = "_run"  # there only until the writing ends
MANIFEST = f"{WORK}/manifest.json"
ROOT_FILES = {"store": ("zarr.json",), "result": (".zgroup", ".zmetadata", ".zattrs")}
ARRAY_DESCRIPTION = {"store": "zarr.json", "result": ".zarray"}

CHUNK = re.compile(r"(c|\d+)([./]\d+)*")
ARRAY_FILE = re.compile(rf"zarr\.json|\.zarray|\.zattrs|{CHUNK.pattern}")
# What a writer may leave before there is a record, and what it keeps once there is one.
PASSING = re.compile(rf"{WORK}/(lock(\.next)*(\.\w+\.partial)?|(rows|new)-[0-9a-f]{{12,}}/.+)")
KEPT = re.compile(
    rf"{WORK}/(manifest\.json|blocks-[^/]+/.+)|_patchimp/(zarr\.json|\.zgroup|scratch/.+)"
    r"|.*\.[0-9a-f]{32}\.partial"  # any file that was half written
)
# File managers leave these wherever they look.
LITTER = re.compile(r"(?i)(.*/)?(\.DS_Store|Thumbs\.db|desktop\.ini|\.directory|\._[^/]*)")
