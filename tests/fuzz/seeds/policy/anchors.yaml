version: 1
defaults: &base {launch_timeout: 1.5s, max_local_bytes: 64B, audit: 0.5%, allow_ptx: on}
rules:
  - &first
    name: "one"
    match: {op: [rms_norm, grouped_gemm], n: &sizes [64, {min: 1_024, multiple_of: 8}], align: {max: 8}}
    use: [rms_norm.cuda, grouped_gemm.portable, reference]
  - {<<: [*first, *base], name: two, match: {k: *sizes, arch: [sm_80, aarch64], dtype: torch.half}}
  - {match: {backend: cuda, in_place: yes}, run: leased, trial_memory: 1.5GB}
