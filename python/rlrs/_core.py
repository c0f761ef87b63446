"""Stands where the extension is not built. Python prefers the extension; import-linter sees only this."""

raise ImportError("rlrs's extension is not built. In a clone, run `make build` or `pip install .`.")
