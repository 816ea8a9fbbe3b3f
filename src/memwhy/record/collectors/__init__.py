"""One kind of reading a file, and the budget that paces them.
They may import `processes`, `helpers` and `launch`."""
