#include "client/ovctl/files/repro_script.h"

#include <assert.h>
#include <stdlib.h>

#include "base/alloc.h"
#include "base/file.h"
#include "base/text.h"
#include "kernels/contract/shape.h"

#define PLAIN_CHARACTERS "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789_+-./"

/*
 * Spells the text with printf's octal escapes, which are safe in a terminal and in JSON. The shell
 * would drop a newline at its very end.
 */
static char *quote_in_octal(const char *text)
{
    char *word = alloc_zeroed(4 * strlen(text) + 32, 1), *end = stpcpy(word, "\"$(printf -- '");

    for (; *text; text++)
        end +=
            sprintf(end, strchr(PLAIN_CHARACTERS, *text) ? "%c" : "\\%03o", (unsigned char)*text);
    stpcpy(end, "')\"");
    return word;
}

char *repro_script_quote(const char *text)
{
    if (!text_is_clean(text, false))
        return quote_in_octal(text);
    if (*text && !text[strspn(text, PLAIN_CHARACTERS)])
        return alloc_string(text);

    char *word = alloc_zeroed(4 * strlen(text) + 3, 1), *end = word;
    *end++ = '\'';
    for (; *text; text++) {
        if (*text == '\'')
            end = stpcpy(end, "'\\'");
        *end++ = *text;
    }
    *end = '\'';
    return word;
}

/* Whether `run --in` needs this key: most attributes follow from the file's tensors alone. */
static bool chooses_something(const struct call *call, int attr, int64_t value)
{
    struct call without = *call;
    int64_t values[OP_MAX_ATTRS];

    for (int i = 0; i < OP_MAX_ATTRS; i++)
        values[i] = SHAPE_ANY;
    for (int i = 0; i < call->op->operand_count; i++) {
        if (call->op->operands[i].output)
            without.problem.operands[i].dtype = 0;
        without.problem.operands[i].in_place = 0;
    }

    struct call with = without;
    call->op->add_outputs(values, &without);
    values[attr] = value;
    call->op->add_outputs(values, &with);
    /* NOLINTNEXTLINE(bugprone-suspicious-memory-comparison): they began as copies. */
    return memcmp(&with.problem, &without.problem, sizeof with.problem) != 0;
}

/* Every name and word is from the op's own tables, so none needs quoting. */
static void write_keys(FILE *script, const struct call *call)
{
    const struct op *op = call->op;
    struct shape shape = shape_of(call);
    char value[SHAPE_VALUE_BYTES];

    for (int i = 0; i < op->attr_count; i++) {
        if (chooses_something(call, i, shape.values[i]))
            fprintf(script, " %s=%s", op->attrs[i].name,
                    shape_format_value(&op->attrs[i], shape.values[i], value));
    }
    for (int i = 0; i < op->scalar_count; i++) {
        if (!op_shape_fixes_scalar(op, i))
            fprintf(script, " %s=%.9g", op->scalars[i].name, call->problem.scalars[i].value);
    }
}

static const char ON_GENERATED_DATA[] =
    "# Options are passed on: with --arch sm_90, it only compiles, and needs no GPU.\n"
    "exec \"${programs}ovctl\" override check \"$here/" REPRO_OVERRIDE
    "\" --call \"$here/" REPRO_CALL "\" \\\n"
    "    --policy \"$here/" REPRO_POLICY "\" \"$@\"\n";

static const char START_A_DAEMON[] =
    "# It failed on a client's own data, so a daemon of its own audits a call on those tensors.\n"
    "if [ $# -eq 0 ]; then\n"
    "    echo \"usage: $0 INPUTS.safetensors [OPTION...]\" >&2\n"
    "    exit 2\n"
    "fi\n"
    "work=$(realpath -- \"$(mktemp -d)\")\n"
    "export OVD_SOCKET=\"$work/socket\"\n"
    "\"${programs}ovd\" --state \"$work/state\" --policy \"$here/" REPRO_POLICY
    "\" --backend %s \\\n"
    "    --overrides \"$here/" REPRO_OVERRIDE "\" 2>\"$work/log\" &\n"
    "daemon=$!\n"
    "trap 'kill $daemon 2>/dev/null && wait $daemon; rm -rf \"$work\"' EXIT\n"
    "trap 'exit 1' HUP INT TERM\n"
    "until [ -S \"$OVD_SOCKET\" ]; do\n"
    "    kill -0 $daemon 2>/dev/null || { cat \"$work/log\" >&2; exit 1; }\n"
    "    sleep 0.05\n"
    "done\n";

char *repro_script_make(const struct call *call, enum backend backend, bool live)
{
    char *programs = file_beside_program(""), *quoted = repro_script_quote(programs), *text;
    size_t size;
    FILE *script = open_memstream(&text, &size);

    assert(script);
    fprintf(script,
            "#!/bin/sh\n"
            "# Replays the failure in denial.json, and exits with 1 if it happens again.\n"
            "set -eu\n"
            "here=$(realpath -- \"$0\")\n"
            "here=${here%%/*}\n"
            "programs=%s\n"
            "# On another machine, they are looked for in PATH.\n"
            "[ -x \"${programs}ovctl\" ] || programs=\n\n",
            quoted);
    if (live) {
        fprintf(script, START_A_DAEMON, backend_name(backend));
        fprintf(script, "\"${programs}ovctl\" run %s", call->op->name);
        write_keys(script, call);
        fputs(" --wait --out \"$work/out\" --in \"$@\"\n"
              "[ \"$(\"${programs}ovctl\" --json deny list)\" = '[]' ]\n",
              script);
    } else {
        fputs(ON_GENERATED_DATA, script);
    }
    fclose(script);
    free(quoted);
    free(programs);
    return text;
}
