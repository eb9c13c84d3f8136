#include "client/ovctl/help.h"

#include <ctype.h>
#include <stdio.h>

#include "base/units.h"
#include "kernels/op.h"

#define TERM_BYTES 96

static void print_options(const char *heading, unsigned options)
{
    if (options)
        printf("\n%s:\n", heading);
    for (int i = 0; i < OPTION_COUNT; i++) {
        const struct option_spec *spec = &cli_options[i];
        char term[TERM_BYTES];

        snprintf(term, sizeof term, "--%s %s", spec->name, spec->value ? spec->value : "");
        if (options >> i & 1)
            printf("  %-20s%s\n", term, spec->help);
    }
}

static void print_attribute(const struct op *op, int index)
{
    const struct op_attr *attr = &op->attrs[index];
    char term[TERM_BYTES];

    snprintf(term, sizeof term, op_attr_source(op, index) >= 0 ? "%s=(as %s)" : "%s=%s", attr->name,
             attr->fallback ? attr->fallback : "(chosen)");
    printf("  %-24s%s", term, attr->help);
    for (int i = 0; attr->words && attr->words[i]; i++)
        printf("%s%s", i ? ", " : ": ", attr->words[i]);
    putchar('\n');
}

static void print_tensors(const struct op *op, bool outputs)
{
    const char *separator = outputs ? "; outputs: " : "  Inputs: ";

    for (int i = 0; i < op->operand_count; i++) {
        const struct op_operand *operand = &op->operands[i];
        if (operand->output == outputs) {
            printf("%s%s%s", separator, operand->name, operand->optional ? " (optional)" : "");
            separator = ", ";
        }
    }
}

static void print_op(const struct op *op)
{
    printf("\nKeys of %s, with their defaults:\n", op->name);
    for (int i = 0; i < op->attr_count; i++)
        print_attribute(op, i);
    for (int i = 0; i < op->scalar_count; i++) {
        char term[TERM_BYTES];
        snprintf(term, sizeof term, "%s=%g", op->scalars[i].name, op->scalars[i].fallback);
        if (op_attr_index(op, op->scalars[i].name) < 0)
            printf("  %-24sa scalar\n", term);
    }
    print_tensors(op, false);
    print_tensors(op, true);
    puts(".");
}

static void print_command(const struct command *command)
{
    char timeout[UNITS_TEXT_BYTES];

    printf("Usage: ovctl %s%s%s [OPTION...]\n\n", command->name, *command->arguments ? " " : "",
           command->arguments);
    printf("%c%s.\n%s\n", toupper(*command->summary), command->summary + 1, command->details);
    print_options("Options", command->options);
    print_options("Global options", GLOBAL_OPTIONS);
    printf("\nThe default --timeout is %s.\n",
           units_format_duration((uint64_t)command->timeout_ms, timeout));
    for (const struct op *const *op = op_table; command->lists_keys && *op; op++)
        print_op(*op);
}

static void print_overview(const char *group)
{
    puts("Usage: ovctl COMMAND [OPTION...]\n\nInspect and control the ovd daemon.\n\nCommands:");
    for (const struct command *row = cli_commands; row->name; row++) {
        char term[TERM_BYTES];
        snprintf(term, sizeof term, "%s %s", row->name, row->arguments);
        if (!group || cli_in_group(row, group))
            printf("  %-40s%s\n", term, row->summary);
    }
    print_options("Global options", GLOBAL_OPTIONS);
    puts("\nExit status: 0 done, 1 refused or failed, 2 wrong usage, 3 no daemon.\n"
         "`ovctl help COMMAND` has a command's own options.");
}

void help_print(const struct cli *cli)
{
    if (cli->command)
        print_command(cli->command);
    else
        print_overview(cli->group);
}
