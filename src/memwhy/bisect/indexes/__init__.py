"""The user's package indexes: which are asked, in what order, and what they offer.
It may import only `bisect.tools`, `errors` and `masking`."""
