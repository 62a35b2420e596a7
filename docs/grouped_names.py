"""For the API page: keep `a, b: text` in a docstring as one entry, where the parser would take b for a's type."""

import re

import griffe

GROUP = re.compile(r"^ +\w+(, \w+)+:", re.MULTILINE)


class GroupedNames(griffe.Extension):
    def on_instance(self, *, obj, **_):
        if obj.docstring:
            obj.docstring.value = GROUP.sub(lambda names: names[0].replace(", ", ",\u00a0"), obj.docstring.value)
