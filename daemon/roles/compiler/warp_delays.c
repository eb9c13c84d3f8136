#include "daemon/roles/compiler/warp_delays.h"

#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/array.h"

/*
 * One warp in four sleeps for 4 us, which outlasts a load from global memory. It has no branch, so
 * the lanes of a warp stay together. There are no delays for half of the time, in
 * spells of 2^16 cycles, so a kernel with many barriers takes only about twice as long.
 */
static const char DELAY[] = "\n{ .reg .b32 ovd_time, ovd_bits; .reg .pred ovd_sleeps;\n"
                            "mov.u32 ovd_time, %clock;\n"
                            "and.b32 ovd_bits, ovd_time, 65536;\n"
                            "setp.eq.u32 ovd_sleeps, ovd_bits, 0;\n"
                            "shr.u32 ovd_time, ovd_time, 11;\n"
                            "mov.u32 ovd_bits, %warpid;\n"
                            "mad.lo.u32 ovd_bits, ovd_time, 67, ovd_bits;\n"
                            "mul.lo.u32 ovd_bits, ovd_bits, 0x9e3779b1;\n"
                            "setp.lt.and.u32 ovd_sleeps, ovd_bits, 0x40000000, ovd_sleeps;\n"
                            "@ovd_sleeps nanosleep.u32 4000; }\n";

static bool starts_with(const char *text, const char *start)
{
    return strncmp(text, start, strlen(start)) == 0;
}

/* The instructions in which a warp waits for others. */
static bool is_barrier(const char *word)
{
    static const char *const BARRIERS[] = {"bar.sync",
                                           "bar.red",
                                           "bar.cta.",
                                           "barrier.sync",
                                           "barrier.red",
                                           "barrier.cta.",
                                           "barrier.cluster.wait",
                                           "mbarrier.try_wait",
                                           "mbarrier.test_wait"};

    for (size_t i = 0; i < ARRAY_COUNT(BARRIERS); i++) {
        if (starts_with(word, BARRIERS[i]))
            return true;
    }
    return false;
}

char *warp_delays_insert(const char *ptx)
{
    static const char SEPARATORS[] = " \t\r\n;:{}";
    char *edited = NULL, delay_after = '\0';
    size_t size;
    FILE *out = open_memstream(&edited, &size);

    if (!out)
        abort();
    for (size_t length; *ptx; ptx += length) {
        length = strcspn(ptx, starts_with(ptx, "//") ? "\n" : SEPARATORS);
        length += !length;
        fwrite(ptx, 1, length, out);
        if (is_barrier(ptx) || starts_with(ptx, ".entry")) {
            delay_after = *ptx == '.' ? '{' : ';';
        } else if (*ptx == delay_after) {
            fputs(DELAY, out);
            delay_after = '\0';
        }
    }
    if (fclose(out))
        abort();
    return edited;
}
