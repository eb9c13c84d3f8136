#include "client/ovctl/output/print.h"

#include <assert.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

#include "base/alloc.h"
#include "base/text.h"
#include "client/ovctl/output/member.h"
#include "client/ovctl/output/table.h"
#include "client/ovctl/output/wrap.h"

#define LABEL_WIDTH 12

/* Lines that may still be written to stdout. Negative for no limit. */
static int lines_left = -1;

/* Lines for standard output that are shown together or not at all. */
struct block {
    FILE *stream;
    char *text;
    size_t size;
};

void print_limit_lines(int count)
{
    lines_left = count;
}

static FILE *begin_block(struct block *block)
{
    block->stream = open_memstream(&block->text, &block->size);
    assert(block->stream);
    return block->stream;
}

static void end_block(struct block *block)
{
    int lines = 0;

    fclose(block->stream);
    for (size_t i = 0; i < block->size; i++)
        lines += block->text[i] == '\n';
    if (lines_left < 0 || lines <= lines_left)
        fputs(block->text, stdout);
    if (lines_left > 0)
        lines_left = lines < lines_left ? lines_left - lines : 0;
    free(block->text);
}

static void show(const char *lead, const char *text)
{
    struct block block;

    wrap_write(begin_block(&block), wrap_limit(stdout), lead, text);
    end_block(&block);
}

static __attribute__((format(printf, 3, 0))) void finish_line(FILE *stream, const char *lead,
                                                              const char *format, va_list args)
{
    char *text, *clean_lead = text_sanitize(alloc_string(lead), false);

    if (vasprintf(&text, format, args) < 0)
        abort();
    text_sanitize(text, false);
    if (stream == stdout)
        show(clean_lead, text);
    else
        wrap_write(stream, wrap_limit(stream), clean_lead, text);
    free(clean_lead);
    free(text);
}

void print_line(const char *format, ...)
{
    va_list args;

    va_start(args, format);
    finish_line(stdout, "", format, args);
    va_end(args);
}

void print_diagnostic(const char *format, ...)
{
    va_list args;

    va_start(args, format);
    finish_line(stderr, "", format, args);
    va_end(args);
}

void print_item(const char *lead, const char *format, ...)
{
    va_list args;

    va_start(args, format);
    finish_line(stdout, lead, format, args);
    va_end(args);
}

void print_warning(const json_t *reply)
{
    const char *warning = member_string(reply, "warning", NULL);

    if (warning)
        print_diagnostic("ovctl: warning: %s", warning);
}

void print_field(const char *label, const char *format, ...)
{
    char *lead = alloc_format("%-*s ", LABEL_WIDTH, label);
    va_list args;

    va_start(args, format);
    finish_line(stdout, lead, format, args);
    va_end(args);
    free(lead);
}

static void write_scalar(FILE *stream, const json_t *value)
{
    if (json_is_string(value))
        fputs(json_string_value(value), stream);
    else if (json_is_integer(value))
        fprintf(stream, "%lld", json_integer_value(value));
    else if (json_is_real(value))
        fprintf(stream, "%.9g", json_real_value(value));
    else if (json_is_boolean(value))
        fputs(json_is_true(value) ? "yes" : "no", stream);
}

char *print_to_string(const json_t *value)
{
    char *text;
    size_t size, i;
    FILE *stream = open_memstream(&text, &size);
    const char *key;
    json_t *item;

    assert(stream);
    write_scalar(stream, value);
    json_array_foreach (value, i, item) {
        fputs(i ? " " : "", stream);
        write_scalar(stream, item);
    }
    json_object_foreach ((json_t *)value, key, item) {
        fprintf(stream, "%s%s=", ftell(stream) ? " " : "", key);
        write_scalar(stream, item);
    }
    fclose(stream);
    return text_sanitize(text, false);
}

/* The caller frees it. */
static char *cell_text(const json_t *row, const struct column *column)
{
    char *text = print_to_string(json_object_get(row, column->key));

    if (*text || !column->absent)
        return text;
    free(text);
    return alloc_string(column->absent);
}

void print_fields(const json_t *object, const struct column *fields)
{
    for (const struct column *field = fields; field->label; field++) {
        char *text = cell_text(object, field);
        if (*text)
            print_field(field->label, "%s", text);
        free(text);
    }
}

/* 0 if no row has anything to show. */
static int column_width(const json_t *rows, const struct column *column)
{
    int widest = 0, heading = wrap_width(column->label);

    for (size_t i = 0; i < json_array_size(rows); i++) {
        char *text = cell_text(json_array_get(rows, i), column);
        int width = wrap_width(text);
        widest = width > widest ? width : widest;
        free(text);
    }
    return widest && widest < heading ? heading : widest;
}

/* Prints the headings if `row` is NULL. */
static void print_row(const json_t *row, const struct column *columns,
                      const struct table_column *layout, size_t count, int limit)
{
    char **cells = alloc_zeroed(count, sizeof *cells);
    struct block block;

    for (size_t i = 0; row && i < count; i++)
        cells[i] = cell_text(row, &columns[i]);
    table_write_row(begin_block(&block), limit, layout, count, row ? cells : NULL);
    end_block(&block);
    for (size_t i = 0; i < count; i++)
        free(cells[i]);
    free(cells);
}

void print_table(const json_t *rows, const struct column *columns)
{
    int limit = wrap_limit(stdout);
    size_t count = 0;

    while (columns[count].label)
        count++;

    struct table_column *layout = alloc_zeroed(count, sizeof *layout);
    for (size_t i = 0; i < count; i++)
        layout[i] = (struct table_column){columns[i].label, column_width(rows, &columns[i])};
    table_fit(layout, count, limit);
    print_row(NULL, columns, layout, count, limit);
    for (size_t i = 0; i < json_array_size(rows); i++)
        print_row(json_array_get(rows, i), columns, layout, count, limit);
    free(layout);
}

bool print_evidence(const json_t *failure)
{
    const char *text = member_string(failure, "evidence", NULL);

    if (!text || strstr(member_string(failure, "detail", ""), text))
        return false;

    char *copy = text_sanitize(alloc_string(text), true);
    /* Tabs become spaces on a terminal, since a tab's width depends on where the line is broken. */
    for (char *tab = copy; wrap_limit(stdout) != WRAP_UNLIMITED && (tab = strchr(tab, '\t'));)
        *tab = ' ';
    puts("\nEvidence:");
    for (char *rest = copy; rest && *rest;) {
        const char *line = strsep(&rest, "\n");
        show(*line ? "  " : "", line);
    }
    free(copy);
    return true;
}

void print_outcome(const char *verb, const json_t *outcome)
{
    const char *reason = member_string(outcome, "reason", NULL);
    const char *detail = member_string(outcome, "detail", NULL);
    const char *denial = member_string(outcome, "denial", NULL);

    print_field(verb, "%s", member_string(outcome, "served_by", ""));
    if (reason)
        print_field("reason", "%s%s%s", reason, detail ? ": " : "", detail ? detail : "");
    if (denial)
        print_field("denial", "%s (see `ovctl deny show %s`)", denial, denial);
}

void print_override(const json_t *override)
{
    static const struct column FIELDS[] = {
        {"override", "name"}, {"op", "op"}, {"back end", "backend"}, {"folder", "path"}, {NULL}};

    print_fields(override, FIELDS);
}

void print_proof(const json_t *proof)
{
    const json_t *tokens = json_object_get(proof, "tokens");
    long long timed = json_integer_value(json_array_get(tokens, 0)), least = timed, most = timed;

    for (size_t i = 1; i < json_array_size(tokens); i++) {
        least = MIN(least, json_integer_value(json_array_get(tokens, i)));
        most = MAX(most, json_integer_value(json_array_get(tokens, i)));
    }
    if (least == most)
        print_field("cases", "%lld, at a token count of %lld", member_integer(proof, "cases"),
                    timed);
    else
        print_field("cases", "%lld, at %lld token counts from %lld to %lld; timed at %lld",
                    member_integer(proof, "cases"), member_integer(proof, "token_counts"), least,
                    most, timed);
    print_field("time", "%.1f us, %.1f GB/s", member_number(proof, "kernel_us"),
                member_number(proof, "gb_per_s"));
    print_field("reference", "%.1f us%s", member_number(proof, "reference_us"),
                member_is_true(proof, "slower") ? ", which is clearly faster" : "");
}
