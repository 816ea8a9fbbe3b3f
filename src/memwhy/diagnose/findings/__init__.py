"""One kind of finding a file: the accounts in, a finding out.
They may import `accounting` and `series`."""
