"""The batched simulator of 2-D mode-switching vehicles."""
