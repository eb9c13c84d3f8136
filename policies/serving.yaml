# For a server that cares about its slowest reply: no call waits for a compile or a trial, and a
# kernel that hangs is stopped early, if it runs isolated: a leased one has no watchdog.
version: 1

defaults:
  first_call: reference
  launch_timeout: 250ms
  compile_memory: 2GiB

rules:
  # Very long rows are rare here, and not worth a compile each.
  - name: huge-rows
    match: {op: rms_norm, n: {min: 1048577}}
    use: reference

  # Large batches take longer without being stuck.
  - name: prefill
    match: {op: rms_norm, m: {min: 16384}}
    launch_timeout: 2s

  - name: expert-prefill
    match: {op: grouped_gemm, form: m, m: {min: 16384}}
    launch_timeout: 2s
