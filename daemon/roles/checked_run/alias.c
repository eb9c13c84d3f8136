#include "daemon/roles/checked_run/alias.h"

#include <sys/param.h>

/* Each reserved range has a head, a middle and a tail. */
#define RUN_COUNT 3

/* The same pages, mapped `repeats` times in a row. */
struct run {
    struct pages pages;
    uint64_t repeats;
};

static bool divides_a_stride(const struct ovd_operand *operand, uint64_t bytes)
{
    for (int i = 0; i < operand->layout.rank; i++) {
        uint64_t stride = (uint64_t)(operand->layout.stride[i] * ovd_dtype_bytes(operand->dtype));
        if (stride && stride % bytes == 0)
            return true;
    }
    return false;
}

struct alias alias_shape_periodic(const struct ovd_operand *operand, uint64_t bytes, uint64_t most)
{
    /* The head is one page, a period an odd number of pages, and the tail one to two periods. */
    uint64_t pages = ((most / PAGE_BYTES - 1) / 3 - 1) | 1;

    while (pages > 3 && divides_a_stride(operand, pages * PAGE_BYTES))
        pages -= 2;

    uint64_t period = pages * PAGE_BYTES, rest = roundup(bytes, PAGE_BYTES) - PAGE_BYTES;
    return (struct alias){PAGE_BYTES, period, rest / period - 1, period + rest % period};
}

uint64_t alias_own_bytes(const struct alias *alias)
{
    return alias->head + alias->period + alias->tail;
}

uint64_t alias_whole_bytes(const struct alias *alias)
{
    return alias->head + alias->period * alias->repeats + alias->tail;
}

/* Reserves a range and maps the runs in it. *taken is set even if a mapping fails. */
static bool open_runs(const struct primitives *device, const struct run runs[RUN_COUNT],
                      struct region *taken)
{
    uint64_t bytes = 0;

    for (size_t i = 0; i < RUN_COUNT; i++) {
        if (!runs[i].pages.bytes)
            return false;
        bytes += runs[i].pages.bytes * runs[i].repeats;
    }

    char *at = device->reserve(bytes);
    if (!at)
        return false;
    *taken = (struct region){at, bytes};
    for (size_t i = 0; i < RUN_COUNT; i++) {
        if (!device->map(at, runs[i].pages, runs[i].repeats))
            return false;
        at += runs[i].pages.bytes * runs[i].repeats;
    }
    return true;
}

/* Maps the pages twice: once each, as `own`, and then with the repeats, as `whole`. */
bool alias_open_periodic(const struct primitives *device, struct alias *alias)
{
    struct pages head = device->create_pages(alias->head),
                 period = device->create_pages(alias->period);
    struct pages tail = device->create_pages(alias->tail);
    struct region whole = {0};
    bool opened =
        open_runs(device, (struct run[]){{head, 1}, {period, 1}, {tail, 1}}, &alias->taken) &&
        open_runs(device, (struct run[]){{head, 1}, {period, alias->repeats}, {tail, 1}}, &whole);

    device->release_pages(head);
    device->release_pages(period);
    device->release_pages(tail);
    alias->own = alias->taken;
    alias->whole = whole.at;
    return opened;
}

bool alias_open_window(const struct primitives *device, struct alias *alias, struct pages sink)
{
    struct pages own = device->create_pages(alias->tail);
    struct run side = {sink, sink.bytes ? howmany(alias->reach, sink.bytes) : 0};
    bool opened = open_runs(device, (struct run[]){side, {own, 1}, side}, &alias->taken);

    device->release_pages(own);
    if (opened)
        alias->own = (struct region){alias->taken.at + side.repeats * sink.bytes, alias->tail};
    return opened;
}

bool alias_open_plain(const struct primitives *device, struct alias *alias)
{
    alias->own = alias->taken = (struct region){device->allocate(alias->tail), alias->tail};
    return alias->own.at != NULL;
}

void alias_close(const struct primitives *device, struct alias *alias)
{
    if (alias->whole)
        device->unreserve(alias->whole, alias_whole_bytes(alias));
    if (alias->taken.at)
        device->unreserve(alias->taken.at, alias->taken.bytes);
    *alias = (struct alias){0};
}
