"""Every collective, behind one interface."""
