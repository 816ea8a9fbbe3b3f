"""How a recording grows coarser with age and stays within its size: spans, their merging, the cap.
It may import the store's records, blocks and layout."""
