"""The memory ceiling: the system's figures, the ledger, and the choice of a plan."""
