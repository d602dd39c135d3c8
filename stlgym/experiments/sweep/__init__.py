"""Many runs from one file, on this machine or a Dask cluster. `running.run_sweep` is the way in."""
