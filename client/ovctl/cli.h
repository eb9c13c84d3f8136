/* ovctl's command line: its options, what describes a command, and the parser. */
#pragma once

#include <jansson.h>
#include <stdbool.h>
#include <stdint.h>

#include "base/error.h"

/* Error codes of ovctl's own. They never cross the wire, so they are not in base/error.h. */
enum {
    ERR_USAGE = -100,
    ERR_IN_FILE = -101, /* the message begins with a file's position, where editors look for it */
};

enum cli_option {
    OPTION_SOCKET,
    OPTION_JSON,
    OPTION_TIMEOUT,
    OPTION_HELP,
    OPTION_VERSION,
    OPTION_IN,
    OPTION_OUT,
    OPTION_DEVICE,
    OPTION_WAIT,
    OPTION_REFERENCE,
    OPTION_CHECK,
    OPTION_SEED,
    OPTION_STATE,
    OPTION_FOR,
    OPTION_NOTE,
    OPTION_ALL,
    OPTION_BACKEND,
    OPTION_ARCH,
    OPTION_CALL,
    OPTION_POLICY,
    OPTION_OVERRIDES,
    OPTION_OP,
    OPTION_OVERRIDE,
    OPTION_REASON,
    OPTION_NEWER,
    OPTION_OLDER,
    OPTION_FOLLOW,
    OPTION_ONCE,
    OPTION_INTERVAL,
    OPTION_DRY_RUN,
    OPTION_USER,
    OPTION_COUNT
};

#define OPTION(name) (1U << OPTION_##name)
_Static_assert(OPTION_COUNT <= 32, "a command's options are bits of an unsigned");
/* Every command takes the options that come before OPTION_IN. */
#define GLOBAL_OPTIONS (OPTION(IN) - 1)
#define CONTROL_TIMEOUT_MS 5000

struct option_spec {
    const char *name;
    const char *value; /* what help calls its value; NULL for a flag */
    const char *help;
};

struct cli;

struct command {
    const char *name; /* one word, or a group and a word */
    const char *arguments;
    size_t min_args, max_args;
    const char *summary;
    const char *details;
    /*
     * Does the command, and sets *answer, which the caller prints and frees. It may set one even if
     * it fails, as `health` does.
     */
    int (*act)(struct cli *cli, json_t **answer, struct error *err);
    void (*print)(const json_t *answer); /* unless --json was given */
    unsigned options;                    /* OPTION() bits, besides the global ones */
    int timeout_ms;                      /* the default of --timeout */
    bool lists_keys;                     /* its help ends with each op's keys */
};

extern const struct option_spec cli_options[OPTION_COUNT];

struct cli {
    const struct command *commands; /* all of them, ending with a row that has no name */
    const struct command *command;  /* NULL if the help of `group`, or all help, is wanted */
    const char *group;
    const char *options[OPTION_COUNT]; /* NULL if not given, and "" for a flag */
    char **args;                       /* the words after the command's name */
    size_t arg_count;
    char **folders; /* the value of every --overrides */
    size_t folder_count;
    int timeout_ms;
};

/* *cli points into argv. The caller must call cli_clear, whatever the result. */
int cli_parse(const struct command *commands, int argc, char **argv, struct cli *cli,
              struct error *err);
void cli_clear(struct cli *cli);

bool cli_in_group(const struct command *command, const char *group);

/* An option's value for a protobuf string field: "" if it was not given. */
char *cli_text(const struct cli *cli, enum cli_option option);

/* Each parses an option's value, and leaves the result alone if the option was not given. */
int cli_duration(const struct cli *cli, enum cli_option option, uint64_t *ms, struct error *err);
int cli_count(const struct cli *cli, enum cli_option option, int64_t *count, struct error *err);
