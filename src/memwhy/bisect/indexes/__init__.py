"""The user's package indexes: which are asked, in what order, and what they offer.

The rule throughout is that a private package's name never reaches an index that uv would not ask.
The package may import only `bisect.tools`, `errors` and `masking`.
"""
