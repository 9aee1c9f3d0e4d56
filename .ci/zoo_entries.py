"""Usage: zoo_entries.py MANIFEST

Prints the ids of the zoo's entries that need nothing from a fork of Caffe.
"""

import json
import sys
from pathlib import Path

for entry in json.loads(Path(sys.argv[1]).read_text(encoding="utf-8"))["entries"]:
    if not entry.get("fork_layers") and not entry.get("fork_fields"):
        print(entry["id"])
