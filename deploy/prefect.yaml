# From the repository's root, with PREFECT_API_URL set:
#   prefect work-pool create gmdist --type process
#   prefect deploy --all --prefect-file deploy/prefect.yaml
#   prefect worker start --pool gmdist
name: gmdist

# Specs and stores are relative to this folder: the worker's $GMDIST_HOME.
pull:
  - prefect.deployments.steps.set_working_directory:
      directory: "{{ $GMDIST_HOME }}"

definitions:
  shared: &shared
    entrypoint: gmdist.flows.sweep.sweep
    work_pool:
      name: gmdist
    concurrency_limit:           # a run that is still going is not joined by the next
      limit: 1
      collision_strategy: CANCEL_NEW

deployments:
  - <<: *shared
    name: refine
    description: Adds draws each night until every cell is precise enough, or its budget is spent.
    parameters:
      spec: deploy/refine.toml
      store: runs/refine.zarr
      cluster: local
    schedules:
      - cron: "0 2 * * *"

  - <<: *shared
    name: inference
    description: Runs an inference sweep each week, doing only what its spec has gained.
    parameters:
      spec: digits
      store: runs/digits.zarr
      cluster: local
    schedules:
      - cron: "0 4 * * 0"
