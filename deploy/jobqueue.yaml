# Settings for --cluster slurm. Copy this to ~/.config/dask/, and edit it.
jobqueue:
  slurm:
    cores: 16                    # a job; each core gets a worker
    memory: 32GB
    walltime: "01:00:00"
    queue: null
    account: null
    interface: null              # such as ib0, if nodes reach the login node only there
    log-directory: slurm-logs
    job-script-prologue: []      # such as ["module load cuda"]
    # For GPUs. Each card gets a worker, and the job's other cores get workers without one.
    # job-extra-directives: ["--gres=gpu:4"]
