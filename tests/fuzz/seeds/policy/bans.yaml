version: 1
rules:
  - match: {user: [0, nobody], device: [1, host0], m: 65..128}
    audit: 100%
deny:
  - override: rms_norm.host
    match: {n: [64, 512../128], dtype: bf16, backend: host}
    note: wrong on long rows
    expires: 2040-03-01T09:30:15.5+02:00
lift:
  - {override: gone.cuda, before: 2030-01-01, reason: wrong_result, match: {arch: sm_90}}
