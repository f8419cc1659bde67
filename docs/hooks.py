"""MkDocs hooks that publish the example scripts and render the docstrings' examples."""

from pathlib import Path

import griffe
from mkdocs.structure.files import File

ROOT = Path(__file__).parent.parent


def on_files(files, config):
    for script in sorted(ROOT.glob("examples/*.py")):
        files.append(File.generated(config, f"examples/{script.name}", abs_src_path=str(script)))


def on_page_markdown(markdown, **_):
    return markdown.replace("](../examples/", "](examples/")


class Examples(griffe.Extension):
    """Rewrite "Example:" to "Examples:", the only heading under which Griffe parses `>>>`."""

    def on_instance(self, *, obj, **_):
        if obj.docstring:
            obj.docstring.value = obj.docstring.value.replace("\nExample:\n", "\nExamples:\n")
