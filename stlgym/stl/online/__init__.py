"""What runs sample by sample. A spec becomes a circuit over bit masks, which one precompiled kernel interprets."""
