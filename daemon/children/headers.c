#include "daemon/children/headers.h"

extern const char header_ovd_override[], header_ovd_half[];

const struct public_header public_headers[PUBLIC_HEADER_COUNT] = {
    {"ovd_override.h", header_ovd_override},
    {"ovd_half.h", header_ovd_half},
};
