#include "client/ovctl/output/settings.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#include "base/array.h"
#include "base/text.h"
#include "base/units.h"
#include "client/ovctl/output/member.h"
#include "client/ovctl/output/print.h"

#define KEYS_PER_LINE 4

static char *format_count(uint64_t count, char out[UNITS_TEXT_BYTES])
{
    snprintf(out, UNITS_TEXT_BYTES, "%" PRIu64, count);
    return out;
}

static char *format_share(uint64_t ppm, char out[UNITS_TEXT_BYTES])
{
    snprintf(out, UNITS_TEXT_BYTES, "%g%%", (double)ppm * 100 / UNITS_WHOLE_PPM);
    return out;
}

static const struct {
    const char *key;
    const char *field; /* of a number; NULL for a word or a flag, whose field is `key` */
    char *(*format)(uint64_t value, char out[UNITS_TEXT_BYTES]);
    const char *absent; /* the value of a word that an old stored denial lacks */
} SETTINGS[] = {
    {"compile_timeout", "compile_timeout_ms", units_format_duration},
    {"compile_memory", "compile_memory_bytes", units_format_size},
    {"launch_timeout", "launch_timeout_ms", units_format_duration},
    {"first_call"},
    {"trial_memory", "trial_memory_bytes", units_format_size},
    {"max_local_bytes", "max_local_bytes", format_count},
    {"audit", "audit_ppm", format_share},
    {"run", .absent = "auto"},
    {"allow_ptx"},
    {"allow_nondeterministic"},
    {"allow_slower"},
};

json_t *settings_as_policy(const json_t *settings)
{
    json_t *policy = json_object();

    for (size_t i = 0; i < ARRAY_COUNT(SETTINGS); i++) {
        const char *key = SETTINGS[i].key, *field = SETTINGS[i].field;
        const char *flag = member_is_true(settings, key) ? "true" : "false";
        const char *word = member_string(settings, key, SETTINGS[i].absent);
        char text[UNITS_TEXT_BYTES];

        if (field)
            word = SETTINGS[i].format((uint64_t)member_integer(settings, field), text);
        if (strcmp(key, "audit") == 0 && member_is_true(settings, "audit_auto"))
            word = "auto";
        /* Only a guard's trial can lack this limit. */
        if (strcmp(key, "trial_memory") == 0 && !member_integer(settings, field))
            word = "not set";
        json_object_set_new(policy, key, json_string(word ? word : flag));
    }
    return policy;
}

void settings_print(const json_t *settings)
{
    if (!json_is_object(settings))
        return;

    json_t *policy = settings_as_policy(settings);
    for (size_t first = 0; first < ARRAY_COUNT(SETTINGS); first += KEYS_PER_LINE) {
        char line[256] = "";
        for (size_t i = first; i < first + KEYS_PER_LINE && i < ARRAY_COUNT(SETTINGS); i++)
            text_append(line, sizeof line, "%s%s %s", *line ? ", " : "", SETTINGS[i].key,
                        member_string(policy, SETTINGS[i].key, ""));
        print_field(first ? "" : "settings", "%s", line);
    }
    json_decref(policy);
}
