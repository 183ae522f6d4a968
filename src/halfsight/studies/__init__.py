"""Studies (sweeps): grids of runs, executed locally or on a Slurm cluster."""
