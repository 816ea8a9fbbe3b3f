"""Where memory is and how that changes: the ledger, limits, attribution and the peak.
It may import `series`."""
