/* The inside of a parsed policy. */
#pragma once

#include "daemon/policy/settings.h"

struct rule {
    char name[POLICY_RULE_NAME_BYTES]; /* empty if it has none */
    size_t name_line;
    size_t line, column; /* where it begins */
    struct matcher matcher;
    struct settings settings;
};

struct policy {
    struct settings defaults;
    struct rule *rules;
    size_t rule_count;
    struct ban_list deny, lift;
    char hash[POLICY_HASH_BYTES];
    char *warnings[POLICY_MAX_WARNINGS + 1];
};
