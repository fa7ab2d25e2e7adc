"""Fit docstrings that were written for `help` to the site."""

import re

import griffe


class Docstrings(griffe.Extension):
    """Links each `public_name`, and hides the annotations, which are mostly private aliases."""

    def on_package(self, *, pkg, **_):
        names = [name for name, path in pkg.imports.items() if path.startswith("patchimp._")]
        public = {name: pkg[name].final_target for name in names}

        def link(match):
            return f"[{match[0]}][patchimp.{match[1]}]" if match[1] in public else match[0]

        for documented in [*public.values(), *pkg["datasets"].functions.values()]:
            for part in [documented, *documented.functions.values()]:
                if part.docstring:
                    part.docstring.value = re.sub(r"(?<!`)`(\w+)`", link, part.docstring.value)
                for parameter in getattr(part, "parameters", ()):
                    parameter.annotation = None
                    if str(parameter.default).startswith("_"):  # a constant of the module
                        parameter.default = part.module[str(parameter.default)].value
