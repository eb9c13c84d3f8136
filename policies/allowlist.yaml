# Overrides run only where they have been approved. A newly installed one serves nothing until
# a rule names it.
version: 1

defaults:
  use: reference

rules:
  - name: hopper-hidden-sizes
    match:
      op: rms_norm
      arch: sm_90
      dtype: [bf16, f16]
      n: {min: 1024, max: 16384, multiple_of: 128}
    use: rms_norm.cuda

  - name: cpu
    match: {op: rms_norm, backend: host}
    use: rms_norm.host
