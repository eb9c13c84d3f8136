#include "client/ovctl/help.h"

#include <ctype.h>
#include <stdlib.h>
#include <string.h>

#include "base/alloc.h"
#include "base/text.h"
#include "base/units.h"
#include "client/ovctl/output/print.h"
#include "client/ovctl/output/wrap.h"
#include "kernels/contract/op.h"

#define TERM_BYTES 96
#define TEXT_BYTES 512

/* On a terminal, the text is wrapped to its width. Anywhere else it keeps its own line breaks. */
static void print_paragraph(const char *text)
{
    char *copy = alloc_string(text);

    for (char *end = copy; wrap_limit(stdout) != WRAP_UNLIMITED && (end = strchr(end, '\n'));)
        *end = ' ';
    wrap_write(stdout, wrap_limit(stdout), "", copy);
    free(copy);
}

static void print_term(int width, const char *term, const char *meaning)
{
    char *lead = alloc_format("  %-*s ", width - 1, term);

    print_item(lead, "%s", meaning);
    free(lead);
}

static void print_options(const char *heading, uint64_t options)
{
    if (options)
        printf("\n%s:\n", heading);
    for (int i = 0; i < OPTION_COUNT; i++) {
        const struct option_spec *spec = &cli_options[i];
        char term[TERM_BYTES];

        snprintf(term, sizeof term, "--%s %s", spec->name, spec->value ? spec->value : "");
        if (options >> i & 1)
            print_term(20, term, spec->help);
    }
}

static void print_attribute(const struct op *op, int index)
{
    const struct op_attr *attr = &op->attrs[index];
    char term[TERM_BYTES], meaning[TEXT_BYTES];

    snprintf(term, sizeof term, op_attr_source(op, index) >= 0 ? "%s=(as %s)" : "%s=%s", attr->name,
             attr->fallback ? attr->fallback : "(chosen)");
    text_copy(meaning, sizeof meaning, attr->help);
    for (int i = 0; attr->words && attr->words[i]; i++)
        text_append(meaning, sizeof meaning, "%s%s", i ? ", " : ": ", attr->words[i]);
    print_term(24, term, meaning);
}

static char *list_tensors(const struct op *op, bool outputs, char list[TEXT_BYTES])
{
    *list = '\0';
    for (int i = 0; i < op->operand_count; i++) {
        const struct op_operand *operand = &op->operands[i];
        if (operand->output == outputs)
            text_append(list, TEXT_BYTES, "%s%s%s", *list ? ", " : "", operand->name,
                        operand->optional ? " (optional)" : "");
    }
    return list;
}

static void print_op(const struct op *op)
{
    char inputs[TEXT_BYTES], outputs[TEXT_BYTES];

    putchar('\n');
    print_line("Keys of %s, with their defaults:", op->name);
    for (int i = 0; i < op->attr_count; i++)
        print_attribute(op, i);
    for (int i = 0; i < op->scalar_count; i++) {
        char term[TERM_BYTES];
        snprintf(term, sizeof term, "%s=%g", op->scalars[i].name, op->scalars[i].fallback);
        if (op_attr_index(op, op->scalars[i].name) < 0)
            print_term(24, term, "a scalar");
    }
    print_item("  ", "Inputs: %s; outputs: %s.", list_tensors(op, false, inputs),
               list_tensors(op, true, outputs));
}

static void print_command(const struct command *command)
{
    char timeout[UNITS_TEXT_BYTES];

    print_item("Usage: ", "ovctl %s%s%s [OPTION...]", command->name, *command->arguments ? " " : "",
               command->arguments);
    putchar('\n');
    print_line("%c%s.", toupper(*command->summary), command->summary + 1);
    print_paragraph(command->details);
    print_options("Options", command->options);
    print_options("Global options", GLOBAL_OPTIONS);
    printf("\nThe default --timeout is %s.\n",
           units_format_duration((uint64_t)command->timeout_ms, timeout));
    for (const struct op *const *op = op_table; command->lists_keys && *op; op++)
        print_op(*op);
}

static void print_overview(const struct command *commands, const char *group)
{
    puts("Usage: ovctl COMMAND [OPTION...]\n\nInspect and control the ovd daemon.\n\nCommands:");
    for (const struct command *row = commands; row->name; row++) {
        char term[TERM_BYTES];
        snprintf(term, sizeof term, "%s %s", row->name, row->arguments);
        if (!group || cli_in_group(row, group))
            print_term(40, term, row->summary);
    }
    print_options("Global options", GLOBAL_OPTIONS);
    putchar('\n');
    print_line("Exit status: 0 done, 1 refused or failed, 2 wrong usage, 3 no daemon.");
    print_line("`ovctl help COMMAND` has a command's own options.");
}

void help_print(const struct cli *cli)
{
    if (cli->command)
        print_command(cli->command);
    else
        print_overview(cli->commands, cli->group);
}
