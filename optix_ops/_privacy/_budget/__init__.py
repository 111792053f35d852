"""One epsilon for all releases from a data set, in a ledger that processes can share."""
