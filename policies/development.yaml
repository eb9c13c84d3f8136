# For work on an override: the first call waits for the compile and the trial, so it already shows
# the override or the reason for its denial.
version: 1

defaults:
  first_call: wait
  compile_timeout: 2m
  allow_slower: true
  run: isolated  # even a shipped override, so that a hang or a fault ends in a denial

rules:
  # A CPU takes far longer than a GPU over the same tensor.
  - name: cpu
    match: {backend: host}
    launch_timeout: 30s
