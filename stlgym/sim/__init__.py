"""The batched simulator: scenarios, layouts, vehicles, movers and sensing."""
