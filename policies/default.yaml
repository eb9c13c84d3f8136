# The policy that ovd applies when it has no file of its own. To change it, copy this to
# ~/.config/ovd/policy.yaml, or pass the copy to `ovd --policy`. The manual page is policy.md.
version: 1

defaults:
  compile_timeout: 30s   # for one variant of an override
  compile_memory: 4GiB
  launch_timeout: 2s     # for one call of an override
  # trial_memory: 4GiB   # for one trial or audit; giving it also limits a guard's trial to it
  max_local_bytes: 0     # of stack and spills, for each thread of a CUDA kernel
  audit: auto            # check a sample of live calls; or a share of all, such as 1%
  first_call: auto       # only a training step waits for a trial, for 4s; or: reference, wait
  run: auto              # shipped overrides run in their callers; or: isolated, leased
  use: auto              # every override that applies, highest priority first

  # Each of these lets an override serve that would be refused.
  allow_ptx: false               # a prebuilt one with only PTX for this GPU
  allow_nondeterministic: false  # one whose manifest says that its bits vary
  allow_slower: false            # one that lost to the reference in its trial

rules:
  # The first rule that matches a call wins. It may set any key of `defaults`.
  # - name: huge-rows
  #   match: {op: rms_norm, n: {min: 1048577}}
  #   use: reference
