# Every key of format 1, and every form of value.
version: 1
rules:
  - name: one-value
    match: {op: rms_norm, n: 1}
    use: reference
  - name: range
    match: {op: rms_norm, n: {min: 1_000, max: "2000", multiple_of: 128}}
    use: rms_norm.host
    first_call: reference
    run: leased
  - name: lists
    match:
      op: [rms_norm, rms_norm_backward]
      n: [2, {min: 3, max: 4}]
      dtype: [torch.bfloat16, float16]
    use: [frozen.host, rms_norm.cuda, rms_norm.host, reference]
    run: auto
  - name: Any-Case
    MATCH: {OP: RMS_NORM, N: 5, Dtype: F32}
    Use: AUTO
    Launch_Timeout: 3S
    Trial_Memory: 2gib
  - name: anchor
    match: &few {op: rms_norm, n: 6, m: {max: 4}}
    <<: &strict {launch_timeout: 1ms, audit: 100%}
  - name: merge
    match: {<<: *few, m: {max: 64}}
    <<: *strict
    audit: 0.0001%
  - name: gpu
    match: {backend: cuda, arch: [sm_90, sm_100], n: 7}
    use: reference
  - name: cpu
    match: {backend: host, arch: [x86_64, aarch64, ppc64le, riscv64, s390x, loongarch64], n: 7}
  - match: {op: rms_norm, n: 8}
    compile_timeout: 2m
    launch_timeout: 1h
    compile_memory: 1TiB
    trial_memory: 512KiB
    max_local_bytes: 64B
    audit: 0%
    allow_ptx: no
    allow_nondeterministic: off
    allow_slower: false
  - name: short-units
    match: {op: rms_norm, n: 9}
    compile_timeout: 3650d
    compile_memory: 1Ti
    trial_memory: 1.5Gi
    max_local_bytes: 2Ki
  - name: decimal-units
    match: {op: rms_norm, n: 10}
    compile_memory: 2GB
    trial_memory: 300MB
    max_local_bytes: 1kB
  - name: other-units
    match: {op: rms_norm, n: 11}
    compile_memory: 1TB
    trial_memory: 64Mi
    max_local_bytes: 0
  - name: rms_norm
    match:
      {op: rms_norm, m: 3, n: 12, dtype: f16, weight: f32, rstd: no, layout: sliced, align: 4,
       out_dtype: f32, weight_offset: yes, round_before_weight: true, bias: f16, residual: yes,
       in_place: residual}
  - name: rms_norm_backward
    match:
      {op: rms_norm_backward, m: 3, n: 12, dtype: bf16, weight: f32, layout: strided, align: 2,
       weight_offset: yes, dy_dtype: f32, dresidual: yes, dx: yes, dweight: none, dbias: f32}
  - name: grouped_gemm
    match:
      {op: grouped_gemm, form: masked, groups: 2, m: 16, n: 32, k: 128, dtype: e4m3, scaling: row,
       out_dtype: f32, accumulate: yes, a_layout: row, b_layout: column, out_layout: strided,
       align: 16, out_align: 4}
    use: [grouped_gemm.hopper, grouped_gemm.portable]
  - name: prenorm_gemm
    match: {op: prenorm_gemm, m: 3, n: 12, k: 64, layout: contiguous, align: 16}
  - name: the-rest
    launch_timeout: 250ms
defaults:
  use: [rms_norm.host]
  first_call: wait
  run: isolated
  compile_timeout: 45s
  compile_memory: 3GiB
  launch_timeout: 1.5s
  trial_memory: 256MiB
  max_local_bytes: 128
  audit: 2.5%
  allow_ptx: true
  allow_nondeterministic: yes
  allow_slower: on
