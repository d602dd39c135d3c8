"""Signal Temporal Logic: the language, the offline engines and the online monitor."""
