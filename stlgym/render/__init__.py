"""Drawing of plain state with pygame."""
