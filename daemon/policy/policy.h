/* A parsed policy, and the pure functions that find the rule, bans and candidates for a call. */
#pragma once

#include "daemon/policy/bans.h"
#include "daemon/policy/settings.h"

#define POLICY_VERSION 1
#define POLICY_LIMIT_BYTES (4 << 20)
#define POLICY_RULE_NAME_BYTES 64
#define POLICY_HASH_BYTES 65
#define POLICY_MAX_WARNINGS 20

/* The text of the shipped policy. */
extern const char policy_shipped_text[];

struct policy_rule {
    char name[POLICY_RULE_NAME_BYTES]; /* empty if it has none */
    size_t name_line;
    size_t line, column; /* where it begins */
    struct matcher matcher;
    struct parsed_settings settings;
};

struct policy {
    struct parsed_settings defaults;
    struct policy_rule *rules;
    size_t rule_count;
    struct ban_list deny, lift;
    char hash[POLICY_HASH_BYTES];
    char *warnings[POLICY_MAX_WARNINGS + 1];
};

/*
 * Parses a policy's text. `path` is used only in messages, which read "path:line:column: message".
 * The policy points at the registry's overrides, which must outlive it.
 */
int policy_parse(const char *path, const char *text, size_t size, const struct registry *registry,
                 struct policy **policy, struct error *err);

/* policy_parse on the contents of a file. Blocks. */
int policy_load(const char *path, const struct registry *registry, struct policy **policy,
                struct error *err);
void policy_free(struct policy *policy);

size_t policy_rule_count(const struct policy *policy);
const struct ban_list *policy_deny_list(const struct policy *policy);
const struct ban_list *policy_lift_list(const struct policy *policy);

/* The SHA-256 of the policy's text, in hex. */
const char *policy_hash(const struct policy *policy);

/* Warnings about names that this machine lacks, and about unlikely times. The list ends in NULL. */
char *const *policy_warnings(const struct policy *policy);

/* The rule that applies to a call. The policy owns what both members point to. */
struct policy_match {
    const char *rule; /* NULL if no rule matched, or if the one that did has no name */
    const struct policy_settings *settings;
};

/* Finds the first rule that matches the call. If none does, the settings are the defaults. */
struct policy_match policy_match(const struct policy *policy, const struct shape *shape,
                                 const struct origin *origin);

/*
 * Iterates over the entries of `deny` that match a call, expired or not. Pass NULL for the first.
 * The last call returns NULL.
 */
const struct ban *policy_next_ban(const struct policy *policy, const struct ban *previous,
                                  const char *override, const struct shape *shape,
                                  const struct origin *origin);

/* Why these settings keep an override from being leased. NULL if they do not. */
const char *policy_why_isolated(const struct policy_settings *settings,
                                const struct override *override);

/* Whether the settings say `use: reference`. */
bool policy_is_reference_only(const struct policy_settings *settings);

/* Whether a rule's `op`, or any `use`, names this guard. */
bool policy_names_guard(const struct policy *policy, const char *name);

/* Whether `use` lets a guard run its kernel. */
bool policy_allows_guard(const struct policy_settings *settings, const struct op *guard);

/* Lists the overrides that `use` allows for this op and back end, in order. Returns their count. */
size_t policy_candidates(const struct policy_settings *settings, const struct registry *registry,
                         const struct op *op, enum backend backend,
                         const struct override *candidates[REGISTRY_MAX_OVERRIDES]);
