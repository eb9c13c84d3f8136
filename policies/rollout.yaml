# Brings a kernel into service a step at a time. Here rms_norm.cuda stands for the new one: put your
# override's name in its place, and the one that it replaces after it, as in [new, old].
# Each step is one edit, and takes effect when the file is saved.
version: 1

rules:
  # A trial has only generated data, so at first every live call is checked against the reference
  # too. That is slow, but no wrong answer gets out: a mismatch denies that variant of the
  # kernel, and the caller gets the reference's result.
  - name: rollout
    match: {op: rms_norm, backend: cuda}
    use: rms_norm.cuda  # to roll back: the old override, or reference
    audit: 100%         # then 1%, once `ovctl status` shows many audits and no mismatch; then auto
    # It runs under the watchdog, at the cost of a round trip for each call.
    # The last step gives that up: a leased kernel runs in its caller, and its faults kill that.
    run: isolated       # then leased, once it has served for a while with no denial
