"""Write records or text to a file, and read it as rows."""

import json

from hf_emonavi.data.layouts import Columns
from hf_emonavi.data.paths import File
from hf_emonavi.data.reading import read_rows
from hf_emonavi.data.sources import load_source


def written(path, content):
    if isinstance(content, list):
        content = "".join(json.dumps(record) + "\n" for record in content)
    if content is not None:
        path.write_bytes(content.encode())
    return [File(path)]


def rows_of(path, content=None, note=print, **columns):
    return [row for _, row in read_rows(written(path, content), Columns(**columns), None, note)]


def source_of(path, content=None, **columns):
    return load_source(written(path, content), Columns(**columns))
