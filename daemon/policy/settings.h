/* The settings that `defaults` and each rule can give, and their parsing. */
#pragma once

#include "daemon/policy/matcher.h"
#include "daemon/registry/registry.h"

#define SETTINGS_KEY_COUNT 12

enum first_call { FIRST_CALL_AUTO, FIRST_CALL_REFERENCE, FIRST_CALL_WAIT, FIRST_CALL_COUNT };
extern const char *const policy_first_call_words[FIRST_CALL_COUNT];
enum run_mode { RUN_AUTO, RUN_ISOLATED, RUN_LEASED, RUN_MODE_COUNT };

extern const char *const policy_run_words[RUN_MODE_COUNT];

struct policy_settings {
    uint64_t compile_timeout_ms;
    uint64_t compile_memory_bytes;
    uint64_t launch_timeout_ms;
    uint64_t trial_memory_bytes;
    bool has_trial_memory; /* the policy gives it; a guard's trial has no such limit otherwise */
    uint64_t max_local_bytes;
    uint64_t audit_ppm; /* audited calls per million */
    bool audit_auto;    /* `audit: auto`, with an audit_ppm of 0 */
    bool allow_ptx, allow_nondeterministic, allow_slower;
    enum first_call first_call;
    enum run_mode run;
    bool use_auto;
    /* Unless use_auto: the overrides to try, in order, and the guards that may serve. */
    const struct override *const *use;
    const struct op *const *guards;
    size_t use_count, guard_count;
};

/* The value of each setting that a policy does not give. */
extern const struct policy_settings policy_builtin_settings;

/* The settings of `defaults`, or of a rule. */
struct parsed_settings {
    struct policy_settings values;
    /* These own values.use and values.guards. They are NULL if those are inherited. */
    const struct override **own_use;
    const struct op **own_guards;
};

/* Sets each field's name to a setting's key, ready for fields_read. */
void settings_name_fields(struct field fields[SETTINGS_KEY_COUNT]);

/*
 * Changes the settings whose fields are present. `matcher` is the rule's, or NULL for `defaults`.
 * The caller calls settings_clear, even if this fails.
 */
int settings_read(const struct document *doc, const struct field fields[SETTINGS_KEY_COUNT],
                  const struct registry *registry, const struct matcher *matcher,
                  struct parsed_settings *settings);
void settings_clear(struct parsed_settings *settings);
