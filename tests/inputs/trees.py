"""Folders of made-up corpora. A recording or a picture holds just its own path, since these tests decode none."""

import json

from semdec.inputs.media import media_kind


def write_tree(folder, tree):
    """`tree` maps a path to its text, or to a list of JSON rows. The key "media" has paths, with spaces between."""
    tree = dict(tree)
    media = tree.pop("media", "")
    for name in media.split() if isinstance(media, str) else media:
        assert media_kind(name)
        tree[name] = name
    for name, content in tree.items():
        if isinstance(content, dict):
            content = json.dumps(content)
        elif isinstance(content, list):
            content = "\n".join(map(json.dumps, content))
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(content.replace("$HERE", str(folder)), "utf-8")
    return folder


def content_of(row):
    """Return the path with which a row's file was written."""
    content = row.media.content
    return (content if isinstance(content, bytes) else content.read_bytes()).decode()
