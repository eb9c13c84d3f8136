version: 1
defaults: {use: [rms_norm.host, guard/swiglu]}
rules:
  - {match: {op: [quack.rmsnorm, guard/rmsnorm], dtype: f64, grad: yes}, use: rmsnorm}
deny:
  - {override: liger.rope, match: {args: 8315}}
