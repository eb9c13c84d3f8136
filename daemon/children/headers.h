/* The public headers that every override may include, as built into this program. */
#pragma once

struct public_header {
    const char *name;
    const char *text;
};

#define PUBLIC_HEADER_COUNT 2

extern const struct public_header public_headers[PUBLIC_HEADER_COUNT];
