"""Fit pages written for GitHub, and docstrings written for `help`, to the site."""

import re
from pathlib import Path

import griffe
from mkdocs.structure.files import File

ROOT = Path(__file__).parents[2]


def on_files(files, config):
    """Bring in the files outside docs/ that the pages link to."""
    for path in [ROOT / "CHANGELOG.md", ROOT / "CONTRIBUTING.md", *ROOT.glob("notebooks/*.ipynb")]:
        files.append(File.generated(config, path.relative_to(ROOT).as_posix(), abs_src_path=path))
    return files


def on_page_markdown(markdown, **_):
    """On the site, those files stand beside the pages."""
    return re.sub(r"\]\((\.\./|docs/)", "](", markdown)


class Docstrings(griffe.Extension):
    """Link each `public_name`, and hide annotations, which are mostly `Any` or private."""

    def on_package(self, *, pkg, **_):
        names = [name for name, path in pkg.imports.items() if path.startswith("patchimp._")]
        public = {name: pkg[name].final_target for name in names}

        def link(match):
            return f"[{match[0]}][patchimp.{match[1]}]" if match[1] in public else match[0]

        for own in [*public.values(), *pkg["datasets"].functions.values()]:
            for part in [own, *own.functions.values()]:
                if part.docstring:
                    part.docstring.value = re.sub(r"(?<!`)`(\w+)`", link, part.docstring.value)
                for parameter in getattr(part, "parameters", ()):
                    parameter.annotation = None
                    if str(parameter.default).startswith("_"):  # a constant of the module
                        parameter.default = part.module[str(parameter.default)].value
