"""For the API reference: show the example that ends a docstring as code."""

import griffe


class FenceExamples(griffe.Extension):
    def on_instance(self, *, obj, **_):
        if obj.docstring and ">>>" in obj.docstring.value:
            obj.docstring.value = obj.docstring.value.replace(">>>", "```python\n>>>", 1) + "\n```"
